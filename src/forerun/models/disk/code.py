"""A digest of the code that fixes a cache's bits, which cannot be forgotten as a version can."""

import hashlib
import inspect
from pathlib import Path

from forerun.backends.cpu import _native

_CODE = ("backends/**/*.py", "models/**/*.py", "batch.py", "pages.py", "recurrent.py", "sliding.py")


def digest_of_code(*kinds: type) -> str:
    """Ours, and the modules that define a family or a backend from outside."""
    package = Path(__file__).parents[2]
    paths = [path for pattern in _CODE for path in sorted(package.glob(pattern))]
    modules = [_native, *(inspect.getmodule(base) for kind in kinds for base in kind.__mro__)]
    paths += [Path(name) for module in modules if (name := getattr(module, "__file__", None))]
    hasher = hashlib.sha256()
    for path in filter(Path.is_file, dict.fromkeys(paths)):
        hasher.update(path.read_bytes())
    return hasher.hexdigest()
