"""The public API."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

from forerun.config import EngineConfig, SamplingParams
from forerun.config.checks import brief
from forerun.driver import Driver
from forerun.engine.request import InputProcessor, Prompt, Request
from forerun.errors import OptionError, PromptError
from forerun.logprobs import Unpacker
from forerun.outputs import Delta, RequestOutput
from forerun.text.channels import ChannelText, plan_channels

Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Prepared = tuple[Request, Callable[[Delta], Delta]]


class LLM:
    """A loaded model. `model` is a Hugging Face name or a folder; see docs/options.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        settings: dict[str, Any] = {"model": model, **options}
        self._driver = Driver(EngineConfig(**settings))

    @property
    def isa(self) -> str:
        """The instruction set in use, such as "avx512", "avx2", "portable" or "sm_90"."""
        return self._driver.isa

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continues each prompt, given as text or as `{"prompt_token_ids": [...]}`."""
        deltas = self._run(self._prepare(_listed(prompts), sampling_params))
        results = {delta.prompt_index: delta.result for delta in deltas if delta.result}
        return [results[index] for index in range(len(results))]

    def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several, through the model's chat template."""
        conversations = messages if _is_batch_of_conversations(messages) else [messages]
        return self.generate([{"messages": each} for each in conversations], sampling_params)

    def stream(
        self, prompts: Prompt | Sequence[Prompt] | Conversation, sampling_params: Params = None
    ) -> Generator[Delta, None, None]:
        """Yields what each step adds to the replies. Closing the generator aborts them.

        It takes what `generate` takes, or what `chat` takes.
        """
        return self._run(self._prepare(_listed(prompts, or_chats=True), sampling_params))

    def _run(self, prepared: list[Prepared]) -> Generator[Delta, None, None]:
        with contextlib.closing(self._driver.run(request for request, _ in prepared)) as deltas:
            for delta in deltas:
                yield prepared[delta.prompt_index][1](delta)

    def _prepare(self, prompts: list[Any], params: Params) -> list[Prepared]:
        """Checks every prompt before any runs."""
        each: Sequence[Any] = (
            params
            if isinstance(params, list | tuple)
            else [SamplingParams() if params is None else params] * len(prompts)
        )
        if len(each) != len(prompts):
            raise OptionError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        prepared: list[Prepared] = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            same_params_as = prepared[-1][0] if index and own is each[index - 1] else None
            try:
                prepared.append(prepare_reply(self._driver.processor, prompt, own, same_params_as))
            except PromptError as error:
                if len(prompts) == 1:
                    raise
                raise PromptError(f"prompt {index}: {error}") from None
        return prepared


def prepare_reply(
    processor: InputProcessor,
    prompt: Any,
    params: SamplingParams,
    same_params_as: Request | None = None,
) -> Prepared:
    """A request, and what turns the engine's deltas for it into those that a user sees."""
    unpack, plan = Unpacker(), None
    options: dict[str, Any] = {}
    if isinstance(params, SamplingParams):  # or the processor says what is wrong
        plan = plan_channels(processor.tokenizer, prompt, params.structured_outputs)
    if plan:
        prompt = {"prompt_token_ids": processor.encode(plan.prompt, False)}
        params = dataclasses.replace(params, structured_outputs=plan.constraint)
        options["visible_special_ids"] = plan.markers
    if same_params_as and same_params_as.params.structured_outputs == params.structured_outputs:
        options["same_params_as"] = same_params_as
    request = processor.prepare(prompt, params, **options)
    if plan is None:
        return request, unpack
    show = ChannelText(plan)
    return request, lambda delta: show(unpack(delta))


def _is_batch_of_conversations(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], list | tuple)


def _listed(prompts: Any, or_chats: bool = False) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise PromptError(f"expected a prompt or a list of prompts, not {brief(prompts)}")
    listed = list(prompts)
    if or_chats and _is_batch_of_conversations(listed):
        return [{"messages": conversation} for conversation in listed]
    if or_chats and listed and isinstance(listed[0], Mapping) and "role" in listed[0]:
        return [{"messages": listed}]
    return listed
