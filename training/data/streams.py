"""Iterables of batches, such as lists, generators and PyTorch's data loaders, as a source for the loop."""

import contextlib
import dataclasses
import inspect
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np

from hotloop.kernels.core import devices
from hotloop.layers.core.batches import Batch, Columns, Given
from hotloop.training.communicator import Communicator

from . import columns
from .reader import Reader, map_columns
from .sources import Shard, Table, is_stream

_FOLDED_WORDS = 509  # a prime, so that the rows of a batch fall on different places
_SAMPLED = 4096  # the elements of an array on a GPU that go into a checksum


@dataclasses.dataclass(frozen=True)
class OwnBatches:
    """Under MPI, an iterable whose batches are this rank's alone. The ranks may have different numbers of them."""

    batches: Iterable[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.batches, Iterable) and not hasattr(self.batches, "__getitem__"):
            raise TypeError(f"batches must be an iterable of batches, got {type(self.batches).__name__}")

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _checksum(batch: Batch) -> int:
    """A number that tells batches apart by their inputs and labels, for little more than the time to read them.

    A CRC of all bytes would slow a small network down, so blocks of words are first added up. Of an array on a GPU,
    only a sample is fetched.
    """
    checksum = 0
    for array in (*batch.inputs, *batch.labels):
        if array is None:
            continue
        if devices.on_gpu(array):
            array = devices.to_host(array.reshape(-1)[:: array.size // _SAMPLED | 1])
        content = array.ravel("K").view(np.uint8)
        if whole := content.size - content.size % (8 * _FOLDED_WORDS):
            checksum = zlib.crc32(content[:whole].view(np.uint64).reshape(-1, _FOLDED_WORDS).sum(0).data, checksum)
        checksum = zlib.crc32(content[whole:].data, checksum)
    return checksum


class Stream:
    """A source that takes its batches from an iterable, and checks each as it comes."""

    samples = None
    steps: int | None = None  # the number of batches in a pass
    fingerprint: int | None = None  # a checksum of the batches so far, in a pass that may have to be resumed

    def __init__(self, reader: Reader, batches: Any, communicator: Communicator) -> None:
        self.reader, self._communicator, self._has_own_batches = reader, communicator, isinstance(batches, OwnBatches)
        self._batches = batches.batches if self._has_own_batches else batches
        self.is_iterator = isinstance(self._batches, Iterator)
        self.iterator = self._batches if self.is_iterator else None
        self._was_advanced = isinstance(self._batches, itertools.islice) or (
            inspect.isgenerator(self._batches) and inspect.getgeneratorstate(self._batches) != inspect.GEN_CREATED
        )
        self._ahead: list[Columns | None] = []
        self._items: Iterator[Any] = iter(())
        with contextlib.suppress(TypeError):  # as from a DataLoader over an iterable dataset
            self.steps = len(self._batches) if isinstance(self._batches, Sized) else None
        if self._has_own_batches and communicator.size > 1:
            self.steps = None

    def is_in_place(self, unfinished: object) -> bool:
        """Whether an iterator stands where a stopped run left off: it is that run's, or the user has advanced it."""
        return self._was_advanced or self.iterator is unfinished

    def check_first(self) -> None:
        """Check the first batch before the run starts, and keep it for the first pass."""
        self._items = iter(self._batches)
        self._ahead = [first := self._fetch()]
        if first is not None:
            self.reader.batch(map_columns(first, columns.in_memory), 0)
        elif not self._has_own_batches:
            raise ValueError(f"{self.reader.prefix}x must have at least one batch, got none")

    def _fetch(self) -> Columns | None:
        """The next batch that has any rows."""
        for item in self._items:
            fetched = map_columns(self.reader.columns(self.reader.unpacked(item)), columns.column)
            if fetched[0][0][1] is None or fetched[0][0][1].shape[0]:
                return fetched
        return None

    def start(self, shuffle: bool | str = False, key: Sequence[int] = (), done: int = 0) -> None:
        """Begin a pass; an iterator carries on from where it is. Only a training pass has a `key` and a fingerprint."""
        if not self._ahead:
            self._items = iter(self._batches)
        self.done, self.fingerprint = done, 0 if key and not self.is_iterator else None

    def seek(self, key: Sequence[int], done: int) -> int | None:
        """Start a pass, and read its first `done` batches for their fingerprint. An iterator stays where it is."""
        self.start(key=key, done=done if self.is_iterator else 0)
        while self.done < done and self.next() is not None:
            pass
        return self.fingerprint

    def next(self) -> Shard | None:
        fetched = self._ahead.pop() if self._ahead else self._fetch()
        batch = None if fetched is None else self.reader.batch(map_columns(fetched, columns.in_memory), self.done)
        counts = self._communicator.allgather_count(0 if batch is None else batch.rows)
        if not any(counts):
            return None
        self.done += 1
        checksums: list[int] = []
        if self.fingerprint is not None or (len(counts) > 1 and not self._has_own_batches):
            checksums = self._communicator.allgather_count(0 if batch is None else _checksum(batch))
        if self.fingerprint is not None:
            of_batch = checksums if self._has_own_batches else checksums[0]
            self.fingerprint = zlib.crc32(repr(of_batch).encode(), self.fingerprint)
        if self._has_own_batches or len(counts) == 1:
            return Shard(batch, sum(counts[: self._communicator.rank]), sum(counts))
        if batch is None or len(set(counts)) > 1 or len(set(checksums)) > 1:
            raise ValueError(
                f"{self.reader.prefix}x must give all ranks the same batches, got different ones, of {counts} rows: "
                "seed its shuffling alike on all, or wrap each rank's own in training.OwnBatches"
            )
        shard = self._communicator.rows_of_rank(batch.rows)
        return Shard(batch.take(shard) if shard.stop > shard.start else None, shard.start, batch.rows)


# A source of batches: `start` begins a pass, `next` gives its batches and then None, and `done` counts them.
Source: TypeAlias = Table | Stream


def open_source(reader: Reader, given: Given, size: int, communicator: Communicator, **refused: Any) -> Source:
    """A table or a stream of the given data. `refused` has the arguments that must be None beside a stream."""
    if not is_stream(reader, given.x, given.y):
        return Table(reader, given, size, communicator)
    for name, value in (dict(zip(Given._fields[1:], given[1:], strict=True)) | refused).items():
        if value is not None:
            raise ValueError(
                f"{name} must be left out where {reader.prefix}x is an iterable of batches, but it was given"
            )
    stream = Stream(reader, given.x, communicator)
    stream.check_first()
    return stream
