"""A digest of the code that fixes a cache's bits, which cannot be forgotten as a version can."""

import hashlib
import inspect
from collections.abc import Iterable
from pathlib import Path

from forerun.backends.cpu import _native

_CODE = ("backends/**/*.py", "models/**/*.py", "batch.py", "pages.py", "recurrent.py", "sliding.py")


def digest_of_code(*makers: object) -> str:
    """Ours, and the modules of these classes and functions, which may come from outside."""
    bases = (base for maker in makers for base in getattr(maker, "__mro__", [maker]))
    modules = [_native, *map(inspect.getmodule, bases)]
    paths = [Path(name) for module in modules if (name := getattr(module, "__file__", None))]
    return _OUR_DIGEST + _digest(path for path in dict.fromkeys(paths) if path not in _OURS)


def _digest(paths: Iterable[Path]) -> str:
    hasher = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()


# At import, since an upgrade may replace the files under a process that goes on with the old code.
_PACKAGE = Path(__file__).parents[2]
_OURS = [Path(_native.__file__), *(it for each in _CODE for it in sorted(_PACKAGE.glob(each)))]
_OUR_DIGEST = _digest(_OURS)
