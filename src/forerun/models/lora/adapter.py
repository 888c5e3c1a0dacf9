"""An adapter's tensors, sorted by the tensor of the model that each one changes."""

import re
from functools import cached_property
from typing import NamedTuple

from forerun.errors import ModelError
from forerun.models.checkpoint import (
    _NOT_TEXT,
    ADAPTER,
    ADAPTER_WEIGHTS,
    Checkpoint,
    _Entry,
    _text_name,
)
from forerun.models.lora.merging import Picked, Update
from forerun.models.lora.settings import AdapterSettings
from forerun.models.source import ModelFiles
from forerun.models.tensors import StoredTensor, Transposed

_PREFIX = "base_model.model."
# The wrappers that peft puts around a module, some of which are left in its tensors' names.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")
_OF_PEFT = re.compile(r"(.+?)\.(lora_.+|trainable_tokens_delta)")
_PICKLE = "adapter_model.bin"


class _Stored(NamedTuple):
    key: str  # in the file
    module: str  # as peft's patterns see it
    shape: tuple[int, ...]


class _Tensors(Checkpoint):
    """One file, with no config.json to describe it."""

    def __init__(self, files: ModelFiles) -> None:
        self.name, self.config, self.files = files.name, {}, files
        self._asked = set()

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        return self._read_header(ADAPTER_WEIGHTS)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: entry.shape for key, entry in self._entries.items()}


def read_settings(files: ModelFiles) -> AdapterSettings:
    """Refuses what it can before any weights are downloaded."""
    config = files.json(ADAPTER)
    if config is None:
        raise ModelError(f"{files.name} is not an adapter: it has no {ADAPTER}")
    settings = AdapterSettings(files.name, config)
    if files.size(ADAPTER_WEIGHTS) is None:
        is_pickled = files.size(_PICKLE) is not None
        advice = f"; {_PICKLE} is a pickle, which is never loaded" if is_pickled else ""
        raise settings.refusal(f"the adapter has no {ADAPTER_WEIGHTS}{advice}")
    return settings


