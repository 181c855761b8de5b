"""The Python half of a call from `@njit` code, which takes the GIL: it plans new shapes, and makes the other calls."""

import contextlib
import ctypes
import functools
import logging
from typing import Any, NamedTuple

import numpy as np
from numba.core.runtime import _nrt_python

from hotloop.kernels.core import settings
from hotloop.kernels.core.devices import data_address
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.njit import Gateway

from . import errors
from .arguments import MISALIGNED, SITE, Arguments, Variable
from .planning import DetachedPlanner
from .results import Results

_LOG = logging.getLogger("hotloop.njit")
# A `MemInfo` for an address, which keeps a Python object alive.
_memory_of = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)(
    _nrt_python.c_helpers["meminfo_new_from_pyobject"]
)


class Site(NamedTuple):
    """One place in compiled code at which an operation is called."""

    arguments: Arguments
    results: Results
    is_in_prange: bool

    def publish(self, key: list[int], values: list[int]) -> None:
        made_at, planner, jobs = settings.changes.value, DetachedPlanner(self.arguments), None
        try:
            jobs = None if key[MISALIGNED] else planner.plan(key, values, self.results)
        except Exception as reason:  # if the arguments are at fault, the call in Python raises the error
            _LOG.debug("a call of %s runs in Python: %r", self.arguments.function.__name__, reason)
        gateway().publish(key, made_at, jobs, planner.preparations, planner.results)

    def call(self, key: list[int], values: list[int]) -> list[int]:
        """Make the call in Python, and return the words of its new arrays."""
        given = {variable: variable.read(key, values) for variable in self.arguments.variables}
        result = self.arguments.call(lambda argument: given[argument] if isinstance(argument, Variable) else argument)
        arrays = []
        for kind, array in self.results.paired_with_new(result):
            # The arguments' memory belongs to the compiled code, so no result may be a view of it.
            is_borrowed = any(type(a) is np.ndarray and np.may_share_memory(array, a) for a in given.values())
            copies = is_borrowed or (kind.layout == "C" and not array.flags.c_contiguous)
            arrays.append(array.copy() if copies else array)
        words: list[int] = []
        for array in arrays:
            words += _memory_of(data_address(array), array), data_address(array), *array.shape, *array.strides
        return words


_sites: list[Site] = []  # Numba never unloads code either


def number_of(site: Site) -> int:
    """Keep a new site, and return the first word of its keys. The caller holds Numba's compiler lock."""
    _sites.append(site)
    return len(_sites) - 1


def _in_python(key_at: int, values_at: int, results_at: int, is_missing: int) -> int:
    site = _sites[ctypes.c_int64.from_address(key_at + 8 * SITE).value]
    try:
        key, values = site.arguments.words_at(key_at, values_at)
        with threads.Following(1) if site.is_in_prange else contextlib.nullcontext():
            if is_missing:
                site.publish(key, values)
            else:
                words = site.call(key, values)
                ctypes.memmove(results_at, np.array(words, np.int64).tobytes(), 8 * len(words))
    except BaseException as error:  # which must not reach ctypes: the caller would go on without its results
        return errors.described(error)
    return 0


@functools.cache
def gateway() -> Gateway:
    word: Any = ctypes.c_int64
    return Gateway(ctypes.CFUNCTYPE(word, word, word, word, word)(_in_python))
