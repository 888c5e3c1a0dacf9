"""Where a GGUF's tensors lie, in one file or in several parts."""

import enum
import functools
import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from forerun.errors import ModelError
from forerun.models.gguf.choice import parts_of
from forerun.models.gguf.header import MAX_HEADER_BYTES, Header, Listed, corrupt, read_header
from forerun.models.gguf.types import ID_TYPES, block_of, dequantize, name_of, readable_type
from forerun.models.gguf.types import Type as Type
from forerun.models.source import ModelFiles

FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16)
_USUAL_ALIGNMENT = 32


class Placed(NamedTuple):
    shape: tuple[int, ...]
    type: enum.IntEnum  # a `Type`, or a newer member of the gguf package's
    file: str
    offset: int  # of its first byte in the file

    @property
    def bytes(self) -> int:
        block_weights, block_bytes = block_of(self.type)
        return math.prod(self.shape) // block_weights * block_bytes


class Layout:
    """Made from the headers alone, which a hub serves without the weights."""

    def __init__(self, name: str, files: ModelFiles, filename: str) -> None:
        self.name, self.files = name, files
        self._parts = parts_of(filename)
        self._first = self._header(self._parts[0])
        self.metadata = self._first.metadata

    @functools.cached_property
    def tensors(self) -> dict[str, Placed]:
        split = self.metadata.under("split")
        if (count := split.integer("count", 0, least=0) or 1) != len(self._parts):
            raise split.refusal(
                "count",
                f"is {count}, but the file's name implies {len(self._parts)}; "
                f"the name of a first part ends in -00001-of-{count:05}.gguf",
            )
        tensors: dict[str, Placed] = {}
        for index, part in enumerate(self._parts):
            header = self._header(part) if index else self._first
            if (found := header.metadata.integer("split.no", 0, least=0)) != index:
                raise corrupt(header.metadata.name, f"it holds part {found + 1}, not {index + 1}")
            for name, placed in self._place(part, header):
                if tensors.setdefault(name, placed) is not placed:
                    raise corrupt(self.name, f"it has the tensor {name} twice")
        if (stated := split.integer("tensors.count", len(tensors), least=0)) != len(tensors):
            raise corrupt(self.name, f"its parts hold {len(tensors)} of {stated} tensors")
        return tensors

    def tensor(self, name: str) -> Placed:
        if name not in self.tensors:
            raise ModelError(f"{self.name} has no tensor {name}")
        return self.tensors[name]

    def peek(self, name: str, size: int) -> np.ndarray:
        """A short vector, without a download of its file."""
        tensor = self.tensor(name)
        if tensor.shape != (size,):
            raise self.wrong_shape(name, (size,))
        data = b"".join(self.files.chunks(tensor.file, tensor.offset, tensor.offset + tensor.bytes))
        if len(data) != tensor.bytes:
            raise corrupt(self.name, f"the file ends within {name}")
        return dequantize(np.frombuffer(data, np.uint8), tensor.type)

    def wrong_shape(self, name: str, shape: tuple[int, ...]) -> ModelError:
        return ModelError(
            f"{self.name}: tensor {name} has shape {self.tensors[name].shape}, "
            f"but the metadata implies {shape}"
        )

    def _header(self, part: str) -> Header:
        size = self.files.size(part)
        if size is None:
            raise ModelError(f"{self.name}: the part {part} is missing")
        name = self.name if len(self._parts) == 1 else f"{self.name} ({part})"
        with closing(self.files.chunks(part, 0, min(size, MAX_HEADER_BYTES))) as chunks:
            return read_header(name, chunks, size)

    def _place(self, part: str, header: Header) -> list[tuple[str, Placed]]:
        name, size = header.metadata.name, self.files.size(part) or 0
        alignment = header.metadata.integer("general.alignment", _USUAL_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise header.metadata.refusal("general.alignment", "must be a power of two")
        data_start = end = header.end + -header.end % alignment
        tensors: list[tuple[str, Placed]] = []
        for listed in sorted(header.tensors, key=lambda listed: listed.offset):
            tensor = Placed(listed.shape, _type(name, listed), part, data_start + listed.offset)
            # Writers leave no gap but padding, so one shows that a type or a shape is wrong.
            if tensor.offset != end + -end % alignment:
                fault = "overlaps" if tensor.offset < end else "does not follow"
                previous = f"tensor {tensors[-1][0]}" if tensors else "the header"
                raise corrupt(name, f"tensor {listed.name} {fault} {previous}")
            end = tensor.offset + tensor.bytes
            if end > size:
                raise corrupt(name, f"tensor {listed.name} ends at byte {end}, of {size}")
            tensors.append((listed.name, tensor))
        return tensors


def _type(model: str, tensor: Listed) -> enum.IntEnum:
    holds_ids = tensor.name == "d2t" and tensor.type in ID_TYPES
    if (kind := Type(tensor.type) if holds_ids else readable_type(tensor.type)) is None:
        name = name_of(tensor.type)
        raise ModelError(f"{model}: tensor {tensor.name} is {name}, which is not supported")
    fits = len(tensor.shape) >= (1 if block_of(kind)[0] == 1 else 2) and all(tensor.shape)
    if not fits or tensor.shape[-1] % block_of(kind)[0]:
        raise corrupt(model, f"{kind.name} tensor {tensor.name} has shape {tensor.shape}")
    return kind
