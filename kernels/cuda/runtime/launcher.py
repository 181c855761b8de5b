"""Compiling a kernel to PTX, keeping that on disk, and launching it on the current stream.

Launches go straight to the driver: Numba's own dispatch types every argument anew, which takes longer than most of
these kernels run.
"""

import functools
import inspect
import logging
import re
import struct
import threading
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeAlias

import numpy as np

from hotloop.kernels.core import devices, disk_cache
from hotloop.kernels.core.checks import DType
from hotloop.kernels.cuda.jit.toolkit import VERSION, cuda, types

# The annotations of a kernel's pointers: to reals, int64, int32 and bytes. None is passed as null.
Ptr: TypeAlias = Annotated[Any, "reals"]
Ints: TypeAlias = Annotated[Any, "int64"]
Words: TypeAlias = Annotated[Any, "int32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]

_LOG = logging.getLogger("hotloop.compile")
_MOST_WORDS = 512  # the 4 KiB of parameters that all GPUs take
_PLAIN_SHARED_BYTES = 48 << 10  # more must be asked for
_MOST_BLOCKS = 2**31 - 1


def flattened(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for part in tree:
            yield from flattened(part)
    else:
        yield tree


def _numba_type(annotation: Any, example: Any, real: Any) -> Any:
    """A tuple's length and a plan's layout are those of the example. A plan holds integers."""
    if isinstance(example, tuple):
        inner = (*typing.get_args(annotation), int)[0]
        return types.BaseTuple.from_types([_numba_type(inner, part, real) for part in example], type(example))
    pointees = {Ptr: real, Ints: types.int64, Words: types.int32, Bytes: types.uint8}
    return (
        types.CPointer(pointees[annotation]) if annotation in pointees else {int: types.int64, float: real}[annotation]
    )


def _format(kind: Any) -> str:
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_format, kind))
    return {types.int64: "q", types.float32: "f4x", types.float64: "d"}.get(kind, "Q")


class _Arguments(threading.local):
    """The driver takes a pointer to each argument. Each has a word of its own here."""

    def __init__(self) -> None:
        self.words = np.zeros(_MOST_WORDS, np.int64)
        self._pointers = self.words.ctypes.data + 8 * np.arange(_MOST_WORDS)
        self.address, self.device = self._pointers.ctypes.data, -1


_arguments = _Arguments()


class Kernel:
    """A `@cuda.jit` function `(plan, ...)`, for blocks of up to `threads`, of which `resident` are to fit on an SM."""

    def __init__(self, function: Any, threads: int, resident: int = 1) -> None:
        self.function, self.bounds = function.py_func, (threads, resident)
        self.name, self.dtype, self.facts = "", np.dtype(np.float32), ""  # set by `variants`
        self.signature: tuple[Any, ...] = ()
        self._loaded: dict[int, int] = {}

    def compile(self, capability: tuple[int, int]) -> str:
        _LOG.info("compiling %s for %s on the GPU", self.name, self.dtype)
        return cuda.compile_ptx(self.function, self.signature, cc=capability, launch_bounds=self.bounds)[0]

    def entry(self, capability: tuple[int, int]) -> str:
        """Its name in the disk cache."""
        return disk_cache.entry(
            f"cuda_{self.name}", self.function.__module__, VERSION, self.facts, self.signature, capability
        )

    def ptx(self, capability: tuple[int, int]) -> str:
        if (stored := disk_cache.read(entry := self.entry(capability))) is not None:
            return stored.decode()
        disk_cache.write(entry, (text := self.compile(capability)).encode())
        return text

    def loaded(self, device: int, example: tuple[Any, ...]) -> int:
        if device not in self._loaded:
            real, driver, facts = getattr(types, self.dtype.name), devices.cupy().cuda.driver, devices.facts(device)
            annotations = [parameter.annotation for parameter in inspect.signature(self.function).parameters.values()]
            self.signature = tuple(_numba_type(*pair, real) for pair in zip(annotations, example, strict=True))
            self.pack = struct.Struct("<" + "".join(map(_format, self.signature))).pack_into
            text = self.ptx(facts.capability)
            (entry,) = re.findall(r"\.entry\s+([\w$]+)", text)
            function = driver.moduleGetFunction(driver.moduleLoadData(text.encode()), entry)
            if facts.shared_bytes > _PLAIN_SHARED_BYTES:
                driver.funcSetAttribute(
                    function, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, facts.shared_bytes
                )
            self._loaded[device] = function
        return self._loaded[device]


def variants(factory: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """For `factory(dtype, ...)`, whose arguments are plain data and tell its kernels apart, also on disk."""

    @functools.cache
    def make(dtype: DType, *facts: Any) -> Kernel:
        kernel = factory(dtype, *facts)
        kernel.name = f"{factory.__module__.rpartition('.')[2]}_{kernel.function.__name__}"
        kernel.dtype, kernel.facts = dtype, repr((dtype.name, *facts))
        return kernel

    return make


def _word(value: Any) -> Any:
    return 0 if value is None else value if isinstance(value, int | float) else value.data.ptr


def real(value: float, dtype: DType) -> float:
    """A number as a kernel's argument. One that is too large for float32 becomes infinite."""
    return value * np.inf if dtype.itemsize == 4 and abs(value) >= 2.0**128 - 2.0**103 else float(value)


class Launch:
    """A kernel with its plan and its grid. It is called with the other arguments, of which the first tells the GPU."""

    def __init__(self, kernel: Kernel, plan: Any, blocks: int, shared: int = 0, threads: int = 0) -> None:
        if blocks > _MOST_BLOCKS:
            raise ValueError(f"the arrays must need at most {_MOST_BLOCKS} blocks of the GPU's threads, got {blocks}")
        self.kernel, self.plan, self._words = kernel, plan, [*flattened(plan)]
        self._geometry = blocks, 1, 1, threads or kernel.bounds[0], 1, 1, shared

    def __call__(self, *args: Any) -> None:
        if not self._geometry[0]:
            return
        runtime, kernel, own, words = devices.cupy().cuda, self.kernel, _arguments, self._words.copy()
        first = args[0][0] if type(args[0]) is tuple else args[0]
        if (device := first.data.device_id) != runtime.runtime.getDevice():
            with first.device:
                return self(*args)
        if device != own.device:
            runtime.runtime.setDevice(device)  # gives a new thread the context that the driver needs
            own.device = device
        function = kernel.loaded(device, (self.plan, *args))
        for arg in args:
            words += map(_word, arg) if type(arg) is tuple else (_word(arg),)
        kernel.pack(own.words.data, 0, *words)
        runtime.driver.launchKernel(function, *self._geometry, runtime.get_current_stream().ptr, own.address, 0)
