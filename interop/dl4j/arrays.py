"""The stream of `Nd4j.write`: a buffer that describes the shape, and one of data. Everything is big-endian."""

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.layers.core.config import MOST_AXES
from hotloop.optim import files

MODES_OF_32_BITS = "DIRECT", "HEAP", "JAVACPP"
_COUNTS = dict.fromkeys(MODES_OF_32_BITS, ">i") | {"LONG_SHAPE": ">q", "MIXED_DATA_TYPES": ">q"}
_TYPES = {
    "DOUBLE": ">f8", "FLOAT": ">f4", "HALF": ">f2", "BFLOAT16": ">u2", "LONG": ">i8", "INT": ">i4", "SHORT": ">i2",
    "BYTE": "i1", "UINT64": ">u8", "UINT32": ">u4", "UINT16": ">u2", "UBYTE": "u1", "BOOL": "u1",
}  # fmt: skip


def strided(data: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """A row-major copy of a strided view of `data`, in native byte order. The view must lie within the data."""
    # The stride of an axis of length 1 is arbitrary.
    strides = [stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]
    size, last = math.prod(shape), offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if min([offset, *shape, *strides]) < 0 or size > data.size or (size and last >= data.size):
        raise ValueError(
            f"an array of shape {tuple(shape)} and strides {tuple(strides)} cannot lie in {data.size} values"
        )
    steps = [stride * data.itemsize * (size > 0) for stride in strides]
    return np.lib.stride_tricks.as_strided(data[offset:], shape, steps).astype(data.dtype.newbyteorder("="), "C")


class Stream:
    """A reader of bytes like Java's `DataInputStream`. Each size is checked against what is left."""

    def __init__(self, content: bytes) -> None:
        self._rest = memoryview(content)

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ValueError(f"it declares {size} more bytes, but has {len(self._rest)} left")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def number(self, code: str) -> Any:
        return struct.unpack(code, self._take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return bytes(self._take(self.number(">H"))).decode(errors="replace")

    def _buffer(self) -> Array:
        if (mode := self.text()) not in _COUNTS:
            raise ValueError(f"a buffer must start with one of {', '.join(_COUNTS)}; got {mode[:40]!r}")
        count, kind = self.number(_COUNTS[mode]), self.text()
        if kind not in _TYPES:
            raise ValueError(f"a buffer's type must be one of {', '.join(_TYPES)}; got {kind[:40]!r}")
        values = np.frombuffer(self._take(count * np.dtype(_TYPES[kind]).itemsize), _TYPES[kind])
        if kind == "BFLOAT16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values != 0 if kind == "BOOL" else values

    def array(self) -> Array:
        words = self._buffer()
        rank = int(words[0]) if words.size and words.dtype.kind == "i" else -1
        if not 0 <= rank <= MOST_AXES or (rank and words.size != 2 * rank + 4):
            raise ValueError(f"a shape must be described by 2 * rank + 4 integers, got {words.size} of {words.dtype}")
        return strided(self._buffer(), words[1 : 1 + rank].tolist(), words[1 + rank : 1 + 2 * rank].tolist())


def read_array(path: str | os.PathLike[str]) -> Array:
    """An array that `Nd4j.write` or `Nd4j.saveBinary` has saved. bfloat16 becomes float32."""
    content = Path(path).read_bytes()
    with files.blamed(path, "is not an array of ND4J"):
        return Stream(content).array()
