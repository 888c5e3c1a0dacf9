"""A chat template that a user gives in place of the model's."""

import copy
import os
from pathlib import Path

from forerun.config.checks import refusal
from forerun.errors import ModelError, NoTemplateError, OptionError
from forerun.text.chat import ChatTemplate
from forerun.text.tokenizer import Tokenizer


def read_template(option: str, given: object) -> str:
    """The text of a template that compiles, from its file or from itself."""
    if not isinstance(given, str | os.PathLike):
        raise refusal(option, "a Jinja template or its file", given)
    is_text = isinstance(given, str) and ("{{" in given or "{%" in given)
    try:
        template = ChatTemplate(option, {"default": given if is_text else Path(given)}, {})
        return template.source(with_tools=False)
    except NoTemplateError:
        raise OptionError(f"{option} is empty", option) from None
    except ModelError as error:
        raise OptionError(str(error), option) from None


def with_template(tokenizer: Tokenizer, given: object) -> Tokenizer:
    """A view of `tokenizer` that renders with another template, unless `given` is None."""
    if given is None:
        return tokenizer
    sources = {"default": read_template("chat_template", given)}
    view = copy.copy(tokenizer)
    view.template = ChatTemplate("chat_template", sources, tokenizer.named_tokens)
    view.template.default_kwargs = tokenizer.template.default_kwargs
    vars(view).pop("controls", None)  # they depend on the template
    return view
