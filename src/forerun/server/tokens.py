"""`/tokenize`, `/detokenize` and `/tokenizer_info`, for the clients of vLLM and llama.cpp."""

import contextlib
from typing import ClassVar

from forerun.config.checks import brief
from forerun.engine.request import InputProcessor
from forerun.errors import ModelError
from forerun.server import logprobs
from forerun.server.chat_request import ChatToolChoice, ChatTools, Messages, toolbox_of
from forerun.server.conversation import AnyEffort, ToolMode
from forerun.server.errors import ApiError, blaming, check_tokenizable
from forerun.server.fields import Many
from forerun.server.foreign import IN_CONVERSATIONS, Unsupported
from forerun.server.options import Addressed
from forerun.server.wire import Json
from forerun.text import Tokenizer
from forerun.text.tools import plan_chat


class TokenizeRequest(Addressed):
    unsupported: ClassVar[Unsupported] = {**IN_CONVERSATIONS, "with_pieces": (False,)}

    prompt: str | None = None
    messages: Messages | None = None
    tools: ChatTools | None = None
    tool_choice: ToolMode | ChatToolChoice | None = None
    reasoning_effort: AnyEffort = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    continue_final_message: bool | None = None
    return_token_strs: bool | None = None
    content: str | None = None  # llama.cpp's, with the next
    add_special: bool | None = None


class DetokenizeRequest(Addressed):
    tokens: Many[int]


def tokenize(body: TokenizeRequest, processor: InputProcessor) -> Json:
    if body.content is not None and body.prompt is None and body.messages is None:
        body.prompt, body.add_special_tokens = body.content, bool(body.add_special)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either prompt or messages", "prompt")
    field = "messages" if body.prompt is None else "prompt"
    with blaming(field):
        text = _chat_prompt(body, processor) if body.prompt is None else body.prompt
    # Not `InputProcessor.encode`: a client counts tokens to learn by how much a text is too long.
    check_tokenizable(field, len(text))
    asked = body.add_special_tokens
    ids = processor.tokenizer.encode(text, field == "prompt" if asked is None else asked)
    counted: Json = {"count": len(ids), "max_model_len": processor.max_len, "tokens": ids}
    if body.return_token_strs:
        counted["token_strs"] = [logprobs.label(processor.tokenizer, id) for id in ids]
    return counted


def detokenize(body: DetokenizeRequest, processor: InputProcessor) -> Json:
    for id in body.tokens:
        if not 0 <= id < processor.vocab_size:
            outside = f"outside the vocabulary of {processor.vocab_size}"
            raise ApiError(f"tokens: token id {brief(id)} is {outside}", "tokens")
    text = "".join(logprobs.spell_out(processor.tokenizer, body.tokens))
    return {"prompt": text, "content": text}


def describe(tokenizer: Tokenizer) -> Json:
    described = {"tokenizer_class": tokenizer.published_class, **tokenizer.named_tokens}
    with contextlib.suppress(ModelError):
        described["chat_template"] = tokenizer.template.source(with_tools=False)
    return described


def _chat_prompt(body: TokenizeRequest, processor: InputProcessor) -> str:
    toolbox = toolbox_of(body.tools, body.tool_choice)
    return plan_chat(
        processor.tokenizer,
        [message.as_turn() for message in body.messages or ()],
        tools=toolbox.tools,
        tool_choice=toolbox.choice,
        template_kwargs=body.chat_template_kwargs,
        effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
    ).prompt
