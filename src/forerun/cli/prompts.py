"""How the user's text becomes a prompt."""

import json
import re
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError, NoTemplateError, OptionError, PromptError

Message = dict[str, Any]

# Python hands over each byte that is not UTF-8 as one of these, in arguments and in files.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def require_utf8(text: str, what: str) -> str:
    if stray := _STRAY_BYTE.search(text):
        byte = ord(stray[0]) - 0xDC00
        raise PromptError(f"{what} is not UTF-8 (byte {byte:#x} at character {stray.start() + 1})")
    return text


def require_text(start: bytes, what: str) -> None:
    """UTF-16 and binary files can pass for UTF-8, but not with a byte order mark or a NUL."""
    if not (encoding := json.detect_encoding(start)).startswith("utf-8"):
        raise PromptError(f"{what} looks like {encoding[:6].upper()}; save it as UTF-8")
    if b"\0" in start:
        raise PromptError(
            f"{what} is not UTF-8 text; it looks compressed (as by gzip), binary, or like UTF-16"
        )


def explain(error: ForerunError) -> str:
    """The error's message, with the command line's way around a missing chat template."""
    hint = ", with `forerun generate --raw`" if isinstance(error, NoTemplateError) else ""
    return f"{error}{hint}"


@dataclass(frozen=True)
class Framing:
    """What --system and --raw ask for."""

    system: str | None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.system is not None:
            require_utf8(self.system, "--system")
            if self.raw:
                raise OptionError("--system needs the chat template, which --raw leaves out")

    def text(self, text: str) -> Any:
        if not text:
            raise PromptError("the prompt is empty")
        return text if self.raw else self.conversation([{"role": "user", "content": text}])

    def conversation(self, messages: Any) -> Any:
        """A conversation's own system message wins. A malformed one is the driver's to report."""
        match messages:
            case [{"role": "system" | "developer"}, *_]:
                pass
            case [_, *_] if self.system is not None:
                messages = [{"role": "system", "content": self.system}, *messages]
        return {"messages": messages}
