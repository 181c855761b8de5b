"""Runs the CPU's tests on the GPU: each operation, and each optimiser's step, gets copies of its arrays there.

The copies have the same strides, alignment and overlaps. What has been written to them comes back.
"""

import functools
import inspect
from types import SimpleNamespace

import cupy
import numpy as np
from numpy.lib.array_utils import byte_bounds

from hotloop import kernels, optim
from hotloop.kernels.core import devices
from hotloop.kernels.ops import conv_chain, resample


def foreign(array, read_only=False):
    """A CuPy array as another library would offer it."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=layout | {"data": (array.data.ptr, read_only)}, owner=array)


def _bytes(start, stop):
    interface = {"shape": (stop - start,), "typestr": "|u1", "data": (start, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _mapped(function, value):
    if isinstance(value, kernels.RowSparse):
        twin = object.__new__(kernels.RowSparse)
        vars(twin).update(_mapped(function, vars(value)))
        return twin
    if isinstance(value, dict):
        return {key: _mapped(function, entry) for key, entry in value.items()}
    if type(value) in (tuple, list) or hasattr(value, "_fields"):
        return getattr(value, "_make", type(value))([_mapped(function, entry) for entry in value])
    return function(value)


def with_its_strides(array):
    """A copy of a CuPy array on the host, in the same memory order."""
    copy = np.empty_like(devices.outline(array))
    copy[...] = array.get()
    return copy


class _Mirror:
    def __init__(self, given):
        arrays, self._spans, self._twins, self._given = [], [], {}, given
        _mapped(lambda value: type(value) is np.ndarray and arrays.append(value), given)
        spans = []
        for array in sorted((array for array in arrays if array.size), key=byte_bounds):
            start, stop = byte_bounds(array)
            if not spans or start >= spans[-1][1]:
                spans.append([start, stop])
            spans[-1][1] = max(spans[-1][1], stop)
        for start, stop in spans:
            memory = cupy.empty(start % 16 + stop - start, np.uint8)[start % 16 :]
            memory[...] = cupy.asarray(before := _bytes(start, stop).copy())
            self._spans.append((start, stop, memory, before))

    def there(self, value):
        if type(value) is not np.ndarray or not value.dtype.isnative:
            return value
        if value.dtype.kind not in "biuf" and value.dtype.name != "bfloat16":
            return value
        if id(value) not in self._twins:
            twin, at = cupy.empty(value.shape, value.dtype) if not value.size else None, value.ctypes.data
            for start, stop, memory, _ in self._spans * bool(value.size):
                if start <= at < stop:
                    twin = cupy.ndarray(value.shape, value.dtype, memory.data + (at - start), value.strides)
            self._twins[id(value)] = value, twin if value.flags.writeable else foreign(twin, read_only=True)
        return self._twins[id(value)][1]

    def back(self, value):
        original = next((array for array, twin in self._twins.values() if twin is value), None)
        return original if original is not None else with_its_strides(value) if devices.on_gpu(value) else value

    def __enter__(self):
        return self, _mapped(self.there, self._given)

    def __exit__(self, *_):
        for start, stop, memory, before in self._spans:
            after = memory.get()
            _bytes(start, stop)[changed] = after[changed := after != before]


def _mirrored(front):
    @functools.wraps(front)
    def call(*args, **options):
        with _Mirror((args, options)) as (mirror, (args, options)):
            return _mapped(mirror.back, front(*args, **options))

    return call


def _step(opt, closure=None, step=optim.Optimizer.step):
    def assign(values):
        for param, (param.data, param.grad, state) in zip(params, values, strict=True):
            if state is not None:
                opt.state[param].update(state)

    def current():
        return [(param.data, param.grad, opt.state.get(param)) for param in params]

    params, result = opt.parameters(), closure and closure()
    grads = [param.grad for param in params]
    with _Mirror(current()) as (mirror, twins):
        assign(twins)
        try:
            step(opt)
        finally:
            assign(
                [
                    (data, grad, state)
                    for (data, _, state), grad in zip(_mapped(mirror.back, current()), grads, strict=True)
                ]
            )
    return result


def install(monkeypatch):
    for name in kernels.__all__:
        if inspect.isfunction(front := getattr(kernels, name)) and name != "cell":
            monkeypatch.setattr(kernels, name, _mirrored(front))
    for name in "resample", "resample_backward":
        monkeypatch.setattr(resample, name, _mirrored(getattr(resample, name)))
    monkeypatch.setattr(conv_chain, "conv_chain", _mirrored(conv_chain.conv_chain))
    monkeypatch.setattr(optim.Optimizer, "step", _step)
