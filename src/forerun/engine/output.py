"""From a group's sampled tokens to its deltas: text, stop rules, logprobs and metrics."""

import dataclasses
from collections.abc import Callable, Iterable

from forerun.backends.contract import Logits
from forerun.engine.sequence import Sequence, SequenceGroup
from forerun.logprobs import Entry, PackedLogprobs
from forerun.outputs import CompletionOutput, Delta, DraftCounts, RequestOutput, TokenLogprobs
from forerun.sampling.verify import Accepted, Draft
from forerun.text import TextStream, Tokenizer


@dataclasses.dataclass(slots=True)
class _Text:
    detokenizer: TextStream
    pieces: list[str] = dataclasses.field(default_factory=list)
    stop_reason: str | int | None = None


class OutputProcessor:
    """For one request. It alone appends to a sequence, since a stop rule may cut a draft short."""

    def __init__(
        self, group: SequenceGroup, tokenizer: Tokenizer, prompt_index: int, now: float
    ) -> None:
        self.group, self._tokenizer, request = group, tokenizer, group.request
        self._prompt_index, self._arrival, self._was_scheduled = prompt_index, now, False
        # All that a reply's text needs of the prompt, which may begin with many special tokens.
        opening = next(([id] for id in request.prompt_ids if tokenizer.piece(id)), [])
        rules = group.compiled.stop, request.visible_special_ids
        keeps_stop = request.params.include_stop_str_in_output
        self._texts = [
            _Text(TextStream(tokenizer, opening, *rules, keeps_stop)) for _ in group.seqs
        ]
        for delta in request.prior_output:  # from another engine. The scheduler sees a preemption
            self._extend(group.seqs[delta.index], delta.token_ids)
            group.metrics.generated_tokens += len(delta.token_ids)
            group.metrics.steps += len(delta.token_ids)

    def note_scheduled(self, seq: Sequence, now: float) -> None:
        if not self._was_scheduled:
            self._was_scheduled = True
            self.group.metrics.queue_time = now - self._arrival
            self.group.metrics.cached_tokens = min(seq.table.cached, seq.prompt_length)

    def add_prompt_logprobs(self, logits: Logits, rows: range) -> None:
        """Takes prompt logprobs from `rows`, which begin at the group's `next_logprob_position`."""
        request, scored = self.group.request, self.group.prompt_logprobs
        if scored is not None and len(scored) < len(request.prompt_ids):
            tokens = request.prompt_ids[len(scored) : len(scored) + len(rows)]
            scored += _logprobs(logits, rows, tokens, request.params.prompt_logprobs or 0)

    def append(
        self,
        seq: Sequence,
        draft: Draft,
        accepted: Accepted,
        logits: Logits,
        first_row: int,
        now: float,
    ) -> Delta:
        is_first, top, listed = not seq.generated, seq.params.logprobs, seq.params.logprob_token_ids
        texts = self._extend(seq, accepted.tokens)
        rows, taken = (first_row + row for row in accepted.rows), accepted.tokens[: len(texts)]
        logprobs = None if top is None else _logprobs(logits, rows, taken, top, listed)
        return self._delta(seq, draft, accepted, texts, now, logprobs, is_first)

    def append_ids(
        self, seq: Sequence, draft: Draft, accepted: Accepted, now: float
    ) -> Callable[[], Delta] | None:
        """Leaves the text and the counts to the call that it returns. It does nothing if that
        would delay a first token, or if these might end the reply."""
        params, tokens = seq.params, accepted.tokens
        may_end = (
            params.stop
            or params.repetition_detection
            or not self.group.request.stop_ids.isdisjoint(tokens)
        )
        is_inside = seq.generated and len(seq.tokens) + len(tokens) < seq.length_limit
        if may_end or not is_inside or params.logprobs is not None:
            return None
        seq.tokens += tokens

        def delta() -> Delta:
            text = self._texts[seq.index]
            text.pieces += (texts := [text.detokenizer.push(it, may_stop=False) for it in tokens])
            return self._delta(seq, draft, accepted, texts, now)

        return delta

    def _delta(
        self,
        seq: Sequence,
        draft: Draft,
        accepted: Accepted,
        texts: list[str],
        now: float,
        logprobs: list[TokenLogprobs] | None = None,
        is_first: bool = False,
    ) -> Delta:
        taken, draft_rows = accepted.tokens[: len(texts)], accepted.rows[1 : len(texts) + 1]
        self._count(draft, draft_rows, len(taken), now)
        drafters: list[str | None] = [draft.drafters[row] for row in draft_rows]
        return Delta(
            prompt_index=self._prompt_index,
            index=seq.index,
            token_ids=taken,
            text="".join(texts),
            logprobs=logprobs,
            finish_reason=seq.finish_reason,
            result=self._result(now) if seq.finish_reason else None,
            token_texts=texts,
            token_drafters=drafters + [None] * (len(taken) - len(drafters)),
            prompt_logprobs=self.group.prompt_logprobs if is_first else None,
        )

    def _extend(self, seq: Sequence, tokens: Iterable[int]) -> list[str]:
        """One token at a time, so that a stop rule sees what it would alone. Gives their texts."""
        text, pieces = self._texts[seq.index], []
        for token in tokens:
            pieces.append(self._append_token(seq, token))
            if seq.finish_reason or len(seq.tokens) == seq.length_limit:
                break
        if len(seq.tokens) == seq.length_limit:
            seq.finish_reason = seq.finish_reason or "length"
        if seq.finish_reason and pieces:
            pieces[-1] += text.detokenizer.finish()
        text.pieces += pieces
        return pieces

    def _append_token(self, seq: Sequence, token: int) -> str:
        text = self._texts[seq.index]
        seq.tokens.append(token)
        if token in self.group.request.stop_ids:
            seq.finish_reason = "stop"
            text.stop_reason = token if token in seq.params.stop_token_ids else None
            # A special one may be visible only for a parser's sake, which would take it for text.
            is_text = self._tokenizer.piece(token) or not seq.params.skip_special_tokens
            is_kept = seq.params.include_stop_str_in_output and is_text
            return text.detokenizer.push(token, may_stop=False) if is_kept else ""
        piece = text.detokenizer.push(token, may_stop=seq.generated > seq.params.min_tokens)
        if text.detokenizer.stopped_by is not None:
            seq.finish_reason, text.stop_reason = "stop", text.detokenizer.stopped_by
        elif _is_repeating(seq):
            seq.finish_reason, text.stop_reason = "repetition", "repetition_detected"
        return piece

    def _count(self, draft: Draft, accepted: list[int], tokens: int, now: float) -> None:
        metrics = self.group.metrics
        if not metrics.steps:
            metrics.time_to_first_token = now - self._arrival
        metrics.steps += bool(tokens)
        metrics.generated_tokens += tokens
        depths = [0]
        for row in range(1, len(draft.tokens)):
            depths.append(depths[draft.parents[row]] + 1)
            own = metrics.by_drafter.setdefault(draft.drafters[row], DraftCounts())
            for counts in (metrics, own, metrics.by_depth.setdefault(depths[row], DraftCounts())):
                counts.drafted += 1
                counts.accepted += row in accepted

    def _result(self, now: float) -> RequestOutput | None:
        """Once every sequence has finished. It has no logprobs, which only the deltas carry."""
        if not all(seq.finish_reason for seq in self.group.seqs):
            return None
        outputs = [
            CompletionOutput(
                seq.index,
                seq.tokens[seq.prompt_length :],
                "".join(text.pieces),
                None,
                seq.finish_reason,
                text.stop_reason,
            )
            for seq, text in zip(self.group.seqs, self._texts, strict=True)
            if seq.finish_reason
        ]
        metrics = dataclasses.replace(self.group.metrics, total_time=now - self._arrival)
        return RequestOutput(list(self.group.request.prompt_ids), None, outputs, metrics)


def _is_repeating(seq: Sequence) -> bool:
    rule, tokens = seq.params.repetition_detection, seq.tokens
    if not (rule and rule.max_pattern_size) or seq.generated <= seq.params.min_tokens:
        return False
    count = rule.min_count
    longest = min(rule.max_pattern_size, seq.generated // count)
    return any(
        tokens[-1] == tokens[-1 - size] and tokens[-size * count :] == tokens[-size:] * count
        for size in range(max(rule.min_pattern_size, 1), longest + 1)
    )


def _logprobs(
    logits: Logits, rows: Iterable[int], tokens: Iterable[int], top: int, listed: Iterable[int] = ()
) -> list[TokenLogprobs]:
    """Any `listed` tokens take the place of the likeliest."""

    def entries(row: int, token: int) -> list[Entry]:
        if not listed:
            return logits.logprobs(row, token, top)
        return [logits.logprobs(row, id, 0)[0] for id in dict.fromkeys([token, *listed])]

    return [PackedLogprobs(entries(row, token)) for row, token in zip(rows, tokens, strict=False)]
