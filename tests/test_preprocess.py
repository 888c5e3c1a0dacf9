import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import ops
from forerun.backends.cpu import _native
from forerun.backends.cpu.backend import CpuBackend
from forerun.batch import Slot, SlotTable
from forerun.pages import PAGE_TOKENS

N, ENC, DEC = np.array([[3, 0, 3, 2, 1], [3, 0, 0, 2, 0], [0, 0, 6, 4, 9]], np.int32)
INPUT_IDS = np.array([[11, 12, 13, 0], [0] * 4, [31, 0, 0, 0], [45, 46, 0, 0], [51, 0, 0, 0]])
DRAFTS = np.array([[-1] * 3, [-1] * 3, [70, 71, 72], [-1] * 3, [90, -1, -1]])
STARTS = [0, 3, 3, 6, 8, 9]


def lists(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_the_contracts_example(shape):
    n, enc, dec = (lengths.reshape(shape) for lengths in (N, ENC, DEC))
    packed = [[11, 12, 13, 70, 71, 72, 45, 46, 90], [0, 0, 0, 2, 2, 2, 3, 3, 4], STARTS, STARTS]
    assert lists(ops.get_padding_offset(INPUT_IDS, n, DRAFTS, enc, 9)) == packed

    results = ops.speculate_pre_process(9, INPUT_IDS, n, DRAFTS, enc, dec)
    assert lists(results) == [*packed, [0, 1, 1, 4, 5, 6], [0, 2, 2, 2, 3, 4] + [-1] * 9, [6]]
    assert [array.dtype for array in results] == [np.int64] + [np.int32] * 6

    offsets = ops.update_attn_mask_offsets(results[0], n, enc, dec, results[2])
    assert offsets.tolist() == [0, 1, 0, 2, 0, 3, 0, 7, 0, 8, 0, 9, 0, 5, 0, 6, 0, 10]
    assert offsets.dtype == np.int32

    hidden = np.arange(1, 19, dtype=np.float16).reshape(9, 2)
    gathered = ops.rebuild_padding(hidden, results[2], n, dec, enc, results[5], results[4])
    assert np.array_equal(gathered, hidden[[2, 3, 4, 5, 7, 8]])
    one_each = ops.rebuild_padding(hidden, results[2], n, dec, enc)
    assert one_each[:, 0].tolist() == [5, 0, 7, 15, 17] and one_each.dtype == np.float16


def test_without_drafts_every_slot_reads_input_ids():
    ids, *_ = ops.get_padding_offset(INPUT_IDS, N, None, None, 9)
    assert ids.tolist() == [11, 12, 13, 31, 0, 0, 45, 46, 51]


def test_an_idle_batch():
    zeros = np.zeros(5, np.int32)
    results = ops.speculate_pre_process(0, INPUT_IDS, zeros, DRAFTS, ENC, DEC)
    assert lists(results) == [[], [], [0] * 6, [0] * 6, [0] * 6, [-1] * 15, [0]]
    assert not ops.rebuild_padding(np.ones((0, 2)), results[2], zeros, DEC, ENC).any()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((INPUT_IDS, N, DRAFTS, ENC, 8), "below"),
        ((INPUT_IDS, N, DRAFTS, ENC, -1), "negative"),
        ((INPUT_IDS, N, DRAFTS, ENC, 2**40), "too large"),
        ((INPUT_IDS, [3, -1, 3, 2, 1], DRAFTS, ENC, 9), "negative"),
        ((INPUT_IDS, [5, 0, 3, 2, 1], DRAFTS, ENC, 11), "input_ids"),
        ((INPUT_IDS, [3, 0, 4, 2, 1], DRAFTS, ENC, 10), "draft_tokens"),
        ((INPUT_IDS[:, :0], N, None, None, 9), "input_ids"),
        ((INPUT_IDS, N, DRAFTS, None, 9), "seq_lens_encoder"),
        ((INPUT_IDS[:4], N, DRAFTS, ENC, 9), "each slot"),
        ((INPUT_IDS, N, DRAFTS, ENC[:4], 9), "each slot"),
        ((INPUT_IDS, N + 0.5, DRAFTS, ENC, 9), "integers"),
    ],
)
def test_bad_tables_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ops.get_padding_offset(*arguments)


