"""A user's prompt as a request, and the engine's deltas for it as those that a user sees."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from forerun.config import SamplingParams
from forerun.config.checks import brief
from forerun.engine.request import InputProcessor, Request
from forerun.errors import OptionError
from forerun.logprobs import Unpacker
from forerun.outputs import Delta
from forerun.text.channels import ChannelText, plan_channels
from forerun.text.conversations import ChatOptions

Prepared = tuple[Request, Callable[[Delta], Delta]]

PLAIN_CHAT = ChatOptions()


def prepare_reply(
    processor: InputProcessor,
    prompt: Any,
    params: SamplingParams,
    same_params_as: Request | None = None,
    chat: ChatOptions = PLAIN_CHAT,
    request_id: str = "",
) -> Prepared:
    if not isinstance(params, SamplingParams):
        raise OptionError(f"expected SamplingParams, not {brief(params)}")
    tokenizer, show = processor.tokenizer, None
    options: dict[str, Any] = {}
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    if isinstance(prompt, Mapping) and prompt.keys() == {"messages"}:
        messages, output = prompt["messages"], params.structured_outputs
        channels = plan_channels(tokenizer, messages, output, chat)
        plan = channels or (None if chat == PLAIN_CHAT else chat.plan(tokenizer, messages))
        text = plan.prompt if plan else tokenizer.render_chat(messages)
        prompt = {"prompt_token_ids": processor.encode(text, add_special_tokens=False)}
        text = str(text)  # writers such as YAML's refuse a subclass
        if channels and (output or not chat.tools):
            params = dataclasses.replace(params, structured_outputs=channels.constraint)
        if plan and (channels or chat.tools):
            options["visible_special_ids"] = plan.markers
        # With tools, a script parses the calls, so it needs the text as the model wrote it.
        show = ChannelText(channels) if channels and not chat.tools else None
    if same_params_as and same_params_as.params.structured_outputs == params.structured_outputs:
        options["same_params_as"] = same_params_as
    request = processor.prepare(prompt, params, **options)
    unpack = Unpacker(lambda id: tokenizer.spelling(id).decode(errors="replace"))

    def read(delta: Delta) -> Delta:
        delta = show(unpack(delta)) if show else unpack(delta)
        if delta.result is None:
            return delta
        result = dataclasses.replace(delta.result, prompt=text, request_id=request_id)
        return dataclasses.replace(delta, result=result)

    return request, read
