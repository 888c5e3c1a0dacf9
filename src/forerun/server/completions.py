"""`/v1/completions`."""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from forerun.config import SamplingParams
from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta
from forerun.server import limits, logprobs
from forerun.server.builder import ChoicesBuilder, ResponseBuilder, Usage
from forerun.server.errors import ApiError, blaming, check_tokenizable
from forerun.server.fields import Many
from forerun.server.foreign import Unsupported
from forerun.server.options import ChoiceOptions, TopLogprobs
from forerun.server.wire import Json
from forerun.text import TextStream, Tokenizer
from forerun.text.infill import Infill

_DEFAULT_MAX_TOKENS = 16  # as in OpenAI's API


class CompletionRequest(ChoiceOptions):
    unsupported: ClassVar[Unsupported] = {
        **ChoiceOptions.unsupported,
        "top_logprobs": (0,),
        "tools": ([],),
    }
    prompt_field = "prompt"

    prompt: str | Many[str] | Many[int] | Many[Many[int]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool | None = None

    def prompts(self) -> list[Any]:
        """Each is text or a list of ids."""
        prompt = self.prompt
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if is_single else list(prompt)

    def was_cut(self, tokenizer: Tokenizer, prompt: str, ids: Sequence[int]) -> bool:
        if self.truncate_prompt_tokens is None:
            return False
        return len(ids) < len(tokenizer.encode(prompt, self.add_special_tokens is not False))


def prepare(body: CompletionRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    if body.value_of("max_tokens") is None:
        usual = processor.defaults.max_tokens or _DEFAULT_MAX_TOKENS
        body.max_tokens = max(usual, body.min_tokens or 0)
    infill = _infill(body, processor.tokenizer) if body.suffix else None
    echoed = body.logprobs if body.echo else None
    params = body.sampling(
        logprobs=body.logprobs,
        prompt_logprobs=echoed if body.prompt_logprobs is None else body.prompt_logprobs,
        structured_outputs=body.output(),
        stop_token_ids=[*(body.stop_token_ids or ()), *(infill.end_ids if infill else ())],
    )
    prompts = body.prompts()
    _check_batch(len(prompts), params)
    requests: list[Request] = []
    for prompt in prompts:
        if infill and body.suffix:
            prompt = infill.prompt(prompt, body.suffix)
        ids = body.tokens(processor, prompt, body.add_special_tokens is not False)
        same_params_as = requests[0] if requests else None
        requests.append(
            processor.prepare({"prompt_token_ids": ids}, params, same_params_as=same_params_as)
        )
    return CompletionBuilder(body, requests, processor.tokenizer, model)


def _infill(body: CompletionRequest, tokenizer: Tokenizer) -> Infill:
    prompts = body.prompts()
    if body.echo or not isinstance(prompts[0], str):
        raise ApiError("suffix needs a prompt of text, and no echo", "suffix")
    check_tokenizable("prompt", sum(len(it) + len(body.suffix or "") for it in prompts))
    with blaming("suffix"):
        return Infill(tokenizer)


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
        self._scores = logprobs.Scores.of(
            tokenizer, requests[0].params, body.return_tokens_as_token_ids
        )
        self._is_echoed, self._scores_prompt = bool(body.echo), body.prompt_logprobs is not None
        self._cursors: dict[int, _Cursor] = {}
        self._echoes = [
            self._echo(body, prompt, request.prompt_ids) if body.echo else ""
            for prompt, request in zip(body.prompts(), requests, strict=True)
        ]

    def push(self, delta: Delta) -> Iterable[str]:
        choice = self._choice(delta)
        is_scored = delta.logprobs or delta.prompt_logprobs
        has_news = choice["text"] or delta.finish_reason or is_scored or self._shows_ids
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
            echoed_scores = (self._is_echoed and delta.prompt_logprobs) or ()
            echoed = request.prompt_ids if echoed_scores else ()
            offsets = map(self._cursors[index].advance, delta.token_ids)
            choice["logprobs"] = self._scores.columns(
                [*echoed, *delta.token_ids],
                [*echoed_scores, *delta.logprobs],
                array("q", [*self._offsets_in(echo, echoed), *offsets]),
            )
        if self._scores_prompt and delta.prompt_logprobs:
            choice["prompt_logprobs"] = self._scores.by_id(delta.prompt_logprobs)
        if self._shows_ids:
            choice["token_ids"] = delta.token_ids
            if is_first:
                choice["prompt_token_ids"] = request.prompt_ids
        return choice

    def _echo(self, body: CompletionRequest, prompt: str | list[int], ids: Sequence[int]) -> str:
        if isinstance(prompt, str) and not body.was_cut(self._tokenizer, prompt, ids):
            return prompt
        return "".join(logprobs.spell_out(self._tokenizer, ids))

    def _offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Counted from the end, since a tokenizer may put tokens before the text."""
        lengths = map(len, logprobs.spell_out(self._tokenizer, tokens))
        *starts, end = itertools.accumulate(lengths, initial=0)
        return [max(start - end + len(text), 0) for start in starts]
