import io
import json
import os
import platform
import sys
from typing import NamedTuple

import pytest
from hypothesis import settings

from emulation import emulated_kernels
from forerun.backends.cpu import _native
from forerun.backends.cpu.backend import CpuBackend
from forerun.cli import app
from forerun.driver import Driver

os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:  # torch's idle threads would spin on the other's core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_ignore_glob = ["test_cuda*.py"] * (
    sys.platform == "darwin"
)  # which Triton is not built for

VECTOR_SETS = ["avx2", "avx512bw", "avx512"] if platform.machine() == "x86_64" else ["neon"]


def pytest_addoption(parser):
    parser.addoption("--no-emulation", action="store_true", help="skip sets that are not native")
    parser.addoption("--simulated-tokens", type=int, default=0, help="for the long simulation")
    parser.addoption("--first-seed", type=int, default=1000, help="of the long simulation")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    slowest = "test_cuda.py", "test_cuda_kernels.py", "test_ray.py", "test_train_head.py"
    items.sort(key=lambda item: item.path.name not in slowest)


@pytest.fixture(scope="session", autouse=True)
def _own_weight_cache(tmp_path_factory):
    """No test, nor any process that it starts, writes to the user's."""
    os.environ["FORERUN_WEIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("weight-cache"))
    os.environ["FORERUN_WEIGHT_CACHE"] = "0"
    os.environ.pop("FORERUN_WEIGHT_CACHE_GB", None)


@pytest.fixture(scope="session", params=["portable", *VECTOR_SETS])
def kernels(request, tmp_path_factory):
    native = {each.name: each for each in _native.supported_kernels()}
    isa, own = request.param, tmp_path_factory.getbasetemp()
    if isa not in native and request.config.getoption("--no-emulation"):
        pytest.skip(f"this machine lacks {isa}")
    of_this_run = own.parent if hasattr(request.config, "workerinput") else own
    return native.get(isa) or emulated_kernels(isa, of_this_run)


@pytest.fixture
def every_isa(kernels, monkeypatch):
    """Runs the test once for each instruction set, as the only one that the machine has."""
    monkeypatch.delenv("FORERUN_ISA", raising=False)
    monkeypatch.setattr(_native, "supported_kernels", lambda: [kernels])


@pytest.fixture
def backend(every_isa):
    return CpuBackend(threads=2)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tiny_models import write_tiny_llama  # needs torch, which the kernels' tests do without

    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


class Ran(NamedTuple):
    status: int
    out: str
    err: list[str]

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def forerun(capfd, monkeypatch):
    def run(*arguments, stdin=b"", keyboard=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        monkeypatch.setattr(sys.stdin, "isatty", lambda: keyboard)
        capfd.readouterr()
        status = app.run([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return Ran(status, out, err.splitlines())

    return run


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
        (path := tmp_path / "in.jsonl").write_bytes(b"\n".join(lines))
        return path

    return write


@pytest.fixture
def interrupt_after(monkeypatch):
    """Ctrl-C, once, just after the first delta that satisfies a condition."""

    def arm(condition):
        real = Driver.run

        def run(self, *arguments):
            monkeypatch.setattr(Driver, "run", real)
            deltas = real(self, *arguments)
            for delta in deltas:
                yield delta
                if condition(delta):
                    deltas.throw(KeyboardInterrupt)

        monkeypatch.setattr(Driver, "run", run)

    return arm
