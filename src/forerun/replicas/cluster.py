"""Ray itself: a private one on this machine, or a cluster that is already running."""

import contextlib
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from forerun.backends.cpu.limits import usable_cores
from forerun.config import EngineConfig
from forerun.errors import ForerunError, OptionError
from forerun.replicas.reaper import Reaper

# Only requests and deltas pass through the store.
_PRIVATE: dict[str, Any] = {"include_dashboard": False, "object_store_memory": 256 << 20}
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
_KNOCK_SECONDS = 10.0


def prepare(address: str | None) -> None:
    """Ray reads these as it is imported. A private one stays on loopback, and wants a token."""
    if address is None:
        os.environ.update(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_worker_niceness="0",  # at its usual 15, any busy process starves the replicas
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )


def check_device(device: str) -> None:
    """Ray shows each replica only its own GPU, which is then number 0."""
    kind, _, index = device.removeprefix("torch:").partition(":")
    if kind == "cuda" and index not in ("", "0"):
        raise OptionError(
            f"Ray gives each replica its GPU, so --replicas cannot take --device {device}; use "
            f"--device {device.removesuffix(f':{index}')}, and CUDA_VISIBLE_DEVICES to choose GPUs"
        )


@contextlib.contextmanager
def joined(address: str | None, replicas: int) -> Iterator[dict[str, str]]:
    """Gives the variables that a replica's process must have."""
    import ray

    passed = {name: os.environ[name] for name in ["FORERUN_ISA"] if name in os.environ}
    with contextlib.ExitStack() as stack:
        try:
            if address is None:
                passed["HOME"] = str(Path.home())
                home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                reaper = Reaper()
                for step in (reaper.reap, ray.shutdown, reaper.note):  # they run last to first
                    stack.callback(step)
                with _home_of_its_own(home):
                    ray.init("local", num_cpus=replicas, **_PRIVATE, **_QUIET)
                reaper.watch()
            else:
                _knock(address)
                ray.init(address, **_QUIET)
                stack.callback(ray.shutdown)
        except SystemExit:  # Ray's handler of SIGTERM, which has another status
            sys.exit(128 + signal.SIGTERM)
        except Exception as error:  # Ray has no one type for these
            attempt = "start Ray" if address is None else f"join Ray at {address}"
            reason = str(error).strip().partition("\n")[0]
            raise ForerunError(f"cannot {attempt}: {reason}") from error
        # Ray's own handler prints a stack dump, as for a crash.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        yield passed


def share_out(config: EngineConfig, replicas: int, is_private: bool) -> tuple[int, dict[str, int]]:
    """Each replica's threads, and what it reserves. Ray would wait for ever for what it lacks."""
    import ray
    from ray._private.state import available_resources_per_node

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int("cuda" in config.device.split(":"))
    if gpus and (count := sum(int(it.get("GPU", 0)) for it in nodes)) < replicas:
        raise OptionError(f"--replicas {replicas} needs a GPU for each, and Ray has {count}")
    if is_private:
        return config.threads or max(1, usable_cores() // replicas), {
            "num_cpus": 1,
            "num_gpus": gpus,
        }

    def room(nodes: list[dict[str, float]], threads: int) -> int:
        most = [int(it.get("GPU", 0)) if gpus else replicas for it in nodes]
        return sum(map(min, most, (int(it.get("CPU", 0)) // threads for it in nodes)))

    threads = config.threads or 1
    if room(nodes, threads) < replicas:
        raise OptionError(
            f"--replicas is {replicas}, but the cluster has CPUs for {room(nodes, threads)} "
            f"with --threads {threads}"
        )
    free = list(available_resources_per_node().values())
    while not config.threads and room(free, threads + 1) >= replicas:
        threads += 1
    return threads, {"num_cpus": threads, "num_gpus": gpus}


def _knock(address: str) -> None:
    """Ray would go on trying a closed port for a quarter of an hour."""
    parts = urlsplit(f"//{address}")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), _KNOCK_SECONDS).close()


@contextlib.contextmanager
def _home_of_its_own(home: Path) -> Iterator[None]:
    """Even with usage reports off, Ray asks the clouds' metadata addresses where it is running,
    unless it finds this file."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    real = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        yield
    finally:
        os.environ["HOME"] = real
