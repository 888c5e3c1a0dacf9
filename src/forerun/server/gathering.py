"""Joins a reply's deltas."""

import dataclasses

from forerun.logprobs import size_of
from forerun.outputs import Delta, RequestOutput, TokenLogprobs
from forerun.server import limits
from forerun.server.errors import ApiError


class Gathered:
    def __init__(self, results_alone: bool = False, logprobs: bool = True) -> None:
        self.results: dict[int, RequestOutput] = {}
        self._results_alone, self._keeps_logprobs = results_alone, logprobs
        self._logprob_bytes = 0
        self._choices: dict[tuple[int, int], Delta] = {}

    def add(self, delta: Delta) -> None:
        """A copy of a choice's first delta grows, and gets its text and its reason at the end."""
        if delta.result:
            self.results[delta.prompt_index] = delta.result
        if self._results_alone:
            return
        if delta.logprobs is not None or delta.prompt_logprobs:
            delta = self._count_logprobs(delta)
        key = delta.prompt_index, delta.index
        if key not in self._choices:
            logprobs: list[TokenLogprobs] | None = None if delta.logprobs is None else []
            self._choices[key] = dataclasses.replace(
                delta, token_ids=[], token_texts=[], token_drafters=[], logprobs=logprobs
            )
        so_far = self._choices[key]
        so_far.token_ids.extend(delta.token_ids)
        so_far.token_texts.extend(delta.token_texts)
        so_far.token_drafters.extend(delta.token_drafters)
        if so_far.logprobs is not None:
            so_far.logprobs.extend(delta.logprobs or ())
        if reason := delta.finish_reason:
            text = "".join(so_far.token_texts)
            self._choices[key] = dataclasses.replace(
                so_far, text=text, finish_reason=reason, result=delta.result
            )

    def choices(self) -> list[Delta]:
        return [self._choices[key] for key in sorted(self._choices)]

    def _count_logprobs(self, delta: Delta) -> Delta:
        if not self._keeps_logprobs:
            return dataclasses.replace(delta, logprobs=None, prompt_logprobs=None)
        self._logprob_bytes += size_of(delta)
        if self._logprob_bytes > limits.MAX_LOGPROB_BYTES:
            self._choices.clear()
            raise ApiError(
                f"logprobs: the reply's have reached {limits.MAX_LOGPROB_BYTES // 10**6} MB; ask "
                "for fewer tokens, choices or alternatives, or stream a chat or a completion",
                "logprobs",
            )
        return delta
