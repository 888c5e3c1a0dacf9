"""The replicas as an application of Ray Serve, and the calls that reach them."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError, RayTaskError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle

from forerun.config import EngineConfig
from forerun.engine.request import Request
from forerun.errors import ForerunError
from forerun.replicas import cluster
from forerun.replicas.registry import Report
from forerun.replicas.replica import Message, Replica, Status
from forerun.replicas.router import NamedReplicaRouter

MAX_UNPLACED_SECONDS = 60.0  # for room on a cluster. A replica that has it may load for any time
_POLL_SECONDS = 0.1
_STATUS_SECONDS = 10.0
_FLUSH_SECONDS = 60.0
_UNBOUNDED = 1 << 20  # requests wait in an engine's queue, and not in Serve's
_LOGGING = {"log_level": "ERROR", "enable_access_log": False}


class ServedReplica(Replica):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, serve.get_replica_context().replica_id.unique_id)
        gc.freeze()  # a full collection stops every stream


class Deployment:
    def __init__(self, handle: DeploymentHandle[Any], gap_seconds: float) -> None:
        self._handle, self._gap_seconds = handle, gap_seconds
        self._streaming = handle.options(method_name="generate", stream=True)

    def reports(self) -> list[Report]:
        """Empty only if no replica is left. It raises if there is no telling."""
        try:
            answers = self._handle.broadcast("status").results(
                timeout_s=_STATUS_SECONDS, return_exceptions=True
            )
        except DeploymentUnavailableError:
            return []
        reports = [it for it in answers if isinstance(it, Status | ForerunError)]
        if not reports and (lost := [it for it in answers if not isinstance(it, ActorDiedError)]):
            raise lost[0]
        return reports

    async def call(self, request: Request, replica: str) -> AsyncGenerator[Message, None]:
        response: Any = self._streaming.remote(request, self._gap_seconds, to=replica)
        try:
            async for message in response:
                yield message
        except RayTaskError:  # a fault in the code, which another replica would repeat
            raise
        except (RayError, RayServeException):
            return
        except (asyncio.CancelledError, GeneratorExit):
            response.cancel()
            raise


@contextlib.contextmanager
def deployed(
    config: EngineConfig, replicas: int, address: str | None, gap_seconds: float
) -> Iterator[Deployment]:
    """A replica holds a request's deltas back for up to `gap_seconds`, to send fewer messages."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with cluster.joined(address, replicas) as variables:
        threads, resources = cluster.share_out(config, replicas, address is None)
        application = serve.deployment(
            ServedReplica,
            num_replicas=replicas,
            ray_actor_options={**resources, "runtime_env": {"env_vars": variables}},
            max_ongoing_requests=_UNBOUNDED,
            max_constructor_retry_count=2,
            graceful_shutdown_wait_loop_s=0.1,
            request_router_config={"request_router_class": NamedReplicaRouter},
            logging_config=_LOGGING,
        ).bind(dataclasses.replace(_from_anywhere(config), threads=threads))
        name = f"forerun-{secrets.token_hex(4)}"
        serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        try:
            [handle] = serve.run_many(
                [serve.RunTarget(application, name=name, route_prefix=None)],
                wait_for_ingress_deployment_creation=False,
                wait_for_applications_running=False,
            )
            _await_start(name, replicas, resources, is_private=address is None)
            with contextlib.ExitStack() as stack:
                if config.prefix_cache_dir:
                    stack.callback(_flush, handle)
                yield Deployment(handle, gap_seconds)
        finally:
            if address is not None:
                serve.delete(name)


def _flush(handle: DeploymentHandle[Any]) -> None:
    with contextlib.suppress(RayError, RayServeException, TimeoutError):  # they may be gone
        handle.broadcast("flush").results(timeout_s=_FLUSH_SECONDS, return_exceptions=True)


def _await_start(name: str, replicas: int, resources: dict[str, int], is_private: bool) -> None:
    """Serve's own wait has no end, and its public status does not tell queued from loading."""
    client: Any = _get_global_client()
    deadline = time.monotonic() + MAX_UNPLACED_SECONDS
    while True:
        application = client.get_serve_details()["applications"].get(name)
        if not application:
            raise ForerunError(f"the replicas did not start: {name} was deleted")
        if application["status"] == "RUNNING":
            return
        deployments = application["deployments"].values()
        if application["status"] == "DEPLOY_FAILED":
            messages = [application["message"], *(it["message"] for it in deployments)]
            reason = "\n".join(messages).strip().rpartition("\n")[2]
            raise ForerunError(f"the replicas did not start: {reason}")
        placed = sum(bool(one.get("pid")) for it in deployments for one in it["replicas"])
        if is_private or placed >= replicas:
            deadline = time.monotonic() + MAX_UNPLACED_SECONDS
        elif time.monotonic() > deadline:
            free = ray.available_resources()
            raise ForerunError(
                f"the cluster is busy: in {MAX_UNPLACED_SECONDS:.0f} seconds it had room for "
                f"{placed} of {replicas} replicas. Each needs {resources['num_cpus']} CPU and "
                f"{resources['num_gpus']} GPU on one node, and {free.get('CPU', 0):g} CPU and "
                f"{free.get('GPU', 0):g} GPU are free; lower --replicas or --threads, or try later"
            )
        time.sleep(_POLL_SECONDS)


def _from_anywhere(config: EngineConfig) -> EngineConfig:
    """A replica has another working directory."""

    def absolute(model: str) -> str:
        is_here = os.path.exists(model) or os.path.isdir(model.rpartition(":")[0])
        return os.path.abspath(model) if is_here else model

    drafts = config.speculative_config
    if drafts.model:
        drafts = dataclasses.replace(drafts, model=absolute(drafts.model))
    if config.lora:
        config = dataclasses.replace(config, lora=absolute(config.lora))
    if (folder := config.prefix_cache_dir) and not folder.startswith("~"):
        config = dataclasses.replace(config, prefix_cache_dir=os.path.abspath(folder))
    return dataclasses.replace(config, model=absolute(config.model), speculative_config=drafts)
