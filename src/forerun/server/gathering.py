"""Joins a reply's deltas."""

import dataclasses

from forerun.outputs import Delta, RequestOutput, TokenLogprobs


class Gathered:
    def __init__(self, results_alone: bool = False) -> None:
        self.results: dict[int, RequestOutput] = {}
        self._results_alone = results_alone
        self._choices: dict[tuple[int, int], Delta] = {}

    def add(self, delta: Delta) -> None:
        """A copy of a choice's first delta grows, and gets its text and its reason at the end."""
        if delta.result:
            self.results[delta.prompt_index] = delta.result
        if self._results_alone:
            return
        key = delta.prompt_index, delta.index
        if key not in self._choices:
            logprobs: list[TokenLogprobs] | None = None if delta.logprobs is None else []
            self._choices[key] = dataclasses.replace(
                delta, token_ids=[], token_texts=[], logprobs=logprobs
            )
        so_far = self._choices[key]
        so_far.token_ids.extend(delta.token_ids)
        so_far.token_texts.extend(delta.token_texts)
        if so_far.logprobs is not None:
            so_far.logprobs.extend(delta.logprobs or ())
        if reason := delta.finish_reason:
            text = "".join(so_far.token_texts)
            self._choices[key] = dataclasses.replace(so_far, text=text, finish_reason=reason)

    def choices(self) -> list[Delta]:
        return [self._choices[key] for key in sorted(self._choices)]
