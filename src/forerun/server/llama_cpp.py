"""`/completion` and `/infill`, the routes of llama.cpp's server that editors and scripts use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from forerun.engine.request import InputProcessor, Request
from forerun.outputs import Delta, RequestOutput
from forerun.server.builder import ResponseBuilder, Usage, event
from forerun.server.errors import ApiError, check_tokenizable
from forerun.server.fields import Fields, Many
from forerun.server.foreign import Unsupported
from forerun.server.options import Format, Options, TokenCount
from forerun.server.wire import Json
from forerun.text.infill import Infill


class _NativeOptions(Options):
    unsupported: ClassVar[Unsupported] = {**Options.unsupported, "n": (1,)}
    spellings: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Options.spellings,
        "max_tokens": ("n_predict", "max_tokens"),
    }

    n_predict: TokenCount | None = None
    max_tokens: TokenCount | None = None
    return_tokens: bool | None = None

    def reply_format(self) -> tuple[str, Format | None]:
        return "json_schema", None


class NativeRequest(_NativeOptions):
    prompt_field = "prompt"

    prompt: str | Many[int]


class ExtraFile(Fields):
    hints = frozenset({"time"})

    text: str
    filename: str | None = None


class InfillRequest(_NativeOptions):
    prompt_field = "input_prefix"

    input_prefix: str | None = None
    input_suffix: str | None = None
    input_extra: Many[ExtraFile] | None = None
    prompt: str | None = None  # the start of the line, which follows the prefix


def complete(body: NativeRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    params = body.sampling(structured_outputs=body.output())
    ids = body.tokens(processor, body.prompt, add_special_tokens=True)
    return NativeBuilder(body, processor.prepare({"prompt_token_ids": ids}, params), model)


def infill(body: InfillRequest, processor: InputProcessor, model: str) -> ResponseBuilder:
    layout = Infill(processor.tokenizer)
    ends = [*(body.stop_token_ids or ()), *layout.end_ids]
    params = body.sampling(structured_outputs=body.output(), stop_token_ids=ends)
    prefix, suffix = (body.input_prefix or "") + (body.prompt or ""), body.input_suffix or ""
    files = [(file.filename or "snippet", file.text) for file in body.input_extra or ()]
    check_tokenizable("input_prefix", len(prefix + suffix) + sum(len(a + b) for a, b in files))
    ids = layout.prompt(prefix, suffix, files, body.prompt_room(processor))
    return NativeBuilder(body, processor.prepare({"prompt_token_ids": ids}, params), model)


class NativeBuilder(ResponseBuilder):
    def __init__(self, body: _NativeOptions, request: Request, model: str) -> None:
        super().__init__("cmpl-", body, [request])
        self._model = model
        self._shows_ids = self.is_streamed or bool(body.return_tokens)

    def push(self, delta: Delta) -> Iterator[str]:
        if delta.token_ids:
            yield from event(self._said(delta) | {"stop": False})
        if delta.result:
            yield from event({"index": 0, "content": "", "tokens": []} | self._ending(delta.result))

    def end(self, usage: Usage) -> Iterable[str]:
        return ()

    def fail(self, error: ApiError) -> Iterator[str]:
        return event(error.body())

    def whole(self, deltas: Sequence[Delta], usage: Usage) -> Json:
        assert deltas[0].result
        return self._said(deltas[0]) | self._ending(deltas[0].result)

    def _said(self, delta: Delta) -> Json:
        ids = delta.token_ids if self._shows_ids else []
        return {"index": 0, "content": delta.text, "tokens": ids}

    def _ending(self, result: RequestOutput) -> Json:
        [output], metrics = result.outputs, result.metrics
        has_stopped, prompt = output.finish_reason == "stop", len(result.prompt_token_ids)
        word = output.stop_reason if has_stopped and isinstance(output.stop_reason, str) else ""
        reading = metrics.time_to_first_token - metrics.queue_time
        return {
            "stop": True,
            "model": self._model,
            "stop_type": "word" if word else "eos" if has_stopped else "limit",
            "stopping_word": word,
            "tokens_predicted": len(output.token_ids),
            "tokens_evaluated": prompt,
            "tokens_cached": metrics.cached_tokens,
            "timings": {
                "cache_n": metrics.cached_tokens,
                **_timing("prompt", prompt - metrics.cached_tokens, reading),
                **_timing("predicted", len(output.token_ids), metrics.decode_time, untimed=1),
                "draft_n": metrics.drafted,
                "draft_n_accepted": metrics.accepted,
            },
        }


def _timing(stage: str, tokens: int, seconds: float, untimed: int = 0) -> Json:
    timed = max(0, tokens - untimed)
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / timed if timed else 0.0,
        f"{stage}_per_second": timed / seconds if seconds > 0 else 0.0,
    }