class Adapter:
    """Modules and tensors go by their names in a model of text alone."""

    def __init__(self, files: ModelFiles, settings: AdapterSettings) -> None:
        self._settings, self._tensors = settings, _Tensors(files)
        self._parts: dict[str, dict[str, _Stored]] = {}  # by module, and by peft's name for each
        self._stacks: dict[str, list[dict[str, _Stored]]] = {}  # of experts, by their module
        self._copies: dict[str, _Stored] = {}  # of trained tensors
        self._originals: dict[str, _Stored] = {}  # the model's own, which may have been resized
        self._unused: set[str] = set()
        shapes = self._tensors.shapes()
        for key, shape in shapes.items():
            # When peft saves whole tables, it writes a trained one under both its names.
            is_repeated = ".modules_to_save." in key and _WRAPPERS.sub("", key) in shapes
            if not (is_repeated or _NOT_TEXT.match(path := key.removeprefix(_PREFIX))):
                self._sort(key, path, shape)
                self._unused.add(key)
        if not self._unused:
            raise settings.refusal("the adapter has no tensor for the language model")

    def changes(self, module: str) -> bool:
        return module in self._parts or self.saved_shape(f"{module}.weight") is not None

    def saved_shape(self, name: str) -> tuple[int, ...] | None:
        stored = self._copies.get(name) or self._originals.get(name)
        return stored and stored.shape

    def saved(self, name: str, shape: tuple[int, ...], twin: str = "") -> StoredTensor | None:
        """What replaces a tensor, which is one and the same as its `twin`."""
        found = [self._copies.get(name), self._originals.get(name), self._originals.get(twin)]
        return next(iter([self._open(it, shape) for it in found if it]), None)

    def update(self, module: str, shape: tuple[int, int]) -> Update | None:
        parts, (outputs, inputs) = self._parts.get(module, {}), shape
        is_table = "lora_embedding_A" in parts
        if not (first := parts.get("lora_embedding_A" if is_table else "lora_A.weight")):
            return None
        rank, scale = self._settings.rank_and_scale(first.module)
        left: StoredTensor
        right: StoredTensor
        if is_table:
            left = Transposed(self._open(first, (rank, outputs)))
            right = Transposed(self._beside(first, parts, "lora_embedding_B", (inputs, rank)))
        else:
            left = self._beside(first, parts, "lora_B.weight", (outputs, rank))
            right = self._open(first, (rank, inputs))
        if not self._settings.is_dora:
            return Update(left, right, scale)
        size = inputs if is_table else outputs
        magnitudes = self._beside(first, parts, "lora_magnitude_vector", (size,))
        return Update(left, right, scale, magnitudes, is_table)

    def expert_update(
        self, module: str, fused: str, index: int, shape: tuple[int, int], are_transposed: bool
    ) -> Update | None:
        """For one of the matrices of this shape that transformers stacks in a parameter.

        peft wraps the module once for each parameter, so only shapes tell its tensors apart.
        """
        for parts in self._stacks.get(module, ()):
            a, b = parts.get("lora_A.weight"), parts.get("lora_B.weight")
            if not (a and b and len(a.shape) == len(b.shape) == 2):
                continue
            if (sides := (b.shape[0], a.shape[1])) not in (shape, shape[::-1]):
                continue
            rank, scale = self._settings.rank_and_scale(f"{a.module}.{fused}")
            count = max(a.shape[0] // rank, index + 1)
            # Unused until the last expert is asked for, in case the model has fewer.
            is_last = index == count - 1
            every_a = self._open(a, (count * rank, sides[1]), is_last)
            every_b = self._open(b, (sides[0], count * rank), is_last)
            left = Picked(every_b, slice(None), slice(index, None, count))
            right = Picked(every_a, slice(index * rank, (index + 1) * rank), slice(None))
            is_square = shape[0] == shape[1]
            if self._settings.turns_experts(are_transposed) if is_square else sides != shape:
                return Update(Transposed(right), Transposed(left), scale)
            return Update(left, right, scale)
        return None

    def bias_shift(self, module: str, size: int) -> tuple[StoredTensor, float] | None:
        if not (stored := self._parts.get(module, {}).get("lora_B.bias")):
            return None
        return self._open(stored, (size,)), self._settings.rank_and_scale(stored.module)[1]

    def new_rows(
        self, module: str, shape: tuple[int, int]
    ) -> tuple[list[int], StoredTensor] | None:
        if not (stored := self._parts.get(module, {}).get("trainable_tokens_delta")):
            return None
        ids = self._settings.trained_tokens(stored.module)
        if not all(0 <= it < shape[0] for it in ids):
            raise self._settings.refusal("trainable_token_indices leaves the model's vocabulary")
        return ids, self._open(stored, (len(ids), shape[1]))

    def skip(self, name: str) -> None:
        parts = self._parts.get(name.rpartition(".")[0], {}).values()
        found = [*parts, self._copies.get(name), self._originals.get(name)]
        self._unused -= {it.key for it in found if it}

    def require_used(self, model: str) -> None:
        if unused := self._unused:
            others = f" and {len(unused) - 1} more fit" if len(unused) > 1 else " fits"
            raise self._settings.refusal(
                f"the adapter's tensor {min(unused)}{others} nothing in {model}"
            )

    def _sort(self, key: str, path: str, shape: tuple[int, ...]) -> None:
        if not (own := _OF_PEFT.fullmatch(path)):
            name = _WRAPPERS.sub("", path)
            module = name.rpartition(".")[0]
            is_copy = self._settings.is_copied(module) and ".original_module." not in path
            table = self._copies if is_copy else self._originals
            table[_text_name(name)] = _Stored(key, module, shape)
            return
        module, part = _WRAPPERS.sub("", own[1]), own[2].replace("_vector.weight", "_vector")
        if module.endswith(".experts"):
            stacks = self._stacks.setdefault(_text_name(module), [{}, {}])
            parts = stacks[module != own[1]]
        else:
            parts = self._parts.setdefault(_text_name(module), {})
        parts[part] = _Stored(key, module, shape)

    def _beside(
        self, first: _Stored, parts: dict[str, _Stored], part: str, shape: tuple[int, ...]
    ) -> StoredTensor:
        if part not in parts:
            raise self._settings.refusal(f"the adapter has {first.key}, but no {part} for it")
        return self._open(parts[part], shape)

    def _open(self, stored: _Stored, shape: tuple[int, ...], is_used: bool = True) -> StoredTensor:
        if stored.shape != shape:
            raise self._settings.refusal(
                f"the adapter's tensor {stored.key} has shape {stored.shape}, but the model and "
                f"{ADAPTER} imply {shape}; it may be for another model"
            )
        if is_used:
            self._unused.discard(stored.key)
        return self._tensors.tensor(stored.key, shape)
