"""The pre-process under FastDeploy's names, on NumPy arrays.

Each function is a view of the one native kernel that packs every step of the engine.
docs/preprocess.md gives the contract. Bad arguments raise `ValueError`.
"""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.backends.cpu import _native

__all__ = [
    "get_padding_offset",
    "rebuild_padding",
    "speculate_pre_process",
    "update_attn_mask_offsets",
]

_Int32s = NDArray[np.int32]
_Packed = tuple[NDArray[np.int64], _Int32s, _Int32s, _Int32s]


def get_padding_offset(
    input_ids: ArrayLike,
    seq_len: ArrayLike,
    draft_tokens: ArrayLike | None,
    seq_lens_encoder: ArrayLike | None,
    cpu_token_num: int,
) -> _Packed:
    """Returns ids_remove_padding, batch_id_per_token, cu_seqlens_q and cu_seqlens_k."""
    return _packed(_pack(cpu_token_num, input_ids, seq_len, draft_tokens, seq_lens_encoder, None))


def speculate_pre_process(
    cpu_token_num: int,
    input_ids: ArrayLike,
    seq_len: ArrayLike,
    draft_tokens: ArrayLike,
    seq_lens_encoder: ArrayLike,
    seq_lens_decoder: ArrayLike,
) -> tuple[NDArray[np.int64], _Int32s, _Int32s, _Int32s, _Int32s, _Int32s, _Int32s]:
    """Returns the results of `get_padding_offset`, then cu_seqlens_q_output,
    batch_id_per_token_output and real_output_token_num."""
    drafts = _table("draft_tokens", draft_tokens, np.int64)
    batch = _pack(cpu_token_num, input_ids, seq_len, drafts, seq_lens_encoder, seq_lens_decoder)
    rows = batch.output_rows
    slot_of_output = np.full(max(drafts.size, len(rows)), -1, np.int32)
    slot_of_output[: len(rows)] = batch.slot_of_token[rows]
    count = np.array([len(rows)], np.int32)
    return (*_packed(batch), batch.output_starts.copy(), slot_of_output, count)


def update_attn_mask_offsets(
    ids_remove_padding: ArrayLike,
    seq_lens_this_time: ArrayLike,
    seq_lens_encoder: ArrayLike,
    seq_lens_decoder: ArrayLike,
    cu_seqlens_q: ArrayLike,
    attn_mask_offsets_full: ArrayLike | None = None,
    is_block_step: ArrayLike | None = None,
) -> _Int32s:
    """Returns a (start, end) pair for each packed token, flattened."""
    fed = _lengths("seq_lens_this_time", seq_lens_this_time)
    encoder = _lengths("seq_lens_encoder", seq_lens_encoder)
    decoder = _lengths("seq_lens_decoder", seq_lens_decoder)
    blocked = (
        np.zeros_like(fed) if is_block_step is None else _lengths("is_block_step", is_block_step)
    )
    if not len(fed) == len(encoder) == len(decoder) == len(blocked):
        raise ValueError("every array needs one entry for each slot")
    full = attn_mask_offsets_full
    batch = _native.preprocess(
        fed,
        encoder,
        decoder,
        prefill_last_seen=None
        if full is None
        else _table("attn_mask_offsets_full", full, np.int32),
        paused=(blocked != 0) | ((encoder == 0) & (decoder == 0)),
        token_bound=np.size(ids_remove_padding),
    )
    _check_starts(batch, cu_seqlens_q)
    return batch.mask_offsets.copy()


def rebuild_padding(
    hidden: ArrayLike,
    cu_seqlens_q: ArrayLike,
    seq_lens_this_time: ArrayLike,
    seq_lens_decoder: ArrayLike,
    seq_lens_encoder: ArrayLike,
    batch_id_per_token_output: ArrayLike | None = None,
    cu_seqlens_q_output: ArrayLike | None = None,
) -> NDArray[Any]:
    """Gathers the rows of `hidden` that need logits: all of them if the two output maps are given,
    and otherwise one for each slot."""
    states = np.asarray(hidden)
    if states.ndim != 2:
        raise ValueError(f"hidden must be [tokens, width], not {states.shape}")
    if (batch_id_per_token_output is None) != (cu_seqlens_q_output is None):
        raise ValueError("batch_id_per_token_output and cu_seqlens_q_output go together")
    fed = _lengths("seq_lens_this_time", seq_lens_this_time)
    starts = cu_seqlens_q_output
    batch = _native.preprocess(
        fed,
        _lengths("seq_lens_encoder", seq_lens_encoder),
        _lengths("seq_lens_decoder", seq_lens_decoder),
        outputs=None if starts is None else np.diff(_lengths("cu_seqlens_q_output", starts)),
        token_bound=len(states),
    )
    _check_starts(batch, cu_seqlens_q)
    rows = batch.output_rows
    if batch_id_per_token_output is not None:
        given = _lengths("batch_id_per_token_output", batch_id_per_token_output)
        if not np.array_equal(given[: len(rows)], batch.slot_of_token[rows]):
            raise ValueError("batch_id_per_token_output does not agree with cu_seqlens_q_output")
        return states[rows]
    gathered = np.zeros((len(fed), states.shape[1]), states.dtype)
    gathered[fed > 0] = states[rows[batch.output_starts[:-1][fed > 0]]]
    return gathered


def _pack(
    token_count: int,
    input_ids: ArrayLike,
    seq_len: ArrayLike,
    drafts: ArrayLike | None,
    encoder: ArrayLike | None,
    decoder: ArrayLike | None,
) -> _native.Batch:
    if drafts is not None and encoder is None:
        raise ValueError("draft_tokens needs seq_lens_encoder, which says who reads them")
    fed = _lengths("seq_len", seq_len)
    count = _lengths("cpu_token_num", np.ravel(token_count))
    return _native.preprocess(
        fed,
        fed if encoder is None else _lengths("seq_lens_encoder", encoder),
        np.zeros_like(fed) if decoder is None else _lengths("seq_lens_decoder", decoder),
        input_ids=_table("input_ids", input_ids, np.int64),
        draft_tokens=None if drafts is None else _table("draft_tokens", drafts, np.int64),
        token_bound=operator.index(count.item()),
    )


def _packed(batch: _native.Batch) -> _Packed:
    starts = batch.token_starts
    return batch.ids.copy(), batch.slot_of_token.copy(), starts.copy(), starts.copy()


def _check_starts(batch: _native.Batch, cu_seqlens_q: ArrayLike) -> None:
    if not np.array_equal(_lengths("cu_seqlens_q", cu_seqlens_q), batch.token_starts):
        raise ValueError("cu_seqlens_q is not the running sum of seq_lens_this_time")


def _integers(name: str, value: ArrayLike, dtype: type[np.integer]) -> NDArray[Any]:
    given = np.asarray(value)
    if given.size and given.dtype.kind not in "iub":
        raise ValueError(f"{name} must hold integers, not {given.dtype}")
    converted = np.asarray(given, dtype, order="C")
    if not np.array_equal(converted, given):
        raise ValueError(f"{name} holds a number too large for {np.dtype(dtype)}")
    return converted


def _lengths(name: str, value: ArrayLike) -> _Int32s:
    lengths = _integers(name, value, np.int32)
    if lengths.ndim == 0 or lengths.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must be shaped [B] or [B, 1], not {lengths.shape}")
    return lengths.reshape(-1)


def _table(name: str, value: ArrayLike, dtype: type[np.integer]) -> NDArray[Any]:
    table = _integers(name, value, dtype)
    if table.ndim != 2:
        raise ValueError(f"{name} must have a row for each slot, not the shape {table.shape}")
    return table
