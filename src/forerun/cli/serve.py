"""`forerun serve`."""

import contextlib
import functools
import gc
import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli import advice, interrupts, jsontext, loading, memory, terminal
from forerun.config import EngineConfig
from forerun.config.checks import brief
from forerun.config.defaults import Defaults
from forerun.config.foreign.names import explaining_name
from forerun.errors import OptionError, PromptError

if TYPE_CHECKING:
    from forerun.engine.request import InputProcessor
    from forerun.server.streams import Dispatcher
    from forerun.text import Tokenizer

_KEY_VARIABLE = "FORERUN_API_KEY"
_IDLE_SECONDS = 0.5


def serve(
    config: EngineConfig,
    defaults: Defaults,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="The names that clients ask for. [default: MODEL]"),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help=f"Require this bearer token. [default: ${_KEY_VARIABLE}]"),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let pages from this origin call. May be repeated."),
    ] = None,
    chat_template: Annotated[
        str | None,
        typer.Option(metavar="FILE|TEXT", help="A Jinja template to use instead of the model's."),
    ] = None,
    max_queued_requests: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many may wait before others get a 429.")
    ] = 256,
    replicas: loading.Replicas = None,
    ray_address: loading.RayAddress = None,
) -> None:
    """Serve OpenAI's API over HTTP."""
    key = _checked_key(os.environ.get(_KEY_VARIABLE) if api_key is None else api_key)
    origins = [origin for given in allowed_origins or () for origin in _origins(given)]
    template = None if chat_template is None else _read_template(chat_template)
    scale = loading.Scale.of(replicas, ray_address)

    from forerun.server.listening import Server, listen, url_of

    start = scale.frontend if scale else _one_engine
    with (
        listen(host, port) as listener,
        start(config, max_queued_requests, template) as (dispatcher, processor),
    ):
        from forerun.server.app import create_app

        processor = processor.with_defaults(defaults)
        if scale:  # which take far longer to start
            _read_vocabulary(processor)
        if template:
            _try_template(processor.tokenizer)
        name, *aliases = [it for it in served_model_name or () if it] or [config.model]
        server = Server(create_app(dispatcher, processor, name, key, origins, aliases))
        dispatcher.on_stop = server.stop
        _stop_at_sigterm(server.stop)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("forerun").setLevel(logging.INFO)
        memory.settle()
        gc.freeze()  # a full collection stops every stream, so spare it what lives for ever
        terminal.note(f"serving {name} at {url_of(listener)}/v1")
        later = functools.partial(_read_vocabulary, processor)
        with contextlib.nullcontext() if scale else _once_idle(dispatcher, later):
            server.run([listener])


@contextlib.contextmanager
def _one_engine(
    config: EngineConfig, max_queued: int, template: str | None
) -> Iterator[tuple["Dispatcher", "InputProcessor"]]:
    from forerun.engine.loading import load_engine
    from forerun.server.service import Service

    # A first load has a progress bar to clear, and a half-written file as large as the model.
    with (
        interrupts.catchable(),
        explaining_name(config.model),
        terminal.progress("Loading") as advance,
    ):
        engine, processor = load_engine(config, advance, template)
    advice.note_unquantized(engine.runner, config)
    with contextlib.closing(Service(engine, max_queued)) as service:
        yield service, processor
    if service.error:  # so that a supervisor restarts it
        raise service.error


def _read_vocabulary(processor: "InputProcessor") -> None:
    """Or the first grammar, and the first long prompt, would pause every stream."""
    _ = processor.tokenizer.longest_token_chars  # first, so that the next reuses its memory
    processor.grammars.prepare()


@contextlib.contextmanager
def _once_idle(dispatcher: "Dispatcher", work: Callable[[], None]) -> Iterator[None]:
    """For work that holds the GIL, and that neither the start nor a reply should wait for."""
    from forerun.backends.cpu.limits import trim

    has_ended = threading.Event()

    def wait() -> None:
        steps = None
        while not has_ended.wait(_IDLE_SECONDS):
            now = dispatcher.gauges()
            if now.steps == steps and not (now.running or now.waiting):
                with contextlib.suppress(Exception):  # the request that needs it will report it
                    work()
                return trim()
            steps = now.steps

    (thread := threading.Thread(target=wait, name="forerun-idle", daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _stop_at_sigterm(stop: Callable[[], None]) -> None:
    """A second SIGTERM does what it would have done before, which is to end the process."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGTERM, before)
        stop()

    before = signal.signal(signal.SIGTERM, handle) or signal.SIG_DFL


def _checked_key(key: str | None) -> str | None:
    # An empty key is most likely a variable that was never set, and must not open the server.
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise OptionError(
            f"--api-key (or {_KEY_VARIABLE}) must be ASCII, with no spaces, and not empty"
        )
    return key


def _origins(given: str) -> list[str]:
    """One origin, several between commas, or vLLM's JSON list."""
    try:
        listed = jsontext.parse(given) if given.startswith("[") else given.split(",")
    except ValueError as error:
        raise OptionError(f"--allowed-origins: {error}") from None
    origins = [str(each).strip().removesuffix("/").lower() for each in listed]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise OptionError(
                f"--allowed-origins takes * or an origin such as https://example.com, "
                f"not {brief(origin)}"
            )
    return origins


def _read_template(given: str) -> str:
    from forerun.text.given_template import read_template

    return read_template("--chat-template", given)


def _try_template(tokenizer: "Tokenizer") -> None:
    """Finds what compiling cannot. A template may refuse this conversation on purpose."""
    from jinja2 import TemplateError

    try:
        tokenizer.render_chat([{"role": "user", "content": "Hello"}])
    except PromptError as error:
        if type(error.__cause__) is not TemplateError:
            raise OptionError(f"--chat-template: {error}") from None
