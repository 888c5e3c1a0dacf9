"""A model's config.json, read with checks."""

from typing import Any

from forerun.errors import ModelError

_LARGEST = 3e38  # that the kernels' float32 holds


class Settings:
    """A null counts as absent. A setting that is absent with no default, or wrong, is refused."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name = name
        self.config = config

    def integer(
        self, key: str, default: int | None = None, least: int = 1, most: int = 2**63
    ) -> int:
        value = self._setting(key, default)
        if type(value) is not int or value < least:
            raise self._bad(key, "a positive integer" if least == 1 else f"an integer from {least}")
        self.require(value <= most, f"{key} is {value}; the limit is {most}")
        return value

    def integers(self, key: str) -> list[int]:
        values = self._setting(key, [])
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self._bad(key, "a list of integers")
        return values

    def number(self, key: str, default: float | None = None, least: float = -_LARGEST) -> float:
        value = self._setting(key, default)
        if type(value) not in (int, float) or not abs(value) < 1e308:
            raise self._bad(key, "a finite number")
        self.require(least <= value <= _LARGEST, f"{key} is {value}, which is out of range")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._setting(key, default)
        if not isinstance(value, bool):
            raise self._bad(key, "true or false")
        return value

    def layer_types(self, usual: list[str], *supported: str, key: str = "layer_types") -> list[str]:
        """Each layer's kind. `usual` has the family's own pattern, for as many layers."""
        kinds = self._setting(key, usual)
        self.require(
            isinstance(kinds, list) and [it in supported for it in kinds] == [True] * len(usual),
            f"{key} must give {' or '.join(supported)} for each of {len(usual)} layers",
        )
        return list(kinds)

    def only(self, key: str, *supported: object) -> None:
        """Refuses a setting that is present with any other value."""
        value = self.config.get(key)
        self.require(value is None or value in supported, f"{key} {value!r} is not supported")

    def require(self, holds: object, reason: str) -> None:
        if not holds:
            raise ModelError(f"{self.name}: {reason}")

    def with_defaults(self, **defaults: object) -> "Settings":
        """For the settings that a family's config may leave out."""
        return Settings(self.name, defaults | self.config)

    def _setting(self, key: str, default: object) -> Any:
        value = self.config.get(key)
        self.require(value is not None or default is not None, f"config.json has no {key}")
        return default if value is None else value

    def _bad(self, key: str, expected: str) -> ModelError:
        value = self.config.get(key)
        return ModelError(f"{self.name}: {key} in config.json must be {expected}, not {value!r}")
