"""Chat templates, rendered in the dialect of Jinja that transformers defines."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.errors import ModelError, NoTemplateError, PromptError, one_line
from forerun.text.roles import fit_roles

ONLY_TEXT = "only text is supported, so leave out any image, audio or file"

_ROLES = ("system", "developer", "user", "assistant", "tool")
# What ERNIE, LFM2.5 and Gemma 4 call `reasoning_content`, by the text that shows it in a template.
_REASONING_NAMES = {
    "thoughts": "thoughts",
    "message.thinking": "thinking",
    "reasoning": "reasoning",
}


class ChatTemplate:
    """A model's templates by name. Each is text or a file, and is compiled on first use."""

    def __init__(
        self, model: str, sources: Mapping[str, object], special_tokens: Mapping[str, str]
    ) -> None:
        self._model = model
        self._sources = sources
        self._defaults = {"tools": None, "documents": None, **special_tokens}
        self._compiled: dict[str, tuple[str, jinja2.Template]] = {}
        self._probed: dict[tuple[jinja2.Template, tuple[str, ...]], bool] = {}
        self.default_kwargs: Mapping[str, Any] = {}  # variables that a request may override

    def source(self, with_tools: bool) -> str:
        """The text of the template that `render` would use."""
        return self._select(with_tools)[0]

    def all_sources(self) -> str:
        """The text of the templates that can be used, if any."""
        texts = []
        for with_tools in False, True:
            with contextlib.suppress(ModelError):
                texts.append(self.source(with_tools))
        return "\n".join(texts)

    def render(self, messages: object, variables: Mapping[str, Any]) -> str:
        source, template = self._select(variables.get("tools") is not None)
        turns = read_messages(messages)
        takes = functools.partial(self._takes, template)
        for turn in turns:
            # OpenAI's newer name for the system role, which few templates know.
            if turn["role"] == "developer" and (
                "developer" not in source
                or (takes("system", "user") and not takes("developer", "user"))
            ):
                turn["role"] = "system"
            for sign, name in _REASONING_NAMES.items():
                if "reasoning_content" in turn and sign in source:
                    turn.setdefault(name, turn["reasoning_content"])
        turns = fit_roles(turns, takes)
        try:
            return template.render(
                {**self._defaults, **self.default_kwargs, **variables, "messages": turns}
            )
        except Exception as error:  # a template is a program, and can raise anything
            reason = one_line(error)
            raise PromptError(f"the chat template rejected the conversation: {reason}") from error

    def takes(self, *roles: str) -> bool:
        """Whether the template writes every message of a conversation with these roles."""
        return self._takes(self._select(with_tools=False)[1], *roles)

    def _takes(self, template: jinja2.Template, *roles: str) -> bool:
        if (template, roles) not in self._probed:
            texts = [f"probe {at}." for at in range(len(roles))]
            turns = [{"role": it, "content": text} for it, text in zip(roles, texts, strict=True)]
            try:
                prompt = template.render(
                    {**self._defaults, **self.default_kwargs, "messages": turns}
                )
            except Exception:
                prompt = ""
            self._probed[template, roles] = all(text in prompt for text in texts)
        return self._probed[template, roles]

    def _select(self, with_tools: bool) -> tuple[str, jinja2.Template]:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._compiled:
            self._compiled[name] = self._compile(self._sources.get(name))
        return self._compiled[name]

    def _compile(self, source: object) -> tuple[str, jinja2.Template]:
        try:
            text = source.read_text("utf-8-sig") if isinstance(source, Path) else source
            if isinstance(text, str) and text:
                return text, _environment().from_string(text)
        except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
            reason = one_line(error)
            raise ModelError(f"{self._model}: cannot read the chat template: {reason}") from error
        raise NoTemplateError(f"{self._model} has no chat template; give it a plain prompt instead")


def read_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise PromptError("messages must be a list of at least one message")
    return [_read_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _read_message(message: object, where: str) -> dict[str, Any]:
    """A copy with plain text for content. Null fields go, as templates test for their presence."""
    if not isinstance(message, Mapping):
        raise PromptError(f"{where} must be an object with a role and content")
    turn = {key: value for key, value in message.items() if value is not None}
    if not isinstance(turn.get("role"), str) or not turn["role"]:
        raise PromptError(f"{where} needs a role, such as 'user'")
    # A template may have roles of its own, but it would take a near miss for one of those.
    if (meant := turn["role"].lower().strip(" .:\t\r\n")) in _ROLES and meant != turn["role"]:
        raise PromptError(f"{where} has the role {turn['role']!r}; write {meant!r}")
    if isinstance(turn.get("reasoning"), str):  # vLLM's and OpenRouter's name for it
        thought = turn.pop("reasoning")
        turn["reasoning_content"] = turn.get("reasoning_content") or thought
    may_be_silent = turn.get("tool_calls") or turn.get("reasoning_content")
    content = turn.get("content", "" if may_be_silent else turn.get("refusal"))
    if isinstance(content, list | tuple):
        content = "\n".join(
            _read_part(part, f"{where}.content[{at}]") for at, part in enumerate(content)
        )
    if not isinstance(content, str):
        raise PromptError(f"{where} needs content: a string or a list of text parts")
    return turn | {"content": content}


def _read_part(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise PromptError(f'{where} must be {{"type": "text", "text": "..."}}; {ONLY_TEXT}')


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and prints them unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
