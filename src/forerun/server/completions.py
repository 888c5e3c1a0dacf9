"""`/v1/completions`."""

import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from forerun.config import SamplingParams
from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta
from forerun.server import limits, logprobs
from forerun.server.builder import ChoicesBuilder, ResponseBuilder, Usage
from forerun.server.errors import ApiError
from forerun.server.fields import Many
from forerun.server.options import ChoiceOptions, TopLogprobs
from forerun.server.wire import Json
from forerun.text import TextStream, Tokenizer

_DEFAULT_MAX_TOKENS = 16  # as in OpenAI's API


class CompletionRequest(ChoiceOptions):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **ChoiceOptions.unsupported,
        "suffix": ("",),
        "max_completion_tokens": (),
        "top_logprobs": (0,),
        "tools": ([],),
    }
    prompt_field = "prompt"

    prompt: str | Many[str] | Many[int] | Many[Many[int]]
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool | None = None

    def prompts(self) -> list[Any]:
        """Each is text or a list of ids."""
        prompt = self.prompt
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_single else list(prompt)


def prepare(body: CompletionRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    usual_length = max(_DEFAULT_MAX_TOKENS, body.min_tokens or 0)
    params = body.sampling(
        max_tokens=usual_length if body.max_tokens is None else body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=body.logprobs if body.echo else None,
        structured_outputs=body.output(),
    )
    prompts = body.prompts()
    _check_batch(len(prompts), params)
    requests: list[Request] = []
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt = processor.encode(prompt, body.add_special_tokens is not False)
        same_params_as = requests[0] if requests else None
        requests.append(
            processor.prepare({"prompt_token_ids": prompt}, params, same_params_as=same_params_as)
        )
    return CompletionBuilder(body, requests, processor.tokenizer, model)


def _check_batch(prompts: int, params: SamplingParams) -> None:
    if prompts * params.n > limits.MAX_SEQUENCES:
        most = f"{limits.MAX_SEQUENCES} choices"
        raise ApiError(f"prompt: {prompts} prompts times n={params.n} is over {most}", "prompt")


class _Cursor:
    """Where a choice's tokens begin in its text, which a delta cannot say while it holds some
    back for a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], start: int) -> None:
        self._text = TextStream(tokenizer, prompt_ids)
        self._at = start

    def advance(self, token: int) -> int:
        start = self._at
        self._at += len(self._text.push(token))
        return start


class CompletionBuilder(ChoicesBuilder):
    def __init__(
        self, body: CompletionRequest, requests: Sequence[Request], tokenizer: Tokenizer, model: str
    ) -> None:
        super().__init__("cmpl-", "text_completion", model, body, requests)
        self._tokenizer = tokenizer
        self._cursors: dict[int, _Cursor] = {}
        self._echoes = [self._text_of(prompt) if body.echo else "" for prompt in body.prompts()]

    def push(self, delta: Delta) -> Iterable[str]:
        choice = self._choice(delta)
        has_news = choice["text"] or delta.finish_reason or delta.logprobs or self._shows_ids
        return self._chunk(choice) if has_news else ()

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        return self._body(list(map(self._choice, deltas)), usage)

    def _choice(self, delta: Delta) -> Json:
        request = self.requests[delta.prompt_index]
        index = delta.prompt_index * request.params.n + delta.index
        is_first = index not in self._cursors
        echo = self._echoes[delta.prompt_index] if is_first else ""
        if is_first:
            self._cursors[index] = _Cursor(self._tokenizer, request.prompt_ids, len(echo))
        choice: Json = {
            "index": index,
            "text": echo + delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if delta.logprobs is not None:
            echoed = request.prompt_ids if delta.prompt_logprobs else ()
            offsets = map(self._cursors[index].advance, delta.token_ids)
            choice["logprobs"] = logprobs.columns(
                self._tokenizer,
                [*echoed, *delta.token_ids],
                [*(delta.prompt_logprobs or ()), *delta.logprobs],
                array("q", [*self._offsets_in(echo, echoed), *offsets]),
            )
        if self._shows_ids:
            choice["token_ids"] = delta.token_ids
            if is_first:
                choice["prompt_token_ids"] = request.prompt_ids
        return choice

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return "".join(logprobs.spell_out(self._tokenizer, prompt))

    def _offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Counted from the end, since a tokenizer may put tokens before the text."""
        lengths = map(len, logprobs.spell_out(self._tokenizer, tokens))
        *starts, end = itertools.accumulate(lengths, initial=0)
        return [max(start - end + len(text), 0) for start in starts]
