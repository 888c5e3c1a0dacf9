"""The routes."""

import asyncio
import re
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from forerun.config.checks import brief
from forerun.engine.request import InputProcessor
from forerun.errors import ForerunError
from forerun.server import body, messages, page, tokens
from forerun.server.builder import ResponseBuilder
from forerun.server.endpoints import ENDPOINTS, Endpoint
from forerun.server.errors import ApiError, json_response, translate
from forerun.server.exchange import Exchange
from forerun.server.fields import Validator, build
from forerun.server.messages_request import MessagesRequest
from forerun.server.metrics import Metrics
from forerun.server.middleware import CLIENT_LEFT, AllowOrigins, LogRequests, RequireKey
from forerun.server.options import Addressed
from forerun.server.streams import Dispatcher, QueueFull
from forerun.server.wire import Json

A = TypeVar("A", bound=Addressed)

_ANY_MODEL = (None, "", "null", "default")  # the last two as in FastDeploy's examples
_MAX_COMPILING = 8
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


def create_app(
    dispatcher: Dispatcher,
    processor: InputProcessor,
    model: str,
    api_key: str | None = None,
    allowed_origins: Sequence[str] = (),
    aliases: Sequence[str] = (),
) -> Starlette:
    """A request may name `model` or one of its `aliases`. Replies name the first."""
    app = Starlette()
    app.router.redirect_slashes = False
    routes = _Routes(app, dispatcher, processor, [model, *aliases])
    for path, endpoint in ENDPOINTS.items():
        routes.generating(path, endpoint)
    routes.computing("/v1/messages/count_tokens", MessagesRequest, messages.count_tokens)
    routes.computing("/tokenize", tokens.TokenizeRequest, tokens.tokenize)
    routes.computing("/detokenize", tokens.DetokenizeRequest, tokens.detokenize)
    routes.get("/", page.response, include_in_schema=False)
    routes.get("/v1/models", routes.list_models)
    routes.get("/v1/models/{model:path}", routes.retrieve_model)
    routes.get("/tokenizer_info", routes.describe_tokenizer)
    routes.get("/health", routes.health)
    routes.get("/metrics", routes.scrape, response_class=Response)
    routes.get("/openapi.json", cache(routes.describe), include_in_schema=False)
    app.state.paths = routes.paths

    for kind in (ApiError, HTTPException, QueueFull, ForerunError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    # The last to be added sees a request first. A browser's preflight carries no key.
    if api_key is not None:
        app.add_middleware(RequireKey, key=api_key)
    app.add_middleware(AllowOrigins, origins=allowed_origins)
    app.add_middleware(LogRequests, metrics=routes.metrics)
    return app


class _Routes:
    """Bodies are read here, and parsed off the event loop."""

    def __init__(
        self,
        app: Starlette,
        dispatcher: Dispatcher,
        processor: InputProcessor,
        names: Sequence[str],
    ) -> None:
        self.metrics = Metrics(dispatcher)
        self.paths: list[str] = []
        self._app = app
        self._described: list[dict[str, Any]] = []
        self._dispatcher = dispatcher
        self._processor = processor
        self._model = names[0]
        self._validator = Validator()
        # Threads of their own, since grammars can wait for seconds. One whose client has left
        # drops out of their queue.
        self._compilers = ThreadPoolExecutor(_MAX_COMPILING, "forerun-compile")
        self._bodies: list[type[Addressed]] = []
        card = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "forerun",
            "max_model_len": processor.max_len,
        }
        self._cards = {name: {"id": name} | card for name in names}

    def get(self, path: str, handler: Callable[..., Any], **described: Any) -> None:
        call = handler if iscoroutinefunction(handler) else partial(run_in_threadpool, handler)

        async def endpoint(request: Request) -> Any:
            return await call(**request.path_params)

        self._add(path, "GET", endpoint, {"endpoint": handler} | described)

    def generating(self, path: str, endpoint: Endpoint) -> None:
        def begin(data: bytes) -> ResponseBuilder | Callable[[], ResponseBuilder]:
            fields = self._parse(endpoint.schema, data)
            rest = partial(endpoint.reply_to, fields, self._processor, self._model)
            return rest if fields.may_need_a_grammar() else rest()

        async def prepare(data: bytes) -> ResponseBuilder:
            reply = await run_in_threadpool(begin, data)
            if isinstance(reply, ResponseBuilder):
                return reply
            return await asyncio.wrap_future(self._compilers.submit(reply))

        async def generate(request: Request) -> Response:
            self._check_alive()
            self._dispatcher.check_room()
            data = await body.read(request)
            return Exchange(partial(prepare, data), self._dispatcher, self.metrics)

        self._post(path, endpoint.schema, generate)

    def computing(
        self, path: str, schema: type[A], work: Callable[[A, InputProcessor], Json]
    ) -> None:
        def answer(data: bytes) -> Response:
            return json_response(work(self._parse(schema, data), self._processor))

        async def compute(request: Request) -> Response:
            return await run_in_threadpool(answer, await body.read(request))

        self._post(path, schema, compute)

    async def list_models(self) -> Response:
        return json_response({"object": "list", "data": list(self._cards.values())})

    async def retrieve_model(self, model: str) -> Response:
        self._check_model(model)
        return json_response(self._cards.get(model) or self._cards[self._model])

    def describe_tokenizer(self) -> Response:
        return json_response(tokens.describe(self._processor.tokenizer))

    async def health(self) -> Response:
        self._check_alive()
        return json_response({"status": "ok"})

    async def scrape(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def describe(self) -> Response:
        from fastapi import FastAPI  # slow to import, and needed for nothing else

        describer = FastAPI(title="Forerun", version="1")
        for route in self._described:
            describer.add_api_route(**route)
        for schema in self._bodies:
            build(schema)
        _, schemas = models_json_schema(
            [(schema, "validation") for schema in self._bodies], ref_template=_SCHEMA_REFERENCE
        )
        document = describer.openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return json_response(document)

    def _add(self, path: str, method: str, endpoint: Callable[..., Any], described: Json) -> None:
        self._app.add_route(path, endpoint, [method])
        self._described.append(
            {"path": path, "methods": [method], "endpoint": endpoint} | described
        )
        self.paths += [path] if described.get("include_in_schema", True) else []

    def _post(self, path: str, schema: type[Addressed], endpoint: Callable[..., object]) -> None:
        self._bodies.append(schema)
        reference = {"$ref": _SCHEMA_REFERENCE.format(model=schema.__name__)}
        described = {"required": True, "content": {"application/json": {"schema": reference}}}
        name = schema.__name__.removesuffix("Request").lower()
        self._add(
            path, "POST", endpoint, {"name": name, "openapi_extra": {"requestBody": described}}
        )

    def _parse(self, schema: type[A], data: bytes) -> A:
        fields = self._validator.check(schema, body.parse(data))
        self._check_model(fields.model)
        return fields

    def _check_model(self, name: str | None) -> None:
        if name not in _ANY_MODEL and name not in self._cards:
            message = f"the model {brief(name)} does not exist; this server has {self._model!r}"
            if name and ":" in name:
                message += ", and does not pull models by name, as Ollama does"
            message += ". Give that name, or start it with --served-model-name to answer to yours"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def _check_alive(self) -> None:
        if not self._dispatcher.alive:
            raise ApiError("the engine has stopped", status=503)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 404:
        advice = _route_advice(path, request.app.state.paths)
        error = ApiError(f"there is no route {brief(path)}; {advice}", status=404)
    return translate(error).response(path)


def _route_advice(path: str, routes: Collection[str]) -> str:
    if f"/v1{path}" in routes:
        return "end the base URL with /v1"
    if path.removeprefix("/v1") in routes:
        return "leave /v1 out of the base URL for this client"
    if re.search("embed|rerank|score|classify|pooling|audio|images|moderations", path):
        return "this server only generates text, so use another one for this"
    if path.removeprefix("/v1").startswith("/api/"):
        return (
            "that is Ollama's; choose the client's OpenAI provider, with a base URL ending in /v1"
        )
    return "GET /openapi.json lists the routes"
