"""Recording the launches that some front functions make, to run them again without Python.

Only launches and seeds are recorded. So between them there must be nothing that reads or writes an array's contents,
but for constants; and a replay checks nothing.
"""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule, Series, listening

from .checks import Array, DType
from .recycling import Pool


def key(seed: int, stream: int) -> int:
    """Of a noise."""
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (seed, stream), digest_size=8).digest(), "little", signed=True)


def _draw(rng: np.random.Generator) -> int:
    return rng.bit_generator.random_raw() >> 1


class Recording:
    """It owns the memory of all results. Large ones share it in a replay as they did in the recorded run."""

    def __init__(self) -> None:
        self._series, self._kept = Series(), list[Any]()
        self._pool = Pool(most_bytes=math.inf)  # the recorded launches write to all of its buffers
        self._seeds: dict[int, tuple[np.random.Generator, list[tuple[Array, int, int]]]] = {}  # and where keys go

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Launches run as usual meanwhile."""
        try:
            listening.listener = self
            with self._pool.active():
                yield
        finally:
            listening.listener = None

    def launched(self, kernel: Kernel, dtype: DType, schedule: Schedule, args: tuple[Any, ...]) -> None:
        self._series.add(kernel, dtype, schedule, *args)
        self.keep(schedule, *args)

    def keep(self, *arguments: Any) -> None:
        self._kept += [argument for argument in arguments if not self._pool.owns(argument)]

    def replay(self) -> None:
        """With new seeds."""
        for rng, places in self._seeds.values():
            seed = _draw(rng)
            for words, place, stream in places:
                words[place] = key(seed, stream)
        self._series.run()


def keep(*arguments: Any) -> None:
    """For memory that a launch is given only by its address."""
    if listening.listener is not None:
        listening.listener.keep(*arguments)


def new_seed(rng: np.random.Generator) -> int:
    seed = _draw(rng)
    if listening.listener is not None:
        listening.listener._seeds[seed] = rng, []
    return seed


def set_key(words: Array, place: int, seed: int, stream: int) -> None:
    """Put a noise's key among a kernel's arguments."""
    words[place] = key(seed, stream)
    if listening.listener is not None:
        listening.listener._seeds[seed][1].append((words, place, stream))
