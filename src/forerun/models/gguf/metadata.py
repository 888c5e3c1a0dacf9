"""A GGUF's keys, read with checks."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from forerun.errors import ModelError

SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func, where 0 is the architecture's own
_MAX_LAYERS = 1 << 16  # bounds what a corrupt count can cost


class Metadata:
    """A key that is absent with no default, or has the wrong type, is refused by its name."""

    def __init__(self, name: str, values: dict[str, object], prefix: str = "") -> None:
        self.name = name
        self._values = values
        self._prefix = prefix

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.name, self._values, f"{self._prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        expected = "a positive integer" if least == 1 else f"an integer from {least}"
        return int(self._get(key, default, expected, lambda it: type(it) is int and it >= least))

    def number(self, key: str, default: float | None = None) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf

        return float(self._get(key, default, "a finite number from 0", fits))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda it: type(it) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda it: type(it) is str))

    def texts(self, key: str) -> list[str]:
        texts: list[str] = self._get(key, None, "a list of strings", lambda it: type(it) is list)
        return texts

    def integers(self, key: str) -> list[int]:
        def fits(value: object) -> bool:
            return isinstance(value, np.ndarray) and value.dtype.kind in "iu"

        return [int(it) for it in self._get(key, [], "a list of integers", fits)]

    def numbers(self, key: str, count: int) -> np.ndarray:
        def fits(value: object) -> bool:
            return isinstance(value, np.ndarray) and len(value) == count

        return np.asarray(self._get(key, None, f"a list of {count} numbers", fits))

    def integer_per_layer(self, key: str, layers: int) -> list[int]:
        """From a list, or from one value for them all."""
        if not isinstance(self._values.get(self._prefix + key), np.ndarray):
            return [self.integer(key, least=0)] * layers
        values: list[int] = self.numbers(key, layers).tolist()
        if not all(type(value) is int and value >= 0 for value in values):
            raise self.refusal(key, "must hold integers from 0")
        return values

    def blocks(self) -> int:
        if (count := self.integer("block_count")) > _MAX_LAYERS:
            raise self.refusal("block_count", f"is {count}; the limit is {_MAX_LAYERS}")
        return count

    def head_dim(self) -> int:
        usual = self.integer("embedding_length") // self.integer("attention.head_count")
        return self.integer("attention.key_length", max(usual, 1))

    def differs(self, key: str, *usual: object) -> bool:
        """Whether a key is present with any other value."""
        value = self._values.get(self._prefix + key)
        return value is not None and (isinstance(value, np.ndarray) or value not in usual)

    def only(self, key: str, *supported: object) -> None:
        """Refuses a key that is present with any other value."""
        if self.differs(key, *supported):
            value = self._values[self._prefix + key]
            choices = f" (supported: {', '.join(map(str, supported))})" if supported else ""
            raise self.refusal(key, f"is {_brief(value)}, which is not supported{choices}")

    def refusal(self, key: str, reason: str) -> ModelError:
        return ModelError(f"{self.name}: {self._prefix}{key} {reason}")

    def _get(self, key: str, default: object, expected: str, fits: Callable[[Any], bool]) -> Any:
        value = self._values.get(self._prefix + key)
        if value is None and default is None:
            raise ModelError(f"{self.name} has no key {self._prefix}{key}")
        if value is not None and not fits(value):
            raise self.refusal(key, f"must be {expected}, not {_brief(value)}")
        return default if value is None else value


def _brief(value: object) -> str:
    if isinstance(value, list | np.ndarray):
        return f"a list of {len(value)}"
    return reprlib.repr(value)
