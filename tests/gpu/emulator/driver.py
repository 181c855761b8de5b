"""Devices, streams, modules and launches, behind the names that CuPy has for them."""

import ctypes
import dataclasses
import hashlib
import re
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cupy
from support import guarded_bytes

from hotloop.kernels.cuda.runtime import launcher

from . import assembling, translation

ORDERS = "forwards", "backwards", "scattered"  # of blocks, warps and threads
_SHARED_BYTES, _PLAIN_SHARED_BYTES = 227 << 10, 48 << 10  # as on an H100
_FAULTS = None, "the threads of a warp wait at different places", "the warps of a block wait at different places"
_COMPILERS = sorted(path for path in Path(__file__).parent.glob("*.*") if path.stem not in ("arrays", "graphs"))
_COUNTED_FAULTS = {
    "misaligned": "a misaligned access",
    "bank_conflicts": "a bank conflict",
    "abandoned_copies": "a copy that it never waits for",
}
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _COMPILERS)).digest()


class _Gpu(threading.local):
    """What tests may set and read."""

    def __init__(self):
        self.order, self.device, self.stream = ORDERS[-1], 0, 0
        self.entered_streams = [0]
        self.events = None  # if it is a list, it gets each launch's kernel and stream, and each "download"
        self.allocations = None  # if it is a list, it gets a weak reference to each piece of memory
        self.pool = None  # if it is a dict, memory that has been freed is kept there and handed out again
        self.captures = {}  # by a stream's handle, the nodes that it has captured so far

    def note(self, event):
        if self.events is not None:
            self.events.append(event)


gpu = _Gpu()


def refuse_during_capture(what):
    assert not gpu.captures, f"{what} is not allowed during a capture"


@dataclasses.dataclass
class _Function:
    kernel: launcher.Kernel
    address: int
    threads: int
    device: int
    shared_bytes: int = _PLAIN_SHARED_BYTES


_functions = [None]  # by their handles
_translated, _turn, _shared = {}, threading.Lock(), guarded_bytes(_SHARED_BYTES)


def _checked_translation(kernel):
    from numba.cuda import compiler

    libraries, original = [], compiler._compile_pyfunc_with_fixup

    def keeping(*args, **options):
        libraries.append(result := original(*args, **options))
        return result

    with _turn, mock.patch.object(compiler, "_compile_pyfunc_with_fixup", keeping):
        ptx = kernel.compile(assembling.CAPABILITIES[-1])
    ((library, _),) = libraries
    for capability in assembling.CAPABILITIES:
        faults = assembling.faults(library.get_asm_str(cc=capability), capability, kernel.dtype)
        assert not faults, f"{kernel.name} has {faults} on {capability}, for {kernel.facts}"
    (text,) = library.llvm_strs
    return ptx.encode() + b"\0" + translation.compiled(text, library._entry_name)


def _ptx(kernel, capability):
    """Stands in for `Kernel.ptx`. The disk cache keeps the kernel's code for the CPU together with its PTX."""
    stored = kernel.cached(lambda: _checked_translation(kernel), _VERSION, translation.TARGET)
    ptx, _, code = stored.partition(b"\0")
    _translated[ptx] = kernel, code
    return ptx.decode()


def _function(ptx, name):
    (threads,), (kernel, code) = re.findall(rb"\.maxntid (\d+)", ptx), _translated[ptx]
    assert f".entry {name}(".encode() in ptx
    with _turn:
        _functions.append(_Function(kernel, translation.loaded(code), int(threads), gpu.device))
        return len(_functions) - 1


def _set_attribute(handle, attribute, value):
    assert attribute == cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    assert value <= _SHARED_BYTES
    _functions[handle].shared_bytes = value


def _count(kind):
    """How many arguments the driver takes for a Numba type, or for a signature."""
    return sum(map(_count, kind)) if isinstance(kind, tuple | launcher.types.BaseTuple) else 1


