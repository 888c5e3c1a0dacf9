"""From text and conversations to token ids, and back."""

from forerun.text.incremental import StopStrings, TextStream
from forerun.text.tokenizer import Tokenizer

__all__ = ["StopStrings", "TextStream", "Tokenizer"]
