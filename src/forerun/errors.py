"""The exceptions that Forerun raises on purpose. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator


class ForerunError(Exception):
    """The base of every error below."""


class ModelError(ForerunError):
    """A model cannot be found, read or run."""


class NoTemplateError(ModelError):
    """A conversation was given to a model that has no chat template."""


class DeviceError(ForerunError):
    """A device, its driver or the package that runs it is missing or fails."""


class InsufficientMemoryError(ForerunError, MemoryError):
    """A model or its cache does not fit in memory."""


class OptionError(ForerunError, ValueError):
    """An option is unknown, of the wrong type or out of range."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class PromptError(ForerunError, ValueError):
    """A prompt or a conversation is malformed or too long."""


class ContextError(PromptError):
    """A prompt leaves no room in the model's context."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def type_and_message(error: BaseException) -> str:
    """For an error that nobody expected, whose type may say more than its message."""
    return f"{type(error).__name__}: {one_line(error)[:300]}".removesuffix(": ")


@contextlib.contextmanager
def needing_extra(extra: str, user: str, kind: type[ForerunError] = ForerunError) -> Iterator[None]:
    """Around the imports that need one of the package's extras."""
    try:
        yield
    except (ImportError, OSError) as error:  # the latter from a missing shared library
        raise kind(
            f"{user} needs Forerun's {extra} extra ({one_line(error)}): "
            f'run pip install ".[{extra}]" in its folder'
        ) from error
