"""What was found out about a GPU, kept in Triton's cache beside the kernels that it concerns."""

import hashlib
from functools import cache
from pathlib import Path

import triton
from triton.runtime.cache import get_cache_manager

from forerun.backends.cuda.gpu import Gpu
from forerun.backends.torch import devices

_FILE = "forerun.txt"


class Finding:
    """It holds for one model of GPU, one version of Triton and these very kernels."""

    def __init__(self, gpu: Gpu, *subject: object) -> None:
        place = devices.model_of(gpu.device), gpu.name, gpu.processors, gpu.compute_dtype
        key = repr((place, triton.__version__, _source(), subject))
        self._entry = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())

    def read(self) -> str | None:
        path = self._entry.get_file(_FILE)
        return Path(path).read_text("ascii", "replace") if path else None

    def write(self, text: str) -> None:
        self._entry.put(text, _FILE, binary=False)


@cache
def _source() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