class Node:
    """A launch that has been checked, with a copy of its arguments."""

    def __init__(self, handle, blocks, gy, gz, threads, by, bz, shared, arguments):
        function = _functions[handle]
        assert (gy, gz, by, bz, threads % 32, function.device) == (1, 1, 1, 1, 0, gpu.device)
        assert 0 < blocks < 2**31
        assert 0 < threads <= function.threads
        assert 0 <= shared <= function.shared_bytes
        words = ctypes.c_size_t * _count(function.kernel.signature)
        self._words = words(*[ctypes.c_size_t.from_address(at).value for at in words.from_address(arguments)])
        self._pointers = words(*range(start := ctypes.addressof(self._words), start + ctypes.sizeof(words), 8))
        self._launch = function, blocks, threads, shared

    def run(self, stream):
        if stream in gpu.captures:
            return gpu.captures[stream].append(self)
        refuse_during_capture("a launch on another stream")
        assert self._launch[0].device == gpu.device
        return _run(*self._launch, stream, ctypes.addressof(self._pointers))


def _launch(*parameters):
    *head, stream, arguments, extra = parameters
    assert extra == 0
    Node(*head, arguments).run(stream)


def _run(function, blocks, threads, shared, stream, arguments):
    gpu.note((function.kernel, stream))
    runtime, start = translation.runtime(), _shared.ctypes.data + (_SHARED_BYTES - shared) // 16 * 16
    pointers = map(ctypes.c_void_p, (function.address, arguments))
    with _turn:
        fault = runtime.launch(*pointers, blocks, threads, ctypes.c_void_p(start), shared, ORDERS.index(gpu.order))
        assert not fault, f"in {function.kernel.name}, {_FAULTS[fault]}"
        for counter, fault in _COUNTED_FAULTS.items():
            assert not ctypes.c_int.in_dll(runtime, counter).value, f"{function.kernel.name} has {fault}"


class _Current:
    """Sets an attribute of `gpu` within a `with`."""

    def __init__(self, name, value):
        self._name, self._value, self._outer = name, value, []

    def __enter__(self):
        self._outer.append(getattr(gpu, self._name))
        setattr(gpu, self._name, self._value)
        return self

    def __exit__(self, *_):
        setattr(gpu, self._name, self._outer.pop())


class Device(_Current):
    def __init__(self, number):
        super().__init__("device", number)
        self.id = number


class Stream:
    """As in CuPy, a `with` ends on the stream of the `with` around it, whatever `use` has made current since."""

    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = id(self) if ptr is None else ptr

    def use(self):
        gpu.stream = self.ptr
        return self

    def __enter__(self):
        gpu.entered_streams.append(self.ptr)
        return self.use()

    def __exit__(self, *_):
        gpu.entered_streams.pop()
        gpu.stream = gpu.entered_streams[-1]

    @classmethod
    def from_external(cls, given):
        return cls(ptr=given.__cuda_stream__()[1])

    def record(self):
        return self.ptr

    def wait_event(self, event):
        assert (self.ptr in gpu.captures) == (event in gpu.captures), "a wait crosses the edge of a capture"
        gpu.note((self.ptr, f"waits for {event}"))

    def synchronize(self):
        refuse_during_capture("waiting for a stream")

    def begin_capture(self):
        assert self.ptr not in (0, 1), "the default stream cannot be captured"
        gpu.captures[self.ptr] = []

    def is_capturing(self):
        if not self.ptr:
            refuse_during_capture("asking the default stream")
        return self.ptr in gpu.captures

    def end_capture(self):
        nodes = gpu.captures.pop(self.ptr)
        return SimpleNamespace(launch=lambda: [node.run(gpu.stream) for node in nodes])


def replace(owner, **replacements):
    """Set attributes of one of CuPy's modules or classes. Each must exist there already."""
    for name, value in replacements.items():
        assert hasattr(owner, name), f"CuPy has no {name}"
        setattr(owner, name, value)


def install():
    launcher.Kernel.ptx = _ptx
    replace(cupy.cuda, Device=Device, Stream=Stream, get_current_stream=lambda _=-1: Stream(ptr=gpu.stream))
    replace(
        cupy.cuda.runtime,
        getDeviceCount=lambda: 2,
        getDevice=lambda: gpu.device,
        setDevice=lambda number: setattr(gpu, "device", number),
        getDeviceProperties=lambda _: {"major": 9, "minor": 0, "sharedMemPerBlockOptin": _SHARED_BYTES},
    )
    replace(
        cupy.cuda.driver,
        moduleLoadData=lambda ptx: ptx,
        moduleGetFunction=_function,
        funcSetAttribute=_set_attribute,
        launchKernel=_launch,
    )
