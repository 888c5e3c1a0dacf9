"""A Hugging Face checkpoint: its settings, its tensors a slab at a time, and those left unused."""

import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from forerun.errors import ModelError
from forerun.models.quantized import readers, schemes
from forerun.models.quantized.fp8 import FP8_TYPES, Fp8Tensor
from forerun.models.quantized.parts import Part, Parts
from forerun.models.settings import Settings
from forerun.models.source import FileVersion, ModelFiles
from forerun.models.tensors import NUMPY_TYPES, FloatTensor, SelectedRows, StoredTensor

ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
# Where a multimodal model keeps its language model, and the parts that text does not need.
_TEXT_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|visual)\."
)
_EXPERT = re.compile(r"(.+\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")
_STORED_TYPES = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
_ID_TYPES = {"I64": np.int64, "I32": np.int32}


_LAYER = re.compile(r"(?:model\.layers|blk)\.(\d{1,9})\.")
_NAMED_MTP = re.compile(r"(?:model\.)?mtp[._]")
# RoPE's tables follow from the config, and Transformer Engine's state serves only training.
_HARMLESS = ("inv_freq", ".cos_cached", ".sin_cached", "._extra_state")

_log = logging.getLogger("forerun")


@dataclass(frozen=True, slots=True)
class _Entry:
    """A tensor as a shard's header describes it."""

    shape: tuple[int, ...]
    dtype: str
    path: Path
    offset: int


