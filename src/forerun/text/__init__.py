"""From text and conversations to token ids, and back."""

from forerun.text.incremental import TextStream
from forerun.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