def test_offsets_that_disagree_with_the_lengths_are_refused():
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        ops.update_attn_mask_offsets(np.zeros(9), N, ENC, DEC, [0, 3, 3, 6, 8, 99])
    with pytest.raises(ValueError, match="below"):
        ops.rebuild_padding(np.ones((8, 2)), STARTS, N, DEC, ENC)


slots = st.tuples(st.integers(0, 5), st.integers(0, 2), st.integers(0, 3), st.booleans())


@given(st.lists(slots, min_size=1, max_size=9), st.integers(0, 3), st.booleans())
def test_random_tables_match_the_contract(table, spare, two_way):
    n, enc, dec, paused = np.array(table, np.int32).T
    input_ids = np.arange(len(n) * 6).reshape(-1, 6)
    drafts, full = 1000 + input_ids[:, :5], 2000 + input_ids
    ids, owners, offsets, rows, first_rows = [], [], [], [], []
    for slot in range(len(n)):
        first_rows.append(-1 if not n[slot] else len(ids) + (n[slot] - 1 if enc[slot] else 0))
        for i in range(n[slot]):
            if not enc[slot] or i == n[slot] - 1:
                rows.append(len(ids))
            ids.append((input_ids if enc[slot] else drafts)[slot, i])
            owners.append(slot)
            end = full[slot, i] + 1 if enc[slot] and two_way else dec[slot] + i + 1
            offsets += [0, 0 if paused[slot] or not (enc[slot] or dec[slot]) else end]

    got = ops.speculate_pre_process(len(ids) + spare, input_ids, n, drafts, enc, dec)
    assert got[0].tolist() == ids + [0] * spare
    assert got[1].tolist() == owners + [-1] * spare
    assert got[2].tolist() == got[3].tolist() == [0, *np.cumsum(n)]
    assert got[4].tolist() == [sum(owners[r] < slot for r in rows) for slot in range(len(n) + 1)]
    assert got[5].tolist() == [owners[row] for row in rows] + [-1] * (drafts.size - len(rows))
    assert got[6].tolist() == [len(rows)]
    masks = ops.update_attn_mask_offsets(
        got[0], n, enc, dec, got[2], full if two_way else None, paused.astype(bool)
    )
    assert masks.tolist() == offsets + [0, 0] * spare
    hidden = np.arange(len(ids) + spare)[:, None] + 1.0
    assert (
        ops.rebuild_padding(hidden, got[2], n, dec, enc, got[5], got[4]) - 1
    ).ravel().tolist() == rows
    assert (ops.rebuild_padding(hidden, got[2], n, dec, enc) - 1).ravel().tolist() == first_rows


def test_a_trees_positions_come_from_depth_and_its_entries_from_rows():
    assert PAGE_TOKENS == _native.PAGE_TOKENS
    table = SlotTable.of(
        [Slot([1, 2], 0, [0], 0), Slot([5, 6, 7, 8], 30, [4, 2], 4, [-1, 0, 0, 2])]
    )
    batch = CpuBackend(1).preprocess(table)
    assert batch.positions.tolist() == [0, 1, 30, 31, 31, 32]
    assert batch.mask_offsets[1::2].tolist() == [1, 2, 31, 32, 32, 33]
    assert batch.cache_entries.tolist() == [0, 1, 158, 159, 64, 65]
    assert batch.output_rows.tolist() == [2, 3, 4, 5]
    tree = [[0, -1, -1], [0, 1, -1], [0, 2, -1], [0, 2, 3]]
    assert batch.ancestors.reshape(6, 3).tolist() == [[-1] * 3] * 2 + tree
    assert not batch.positions.flags.writeable


@pytest.mark.parametrize(
    ("slot", "cause"),
    [
        (Slot([1, 2], 31, [0], 1), "too few pages"),
        (Slot([1], 0, [-3], 1), "page number"),
        (Slot([1], -1, [0], 1), "cached"),
        (Slot([1], 0, [0], 2), "logits"),
        (Slot([1, 2, 3], 1, [0], 3, [-1, 2, 0]), "after its parent"),
        (Slot([1] * 200, 1, range(9), 3, [-1] + [0] * 199), "too many nodes"),
    ],
)
def test_bad_slots_are_refused(slot, cause):
    with pytest.raises(ValueError, match=cause):
        CpuBackend(1).preprocess(SlotTable.of([slot]))
