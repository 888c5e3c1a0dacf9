"""A checkpoint of any kind, seen with an adapter merged into it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from forerun.models.checkpoint import ADAPTER, ADAPTER_WEIGHTS, Checkpoint
from forerun.models.lora.adapter import Adapter, read_settings
from forerun.models.lora.files import OverlaidFiles, RecordedFiles
from forerun.models.lora.merging import Converted, Merged, Shifted, Update, WithRows
from forerun.models.source import FileVersion, ModelFiles
from forerun.models.tensors import FLOAT_TYPES, StoredTensor

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class AdaptedCheckpoint(Checkpoint):
    """It has no tensors of its own, so whatever it does not define is its base's."""

    def __init__(self, base: Checkpoint, files: ModelFiles) -> None:
        self.base = base
        self._settings = read_settings(files)
        self._own_files = RecordedFiles(files, base.read_from)
        self._adapter = Adapter(self._own_files, self._settings)
        self.files = overlaid = OverlaidFiles(base.files, self._own_files)
        self._has_tokenizer = overlaid.has_tokenizer
        self.generation_config = overlaid.json("generation_config.json") or {}
        self.name = base.name if files.name == base.name else f"{base.name} with {files.name}"
        self.has_adapter = False  # that lies unused
        self._base_tokens: Any = base.config.get("vocab_size")
        # Caches on disk know a model by its config.
        adapters = [*base.config.get("merged_adapters", ()), self._settings.config]
        self.config = base.config | {"merged_adapters": adapters}
        if shape := self._adapter.saved_shape(_EMBEDDING):
            self.config |= {"vocab_size": shape[0]}  # which grew if tokens were added

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    @property
    def config(self) -> dict[str, Any]:
        return self.base.config

    @config.setter
    def config(self, config: dict[str, Any]) -> None:
        self.base.config = config

    @property
    def spellings(self) -> Sequence[tuple[str, str]]:
        return self.base.spellings

    @spellings.setter
    def spellings(self, spellings: Sequence[tuple[str, str]]) -> None:
        self.base.spellings = spellings

    @property
    def least_bits(self) -> float:
        return self.base.least_bits

    def holds(self, adapter: ModelFiles) -> bool:
        """Whether that is this adapter, which must not be merged twice."""
        path = adapter.find(ADAPTER_WEIGHTS)
        return path is not None and path.samefile(self._own_files.found[ADAPTER_WEIGHTS])

    def end_of_turn_ids(self, tokenizer_eos: int | None) -> frozenset[int]:
        own = super().end_of_turn_ids(tokenizer_eos if self._has_tokenizer else None)
        return own | self.base.end_of_turn_ids(tokenizer_eos)

    def __contains__(self, name: str) -> bool:
        return name in self.base or (name == _OUTPUT and self._may_untie)

    def weight_files(self) -> list[FileVersion]:
        return [*self.base.weight_files(), FileVersion.of(self._own_files.found[ADAPTER])]

    def unread(self) -> set[str]:
        return self.base.unread()

    def require_adapter_used(self) -> None:
        self.base.require_adapter_used()
        self._adapter.require_used(self.base.name)

    def skip(self, names: Iterable[str]) -> None:
        for name in names:
            self.base.skip([name])
            self._adapter.skip(self._stored_name(name))

    def ids(self, name: str, size: int) -> np.ndarray:
        return self.base.ids(name, size)

    def one_of(
        self, name: str, count: int, index: int, shape: tuple[int, ...], of_bytes: bool = False
    ) -> StoredTensor:
        return self.base.one_of(name, count, index, shape, of_bytes)

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """peft adapts each of two tied tables alone, but new rows belong to both."""
        own = self._stored_name(name)
        module, _, kind = own.rpartition(".")
        twin = self._twin(name)
        tensor = self._unmerged(name, shape, twin)
        if kind == "bias" and (shift := self._adapter.bias_shift(module, shape[0])):
            return Shifted(tensor, *shift)
        if kind != "weight" or len(shape) != 2:
            return tensor
        shared = [twin.removesuffix(".weight")] if twin and name == _OUTPUT else []
        for table in (*shared, module):
            if rows := self._adapter.new_rows(table, shape):
                tensor = WithRows(tensor, *rows)
        if update := self._adapter.update(module, shape) or self._expert_update(name, shape):
            return Merged(tensor, self._in_base_order(module, update, shape))
        return tensor

    def merge_expert(self, name: str, index: int, stored: StoredTensor) -> StoredTensor:
        """For a family that reads the stacked tensor `name` in its own way."""
        if isinstance(self.base, AdaptedCheckpoint):
            stored = self.base.merge_expert(name, index, stored)
        module, _, fused = self._stored_name(name).rpartition(".")
        shape = stored.shape[0], stored.shape[1]
        update = self._adapter.expert_update(module, fused, index, shape, self._is_gpt_oss)
        return Merged(stored, update) if update else stored

    @property
    def _is_gpt_oss(self) -> bool:
        """Its experts are stacked transposed, and their gate and up rows alternate."""
        return "gptoss" in str(self.config.get("architectures")).lower() or (
            self.config.get("model_type") == "gpt_oss"
        )

    @property
    def _may_be_tied(self) -> bool:
        flag = self.config.get("tie_word_embeddings")
        return bool(flag) or (flag is None and _OUTPUT not in self.base)

    @property
    def _may_untie(self) -> bool:
        tables = (it.removesuffix(".weight") for it in (_EMBEDDING, _OUTPUT))
        return self._may_be_tied and any(map(self._adapter.changes, tables))

    def _twin(self, name: str) -> str:
        twin = {_EMBEDDING: _OUTPUT, _OUTPUT: _EMBEDDING}.get(name)
        return twin if twin and self._may_untie else ""

    def _unmerged(self, name: str, shape: tuple[int, ...], twin: str) -> StoredTensor:
        """The base's tensor, or the one that the adapter has in its place."""
        source = twin if twin and name == _OUTPUT and name not in self.base else name
        saved = self._adapter.saved(self._stored_name(name), shape, twin)
        if saved is None:
            return self.base.tensor(source, shape)
        is_shifted = self.flag("gguf_norms", False) and name.endswith("norm.weight")
        if is_shifted or self._is_tiled(name):
            raise self._settings.refusal(
                f"the adapter replaces {name}, which a GGUF holds in another form; "
                "use the model's safetensors"
            )
        if name in (_EMBEDDING, _OUTPUT):
            shape = (self._base_tokens or shape[0], *shape[1:])
        dtype = self.base.tensor(source, shape).dtype
        is_kept = dtype == saved.dtype or (dtype not in FLOAT_TYPES and len(shape) != 2)
        return saved if is_kept else Converted(saved, dtype)

    def _expert_update(self, name: str, shape: tuple[int, int]) -> Update | None:
        if not (match := _EXPERT.fullmatch(name)):
            return None
        module, index, part = self._stored_name(match[1]), int(match[2]), match[3]
        rows, inputs = shape
        if part == "down":
            return self._adapter.expert_update(module, "down_proj", index, shape, self._is_gpt_oss)
        both = self._adapter.expert_update(
            module, "gate_up_proj", index, (2 * rows, inputs), self._is_gpt_oss
        )
        order = np.arange(2 * rows)
        halves = order.reshape(rows, 2).T if self._is_gpt_oss else order.reshape(2, rows)
        return both and both.with_rows(halves[int(part == "up")])

    def _is_tiled(self, name: str) -> bool:
        return ".linear_attn." in name and self.flag("gguf_tiled_value_heads", False)

    def _in_base_order(self, module: str, update: Update, shape: tuple[int, int]) -> Update:
        """Qwen3.5 groups value heads by their key head, and its GGUFs deal them out in turn."""
        if not self._is_tiled(module):
            return update
        keys, values = (self.integer(f"linear_num_{it}_heads") for it in ("key", "value"))
        is_output = module.endswith(".out_proj")
        order = np.arange(shape[is_output])
        first = 2 * keys * self.integer("linear_key_head_dim") if module.endswith("_qkv") else 0
        order[first:] = order[first:].reshape(keys, values // keys, -1).swapaxes(0, 1).flatten()
        return update.with_columns(order) if is_output else update.with_rows(order)


def unadapted(checkpoint: Checkpoint) -> Checkpoint:
    return unadapted(checkpoint.base) if isinstance(checkpoint, AdaptedCheckpoint) else checkpoint
