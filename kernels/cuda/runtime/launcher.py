"""A kernel, its PTX in the disk cache, and the `Launch` of it that a planner adds to a plan."""

import copy
import functools
import inspect
import logging
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from hotloop.kernels.core import devices, disk_cache, dtypes
from hotloop.kernels.core.devices import DType
from hotloop.kernels.core.views import View, planner_of
from hotloop.kernels.cuda.jit.intrinsics import NUMBA_HALVES
from hotloop.kernels.cuda.jit.toolkit import cuda, types, versions

# The annotations of a kernel's pointers: to reals, int64, int32 and bytes. In float32, reals may have 16 bits.
Ptr: TypeAlias = Annotated[Any, "reals"]
Ints: TypeAlias = Annotated[Any, "int64"]
Words: TypeAlias = Annotated[Any, "int32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]

_LOG = logging.getLogger("hotloop.compile")
_DEFAULT_SHARED_BYTES = 48 << 10  # that a block may have without asking for more
_MOST_BLOCKS = 2**31 - 1
_MOST_ARGUMENT_BYTES = 4 << 10


def _numba_type(annotation: Any, example: Any, real: Any) -> Any:
    """The type of an argument. A tuple has the example's length and class, and a named one holds integers."""
    if isinstance(example, tuple):
        inner = (*typing.get_args(annotation), int)[0]
        return types.BaseTuple.from_types([_numba_type(inner, part, real) for part in example], type(example))
    stored = NUMBA_HALVES.get(example.dtype.name, real) if isinstance(example, View) else real
    pointees = {Ptr: stored, Ints: types.int64, Words: types.int32, Bytes: types.uint8}
    if annotation in pointees:
        return types.CPointer(pointees[annotation])
    return {int: types.int64, float: real}[annotation]


def _halves(argument: Any) -> Any:
    """The name of the dtype of each 16-bit view among nested arguments, by its position. It is empty without one."""
    if isinstance(argument, tuple):
        return tuple((i, names) for i, part in enumerate(argument) if (names := _halves(part)))
    return argument.dtype.name if isinstance(argument, View) and argument.dtype in dtypes.HALVES else ()


class Kernel:
    """A `@cuda.jit` function `(plan, ...)`, for blocks of up to `threads`, of which `resident` are to fit on an SM."""

    def __init__(self, function: Any, threads: int, resident: int = 1) -> None:
        self.function, self.threads, self.resident = function.py_func, threads, resident
        self.name, self.dtype, self.facts = "", np.dtype(np.float32), ""  # set by `variants`
        self.signature: tuple[Any, ...] = ()
        self._handles: dict[int, int] = {}
        self._with_halves: dict[Any, Kernel] = {}

    def typed_for(self, arguments: tuple[Any, ...]) -> "Kernel":
        """This kernel, or its twin that is compiled for the 16-bit arrays among these arguments."""
        if not (halves := _halves(arguments)):
            return self
        twin = copy.copy(self)
        twin.signature, twin._handles = (), {}
        return self._with_halves.setdefault(halves, twin)

    def compile(self, capability: tuple[int, int]) -> str:
        _LOG.info("compiling %s for %s on the GPU", self.name, self.dtype)
        bounds = self.threads, self.resident
        return cuda.compile_ptx(self.function, self.signature, cc=capability, launch_bounds=bounds)[0]

    def cached(self, make: Callable[[], bytes], *facts: Any) -> bytes:
        """What `make` derives from this kernel and from `facts`: from the disk cache, or else made and stored."""
        if not disk_cache.covers(module := self.function.__module__):
            return make()
        entry = disk_cache.entry(f"cuda_{self.name}", module, versions(), self.facts, self.signature, *facts)
        if (content := disk_cache.read(entry)) is None:
            disk_cache.write(entry, content := make())
        return content

    def ptx(self, capability: tuple[int, int]) -> str:
        return self.cached(lambda: self.compile(capability).encode(), capability).decode()

    def set_signature(self, example: tuple[Any, ...]) -> None:
        """Take the types of the arguments from their annotations, and the lengths of tuples from an example."""
        real = getattr(types, self.dtype.name)
        annotations = [parameter.annotation for parameter in inspect.signature(self.function).parameters.values()]
        self.signature = tuple(_numba_type(*pair, real) for pair in zip(annotations, example, strict=True))

    def loaded(self, device: int, example: tuple[Any, ...]) -> int:
        """The driver's handle on the current device. The first call takes the signature from example arguments."""
        if device not in self._handles:
            driver, facts = devices.cupy().cuda.driver, devices.facts(device)
            self.set_signature(example)
            text = self.ptx(facts.capability)
            (entry,) = re.findall(r"\.entry\s+([\w$]+)", text)
            handle = driver.moduleGetFunction(driver.moduleLoadData(text.encode()), entry)
            if facts.shared_bytes > _DEFAULT_SHARED_BYTES:
                attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(handle, attribute, facts.shared_bytes)
            self._handles[device] = handle
        return self._handles[device]


def variants(factory: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Decorates `factory(dtype, ...)`, whose arguments are plain data that tell its kernels apart, also on disk.

    The factory is given the dtype in which kernels compute: float32, if the caller names one of 16 bits.
    """
    path = f"{factory.__module__.removeprefix('hotloop.kernels.cuda.')}.{factory.__name__.strip('_')}"

    @functools.cache
    def make(dtype: DType, *facts: Any) -> Kernel:
        if dtype in dtypes.HALVES:
            return make(dtypes.FLOAT32, *facts)
        kernel = factory(dtype, *facts)
        kernel.name, kernel.dtype, kernel.facts = path.replace(".", "_"), dtype, repr((path, dtype.name, *facts))
        return kernel

    return make


class Launch(NamedTuple):
    """A kernel with its grid, and with its first argument: `plan`, nested tuples of integers."""

    kernel: Kernel
    plan: Any
    blocks: int
    shared_bytes: int = 0
    threads: int = 0  # in a block, if fewer than the kernel allows

    def add_step(self, *args: Any) -> None:
        """Add the launch to the plan that the views among the kernel's other arguments belong to.

        A pointer takes a view on the GPU, or None. A number may be a `Scalar`, or the view of one float64 on the host.
        """
        if self.blocks > _MOST_BLOCKS:
            raise ValueError(
                f"the arrays must need at most {_MOST_BLOCKS} blocks of the GPU's threads, got {self.blocks}"
            )
        if self.blocks:
            planner_of(args).add_step(self._replace(kernel=self.kernel.typed_for(args)), args, _MOST_ARGUMENT_BYTES)