class Checkpoint(Settings):
    """Weights are not opened, or downloaded, until a tensor is asked for."""

    spellings: Sequence[tuple[str, str]] = ()  # its family's, for the names that are asked for

    def __init__(self, files: ModelFiles) -> None:
        config = files.json("config.json")
        self.has_adapter = files.size(ADAPTER) is not None
        if config is None:
            raise ModelError(f"{files.name} has no config.json")
        if isinstance(text := config.get("text_config"), dict):
            config = text | {key: value for key, value in config.items() if value is not None}
        super().__init__(files.name, config | schemes.config_beside(files, config))
        self.files = files
        self.read_from = files.found
        self.home = files, "config.json"  # where it is published, and its file there
        self._asked: set[str] = set()  # tensors
        self.converted_types: set[str] = set()  # that the user has been told load as int8
        self.generation_config = files.json("generation_config.json") or {}

    @cached_property
    def least_bits(self) -> float:
        """That a weight takes when it keeps its precision."""
        return schemes.least_bits(self)

    @property
    def declared_head_layers(self) -> int:
        """Of an MTP head."""
        return max((it for it in map(self.config.get, _HEAD_COUNTS) if type(it) is int), default=0)

    @property
    def has_weights(self) -> bool:
        """In a format that is read. It downloads nothing."""
        return any(self.files.size(it) is not None for it in (_SINGLE_FILE, _INDEX))

    def end_of_turn_ids(self, tokenizer_eos: int | None) -> frozenset[int]:
        """Every id that any of the three files names: publishers often update only one."""
        ids = set() if tokenizer_eos is None else {tokenizer_eos}
        sources = {"config.json": self.config, "generation_config.json": self.generation_config}
        for filename, settings in sources.items():
            value = settings.get("eos_token_id")
            listed = value if isinstance(value, list) else [] if value is None else [value]
            if any(type(token) is not int for token in listed):
                raise ModelError(
                    f"{self.name}: eos_token_id in {filename} must be an id or a list of "
                    f"ids, not {value!r}"
                )
            ids.update(token for token in listed if token >= 0)  # old configs write -1 for none
        return frozenset(ids)

    def __contains__(self, name: str) -> bool:
        stored = self._stored_name(name)
        return any(it in self._entries for it in (stored, *_beside(stored, readers.PACKED_WEIGHTS)))

    def weight_files(self) -> list[FileVersion]:
        """Those that have been opened, with their index."""
        return [
            FileVersion.of(path)
            for name, path in sorted(self.read_from.items())
            if name == _INDEX or not name.endswith((".json", ".jinja"))
        ]

    def unread(self) -> set[str]:
        """The stored tensors that nothing has asked for, and that could change a result."""
        unread = self._entries.keys() - self._asked
        return {it for it in unread if not self._is_idle(it)} if self._scheme else unread

    def tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if quantized := self._quantized(name, shape):
            return quantized
        entry = self._ask(name) or self._part_of_fused_experts(name, shape)
        if entry is None:
            raise ModelError(f"{self.name}: the checkpoint has no tensor {self._stored_name(name)}")
        if entry.dtype not in _STORED_TYPES:
            raise ModelError(
                f"{self.name}: tensor {name} is {entry.dtype}; only BF16, F16 and F32 are "
                "supported, unless a quantization_config describes it"
            )
        is_row = entry.shape == (1, *shape) and len(shape) == 1  # as ERNIE stores a bias
        if entry.shape != shape and not is_row:
            raise ModelError(
                f"{self.name}: tensor {name} has shape {entry.shape}, "
                f"but config.json implies {shape}"
            )
        return FloatTensor(shape, _STORED_TYPES[entry.dtype], entry.path, entry.offset)

    def require_adapter_used(self) -> None:
        """Refuses a merged adapter that has a tensor which nothing has asked for."""

    def one_of(
        self, name: str, count: int, index: int, shape: tuple[int, ...], of_bytes: bool = False
    ) -> StoredTensor:
        """One of the tensors of this shape that are stacked in a stored one."""
        entry, types = self._ask(name), {"U8": "u8"} if of_bytes else _STORED_TYPES
        if entry is None or entry.dtype not in types or entry.shape != (count, *shape):
            raise ModelError(
                f"{self.name}: the checkpoint has no tensor {name} of shape {(count, *shape)} "
                f"in {' or '.join(types)}"
            )
        size = math.prod(shape) * NUMPY_TYPES[dtype := types[entry.dtype]].itemsize
        return FloatTensor(shape, dtype, entry.path, entry.offset + index * size)

    def skip(self, names: Iterable[str]) -> None:
        """They need no notice if they are stored and not used."""
        for stored in map(self._stored_name, names):
            self._asked.update([stored, *_beside(stored, readers.COMPANIONS)])

    def ids(self, name: str, size: int) -> np.ndarray:
        entry = self._ask(name)
        if entry is None or entry.dtype not in _ID_TYPES or entry.shape != (size,):
            raise ModelError(f"{self.name}: the checkpoint has no tensor {name} of {size} integers")
        return np.fromfile(entry.path, _ID_TYPES[entry.dtype], size, offset=entry.offset)

    def _ask(self, name: str) -> _Entry | None:
        self._asked.add(stored := self._stored_name(name))
        return self._entries.get(stored)

    def _stored_name(self, name: str) -> str:
        for usual, own in self.spellings:
            name = name.replace(usual, own)
        return _text_name(name)

    @cached_property
    def _scheme(self) -> schemes.Scheme | None:
        """Not before it is needed, since a user may override the config."""
        return schemes.read_scheme(self)

    def _quantized(self, name: str, shape: tuple[int, ...]) -> StoredTensor | None:
        if len(shape) != 2 or not name.endswith(".weight") or not (scheme := self._scheme):
            return None
        prefix = self._stored_name(name).removesuffix("weight")
        if tensor := readers.open_quantized(Parts(self.name, prefix, self._part, shape), scheme):
            self.skip([name])
            return tensor
        if name in self or not (place := _place_among_experts(name)):
            return None
        fused_name, index, count, part = place
        if not (fused := self._ask(fused_name)) or fused.dtype not in FP8_TYPES:
            return None
        (rows, inputs), expert = shape, (index, fused.shape[0] if fused.shape else 0)
        prefix = self._stored_name(fused_name)
        parts = Parts(self.name, prefix, self._part, (count * rows, inputs), expert)
        self.skip(f"{fused_name}_{it}" for it in ("scale", "scale_inv"))
        return SelectedRows(Fp8Tensor.of(parts, "", scheme), part * rows + np.arange(rows))

    def _part(self, stored: str) -> Part | None:
        entry = self._entries.get(stored)
        return Part(entry.shape, entry.dtype, entry.path, entry.offset) if entry else None

    def _is_idle(self, stored: str) -> bool:
        if stored.endswith(".bias") and (bias := self._part(stored)):
            return readers.is_blank_bias(bias)
        return bool(readers.ACTIVATION_SCALE.search(stored))

    def _part_of_fused_experts(self, name: str, shape: tuple[int, ...]) -> _Entry | None:
        if not (place := _place_among_experts(name)):
            return None
        fused_name, index, parts, part = place
        if not (fused := self._ask(fused_name)) or fused.dtype not in _STORED_TYPES:
            return fused
        rows, width = shape
        self.require(
            fused.shape[1:] == (parts * rows, width) and index < fused.shape[0],
            f"tensor {fused_name} has shape {fused.shape}, which does not fit config.json",
        )
        size = rows * width * NUMPY_TYPES[_STORED_TYPES[fused.dtype]].itemsize
        return _Entry(shape, fused.dtype, fused.path, fused.offset + (index * parts + part) * size)

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        index = self.files.json(_INDEX)
        if index is None:
            if self.files.find(_SINGLE_FILE) is None:
                raise ModelError(
                    f"{self.name} has neither {_SINGLE_FILE} nor {_INDEX}; "
                    "only safetensors weights are supported"
                )
            return self._read_header(_SINGLE_FILE)

        homes = index.get("weight_map")
        if not isinstance(homes, dict) or not all(
            isinstance(shard, str) and shard.endswith(".safetensors") for shard in homes.values()
        ):
            raise ModelError(
                f"{self.name}: weight_map in {_INDEX} must map tensors to .safetensors files"
            )
        homes = {_text_name(name): at for name, at in homes.items() if not _NOT_TEXT.match(name)}
        headers = {shard: self._read_header(shard) for shard in sorted(set(homes.values()))}
        # An index can outlive a tensor, such as a tied lm_head. That matters only if it is needed.
        return {name: headers[at][name] for name, at in homes.items() if name in headers[at]}

    def _read_header(self, shard: str) -> dict[str, _Entry]:
        path = self.files.find(shard)
        if path is None:
            raise ModelError(f"{self.name}: {shard} is named in {_INDEX} but missing")
        try:
            # The library checks that the tensors tile the file exactly, but hides their offsets.
            with safe_open(path, "numpy", backend="pread"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
        except SafetensorError as error:
            raise ModelError(f"{self.name}: {shard} is truncated or corrupt ({error})") from error
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read {shard}: {error}") from error
        header.pop("__metadata__", None)
        return {
            _text_name(name): _Entry(
                tuple(at["shape"]), at["dtype"], path, data_start + at["data_offsets"][0]
            )
            for name, at in header.items()
            if not _NOT_TEXT.match(name)
        }


def _place_among_experts(name: str) -> tuple[str, int, int, int] | None:
    """All of a layer's experts may lie in two tensors, with each one's gate above its up.

    Gives that tensor, the expert, the matrices that it has there, and which of them this is.
    """
    if not (match := _EXPERT.fullmatch(name)):
        return None
    experts, index, part = match[1], int(match[2]), match[3]
    if part == "down":
        return f"{experts}down_proj", index, 1, 0
    return f"{experts}gate_up_proj", index, 2, int(part == "up")


def _beside(name: str, suffixes: Sequence[str]) -> list[str]:
    """Other tensors of a weight's layer."""
    layer, _, own = name.rpartition(".")
    return [f"{layer}.{it}" for it in suffixes] if own == "weight" else []


def _text_name(name: str) -> str:
    """The name that a tensor would have in a model of text alone."""
    return _TEXT_PREFIX.sub("", name)


def note_unused(checkpoint: Checkpoint, depth: int, may_have_head: bool) -> None:
    """Call it once the model, of `depth` layers, has named its tensors."""
    checkpoint.require_adapter_used()
    if checkpoint.has_adapter:
        _log.warning(
            "%s: %s is not used; it is merged unasked only as %s beside safetensors weights",
            checkpoint.name,
            ADAPTER,
            ADAPTER_WEIGHTS,
        )
    head_layers = max(int(may_have_head), checkpoint.declared_head_layers)

    def is_of_head(name: str) -> bool:
        if layer := _LAYER.match(name):
            return depth <= int(layer[1]) < depth + head_layers
        return bool(head_layers and _NAMED_MTP.match(name))

    unused = [it for it in checkpoint.unread() if not (it.endswith(_HARMLESS) or is_of_head(it))]
    if unused:
        _log.warning(
            "%s: tensor %s%s not used; the config may not match the weights",
            checkpoint.name,
            min(unused, key=_in_layer_order),
            f" and {len(unused) - 1} more are" if unused[1:] else " is",
        )


def _in_layer_order(name: str) -> tuple[int, str]:
    layer = _LAYER.match(name)
    return int(layer[1]) if layer else -1, name
