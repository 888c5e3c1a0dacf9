"""Where packed weights are kept: by the options, or else by the environment."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple, Self

from forerun.config.checks import number, refusal

GIGABYTES = number(1e-6, 1e6)
GUESSES_SUFFIX = ".guesses"  # of the tables that `forerun prime` keeps in the same folder

_SWITCH = "FORERUN_WEIGHT_CACHE"
_FOLDER, _BOUND = f"{_SWITCH}_DIR", f"{_SWITCH}_GB"
_USUAL_GIGABYTES = 64.0
_WORDS = {"1": True, "on": True, "true": True, "0": False, "off": False, "false": False}


class WeightCache(NamedTuple):
    is_on: bool
    folder: Path
    max_bytes: int

    @classmethod
    def of(cls, is_on: bool | None, folder: str | None, gigabytes: float | None) -> Self:
        usual = os.environ.get("XDG_CACHE_HOME", "")
        home = usual if os.path.isabs(usual) else "~/.cache"
        given = folder or os.environ.get(_FOLDER)
        path = Path(os.path.expanduser(given or f"{home}/forerun/weights"))
        has_place = bool(given) or path.is_absolute()  # a user may have no home
        is_on = _switch() if is_on is None else is_on
        return cls(is_on and has_place, path.absolute(), int((gigabytes or _gigabytes()) * 1e9))


def _switch() -> bool:
    if (word := os.environ.get(_SWITCH) or "1").lower() not in _WORDS:
        raise refusal(_SWITCH, "1 or 0", word)
    return _WORDS[word.lower()]


def _gigabytes() -> float:
    value: str | float = os.environ.get(_BOUND) or _USUAL_GIGABYTES
    with contextlib.suppress(ValueError):
        value = float(value)
    return float(GIGABYTES(_BOUND, value))
