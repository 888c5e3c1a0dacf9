"""The public API."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from forerun.config import EngineConfig, SamplingParams
from forerun.config.checks import brief
from forerun.config.defaults import Defaults
from forerun.config.foreign.translation import Translation, adopted
from forerun.driver import CLOSED, Driver
from forerun.engine.replies import PLAIN_CHAT, Prepared, prepare_reply
from forerun.engine.request import Prompt
from forerun.errors import ForerunError, OptionError, PromptError
from forerun.outputs import Delta, RequestOutput
from forerun.text.conversations import ChatOptions, is_batch_of_conversations
from forerun.text.given_template import read_template, with_template
from forerun.text.script_tokenizer import ScriptTokenizer

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Bar = bool | Callable[..., Any]  # or what makes one, as `tqdm` does

_OPTIONS = [field.name for field in dataclasses.fields(EngineConfig)]


class LLM:
    """A loaded model. `model` is a Hugging Face name or a folder; see docs/options.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config, defaults, template = _settings({"model": model, **options})
        self._open: Driver | None = Driver(config, defaults=defaults, chat_template=template)
        self._request_ids = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model and its cache. Any later use, but another `close`, is an error."""
        if self._open:
            self._open.close()
            self._open = None
            gc.collect()  # an engine has cycles, and the next model may need its memory at once

    @property
    def isa(self) -> str:
        """The instruction set in use, such as "avx512", "avx2", "portable" or "sm_90"."""
        return self._driver.isa

    def get_tokenizer(self) -> ScriptTokenizer:
        """The model's tokenizer, with the usual methods of one from transformers."""
        return self._tokenizer

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Bar = False,
        **others: Any,
    ) -> list[RequestOutput]:
        """Continues each prompt, given as text or as `{"prompt_token_ids": [...]}`."""
        adopted(others, (), "LLM's methods")
        return self._results(self._prepare(_listed(prompts), sampling_params), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: Bar = False,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several, through the model's chat template."""
        adopted(others, (), "LLM's methods")
        options = ChatOptions.checked(
            tools, chat_template_kwargs, add_generation_prompt, continue_final_message
        )
        conversations = messages if is_batch_of_conversations(messages) else [messages]
        prompts = [{"messages": each} for each in conversations]
        prepared = self._prepare(prompts, sampling_params, options, chat_template)
        return self._results(prepared, use_tqdm)

    def stream(
        self, prompts: Prompt | Sequence[Prompt] | Conversation, sampling_params: Params = None
    ) -> Generator[Delta, None, None]:
        """Yields what each step adds to the replies. Closing the generator aborts them.

        It takes what `generate` takes, or what `chat` takes.
        """
        return self._run(self._prepare(_listed(prompts, or_chats=True), sampling_params))

    @property
    def _driver(self) -> Driver:
        if self._open is None:
            raise ForerunError(CLOSED)
        return self._open

    @functools.cached_property
    def _tokenizer(self) -> ScriptTokenizer:
        return ScriptTokenizer(self._driver.processor.tokenizer)

    def _results(self, prepared: list[Prepared], use_tqdm: Bar) -> list[RequestOutput]:
        results: dict[int, RequestOutput] = {}
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(_bar(use_tqdm, len(prepared))) if use_tqdm else None
            for delta in stack.enter_context(contextlib.closing(self._run(prepared))):
                if delta.result:
                    results[delta.prompt_index] = delta.result
                    if bar is not None:
                        bar.update(1)
        return [results[index] for index in range(len(results))]

    def _run(self, prepared: list[Prepared]) -> Generator[Delta, None, None]:
        with contextlib.closing(self._driver.run(request for request, _ in prepared)) as deltas:
            for delta in deltas:
                yield prepared[delta.prompt_index][1](delta)

    def _prepare(
        self,
        prompts: list[Any],
        params: Params,
        chat: ChatOptions = PLAIN_CHAT,
        template: str | None = None,
    ) -> list[Prepared]:
        """Checks every prompt before any runs."""
        each: Sequence[Any] = (
            params
            if isinstance(params, list | tuple)
            else [SamplingParams() if params is None else params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise OptionError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        processor = self._driver.processor
        tokenizer = with_template(processor.tokenizer, template)
        processor = dataclasses.replace(processor, tokenizer=tokenizer)
        prepared: list[Prepared] = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            same_params_as = prepared[-1][0] if index and own is each[index - 1] else None
            id = str(next(self._request_ids))
            try:
                prepared.append(prepare_reply(processor, prompt, own, same_params_as, chat, id))
            except PromptError as error:
                if len(prompts) == 1:
                    raise
                raise PromptError(f"prompt {index}: {error}") from None
        return prepared


def _settings(options: Mapping[str, Any]) -> tuple[EngineConfig, Defaults, str | None]:
    """Forerun's own options, vLLM's and FastDeploy's, as a config, defaults and a chat template."""
    translation = Translation()
    translation.add_keywords(options, _OPTIONS, "own", "vLLM and FastDeploy")
    translation.finish()
    settings, defaults = translation.settings, Defaults.take(translation)
    template = settings.pop("chat_template", None)
    for key in [key for key in settings if key not in _OPTIONS]:
        is_variable = key.startswith("HF_")
        advice = f"set {key} before Python starts" if is_variable else "use `forerun serve` for it"
        translation.refuse(translation.sources[key], advice)
    translation.announce()
    source = None if template is None else read_template("chat_template", template)
    return EngineConfig(**settings), defaults, source


def _bar(use_tqdm: Bar, total: int) -> contextlib.closing[Any]:
    from huggingface_hub.utils.tqdm import tqdm

    make: Any = (
        use_tqdm if callable(use_tqdm) else functools.partial(tqdm, disable=False, file=sys.stderr)
    )
    return contextlib.closing(make(total=total, desc="Generating"))


def _listed(prompts: Any, or_chats: bool = False) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise PromptError(f"expected a prompt or a list of prompts, not {brief(prompts)}")
    listed = list(prompts)
    if or_chats and is_batch_of_conversations(listed):
        return [{"messages": conversation} for conversation in listed]
    if or_chats and listed and isinstance(listed[0], Mapping) and "role" in listed[0]:
        return [{"messages": listed}]
    return listed
