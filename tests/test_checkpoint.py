import json
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save_file
from transformers import LlamaForCausalLM

from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.source import locate
from tiny_models import write_tiny_llama

INDEX = "model.safetensors.index.json"
ONES = np.ones((3, 2), np.float32)


def checkpoint_in(folder: Path, **config: Any) -> Checkpoint:
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(locate(str(folder), None))


def write_shards(folder: Path, **homes: object) -> None:
    save_file({"a": ONES}, folder / "one.safetensors")
    save_file({"b": 2 * ONES}, folder / "two.safetensors")
    weight_map = {"a": "one.safetensors", "b": "two.safetensors"} | homes
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
@pytest.mark.parametrize(
    ("dtype", "stored"), [("float32", "f32"), ("float16", "f16"), ("bfloat16", "bf16")]
)
def test_slabs_equal_what_transformers_saved(
    tmp_path: Path, dtype: str, stored: str, shard_size: str
) -> None:
    model = LlamaForCausalLM.from_pretrained(write_tiny_llama(tmp_path / "first", dtype=dtype))
    model.save_pretrained(tmp_path / "second", max_shard_size=shard_size)
    checkpoint = Checkpoint(locate(str(tmp_path / "second"), None))
    for name, expected in model.state_dict().items():
        tensor = checkpoint.tensor(name, tuple(expected.shape))
        slabs = [tensor.read(start, start + 37) for start in range(0, len(expected) + 37, 37)]
        assert (tensor.dtype, slabs[0].dtype.name) == (stored, dtype)
        assert torch.equal(torch.tensor(np.concatenate(slabs).astype(np.float32)), expected.float())


def test_a_dropped_slab_leaves_memory(tmp_path: Path) -> None:
    save_file({"w": np.ones((64, 1 << 18), np.float32)}, tmp_path / "model.safetensors")
    tensor = checkpoint_in(tmp_path).tensor("w", (64, 1 << 18))
    process = psutil.Process()
    before = process.memory_info().rss
    for row in range(64):
        assert tensor.read(row, row + 1).min() == 1
    assert process.memory_info().rss - before < 16 << 20


def test_an_unpadded_header_still_gives_aligned_rows(tmp_path: Path) -> None:
    header = json.dumps({"w": {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, 24]}}).encode()
    header = header.ljust(101)
    content = len(header).to_bytes(8, "little") + header + ONES.tobytes()
    (tmp_path / "model.safetensors").write_bytes(content)
    rows = checkpoint_in(tmp_path).tensor("w", (3, 2)).read(1, 3)
    assert rows.flags.aligned
    assert rows.tolist() == [[1, 1], [1, 1]]


def test_the_index_decides_and_stray_files_are_ignored(tmp_path: Path) -> None:
    write_shards(tmp_path, stale="one.safetensors")
    save_file({"b": 9 * ONES, "c": ONES}, tmp_path / "model.safetensors")
    (tmp_path / "junk.safetensors").write_text("junk")
    checkpoint = checkpoint_in(tmp_path)
    assert checkpoint.tensor("b", (3, 2)).read(0, 1).tolist() == [[2, 2]]
    assert [name in checkpoint for name in ("a", "c", "stale")] == [True, False, False]


@pytest.mark.parametrize("kept", [None, 0, 5, 20, -1])
def test_a_missing_or_truncated_shard_is_named_at_the_first_tensor(
    tmp_path: Path, kept: int | None
) -> None:
    write_shards(tmp_path)
    shard = tmp_path / "two.safetensors"
    if kept is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept])
    checkpoint = checkpoint_in(tmp_path)
    cause = "missing" if kept is None else "truncated"
    with pytest.raises(ModelError, match=rf"two\.safetensors.*{cause}"):
        checkpoint.tensor("a", (3, 2))


def test_index_entries_stay_inside_the_folder(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"b": ONES}, tmp_path / "other.safetensors")
    for home in "../other.safetensors", str(tmp_path / "other.safetensors"):
        write_shards(folder, b=home)
        with pytest.raises(ModelError, match="outside"):
            checkpoint_in(folder).tensor("b", (3, 2))


@pytest.mark.parametrize("home", ["pytorch_model.bin", None, ["two.safetensors"]])
def test_a_malformed_index(tmp_path: Path, home: object) -> None:
    write_shards(tmp_path, b=home)
    with pytest.raises(ModelError, match="weight_map"):
        checkpoint_in(tmp_path).tensor("a", (3, 2))


def test_pickled_weights_are_refused(tmp_path: Path) -> None:
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ModelError, match="only safetensors"):
        checkpoint_in(tmp_path).tensor("a", (3, 2))


def test_a_wrong_tensor_is_named(tmp_path: Path) -> None:
    save_file({"up": ONES, "down": ONES.astype(np.int8)}, tmp_path / "model.safetensors")
    checkpoint = checkpoint_in(tmp_path)
    with pytest.raises(ModelError, match=r"no tensor lm_head\.weight"):
        checkpoint.tensor("lm_head.weight", (3, 2))
    with pytest.raises(ModelError, match=r"up has shape \(3, 2\).*\(2, 3\)"):
        checkpoint.tensor("up", (2, 3))
    with pytest.raises(ModelError, match="down is I8"):
        checkpoint.tensor("down", (3, 2))


@pytest.mark.parametrize(
    ("config", "generation", "tokenizer", "expected"),
    [
        (0, None, None, {0}),
        (None, [3, 4], None, {3, 4}),
        (-1, None, 0, {0}),
        ([1, 2], 3, 4, {1, 2, 3, 4}),
    ],
)
def test_end_of_turn_ids_are_the_union(
    tmp_path: Path, config: object, generation: object, tokenizer: int | None, expected: set[int]
) -> None:
    if generation is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    assert checkpoint_in(tmp_path, eos_token_id=config).end_of_turn_ids(tokenizer) == expected


def test_a_malformed_end_of_turn_id(tmp_path: Path) -> None:
    with pytest.raises(ModelError, match=r"eos_token_id in config\.json"):
        checkpoint_in(tmp_path, eos_token_id="</s>").end_of_turn_ids(None)


def test_settings_and_their_defaults(tmp_path: Path) -> None:
    checkpoint = checkpoint_in(tmp_path, heads=4, head_dim=None, eps=0, tied=False)
    assert (checkpoint.integer("heads", 9), checkpoint.integer("head_dim", 16)) == (4, 16)
    assert (checkpoint.number("eps", 1.0), checkpoint.number("absent", 0.0)) == (0, 0)
    assert (checkpoint.flag("tied", True), checkpoint.flag("absent", False)) == (False, False)
    with pytest.raises(ModelError, match="has no head_dim"):
        checkpoint.integer("head_dim")


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        *[("integer", value) for value in (0, -1, 1.5, True, "4")],
        *[("number", value) for value in (float("nan"), 10**400, True, "1e-5")],
        *[("flag", value) for value in (1, "false")],
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_bad_setting_is_named(tmp_path: Path, getter: str, value: object) -> None:
    with pytest.raises(ModelError, match=r"some_key in config\.json must be"):
        getattr(checkpoint_in(tmp_path, some_key=value), getter)("some_key", 1)
