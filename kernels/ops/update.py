"""Optimiser steps on dense arrays, which they change in place."""

import functools
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels import cuda
from hotloop.kernels.core import checks, devices, layout, locking
from hotloop.kernels.core.checks import Array, DType, Tensor
from hotloop.kernels.cpu import update as cpu
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import data_address
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import STREAM_BYTES
from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import Rule

_pack_address, _pack_arrays = struct.Struct("q").pack, struct.Struct(f"{2 + 2 * cpu.MOST_ARRAYS}q").pack
_USUAL = checks.PLAIN | checks.WRITEABLE
_words_of, _size_of, _reads_of = map(operator.attrgetter, ("words", "size", "reads"))


def _row(rule: Rule, like: Array, starts: Sequence[int]) -> bytes:
    """Of the kernel's table, between the gradient and the factors."""
    arrays = [0, 1] * cpu.MOST_ARRAYS  # each with a row pitch of one element
    arrays[: 2 * len(starts) : 2] = starts
    return _pack_arrays(like.size, rule.dense.address(like.dtype), *arrays)


class Operands:
    """A checked parameter and its states, as a row of the kernel's table. It can be kept from step to step.

    An array that is not dense in the parameter's memory order is staged: the kernel works on a copy of it. The
    caller keeps the states alive.
    """

    __slots__ = "_data", "_grad", "_order", "_pins", "_rest", "_start", "reads", "rule", "size", "words", "writes"

    def __init__(self, rule: Rule, data: Array, states: Sequence[Array]) -> None:
        self._data, self.size, self._order = data, data.size, layout.order_of(data)
        self.writes: list[tuple[Array, Array]] = []  # the staged parameter and states, each with its copy
        self.rule, starts = rule, []
        for array in data, *states:
            if not layout.is_dense(array, self._order):
                self.writes.append(self._staged(array))
                array = self.writes[-1][1]
            starts.append(devices.address(array))
        self._rest = cuda.update.row(data.size, starts) if devices.on_gpu(data) else _row(rule, data, starts)
        self._start = starts[0]
        self._pins = [weakref.ref(array) for array in (data, *states)]  # NumPy will not resize an array that has one
        self.drop_gradient()

    def _staged(self, array: Array) -> tuple[Array, Array]:
        return array, layout.empty(array.shape, array, self._order)

    def set_gradient(self, given: Tensor) -> Array:
        """Check a gradient and take it. One that overlaps the parameter is staged too."""
        data = self._data
        grad = checks.real("grad", given, data, data.shape)
        address, self.reads = devices.address(grad), self.writes
        if not layout.is_dense(grad, self._order) or abs(address - self._start) < data.nbytes:
            self.reads = [*self.writes, self._staged(grad)]
            address = devices.address(self.reads[-1][1])
        self._grad: object = grad, weakref.ref(grad)
        self.words = _pack_address(address) + self._rest
        return grad

    def drop_gradient(self) -> None:
        self._grad, self.reads = None, self.writes


@functools.lru_cache(maxsize=1024)
def _prepared(dtype: DType, size: int, count: int) -> Callable[..., None]:
    schedule = Schedule(1, ceil_div(size, STREAM_BYTES), shared_bytes=8 * (count + 1), work=size // VECTOR_BYTES * 24)
    return cpu.update.prepared(dtype, schedule)


def _launch(dtype: DType, size: int, count: int, table: bytes) -> None:
    _prepared(dtype, size, count)(np.frombuffer(table, checks.WORD), count)


def run(dtype: DType, steps: list[Operands], factors: list[bytes]) -> None:
    """Take steps of one dtype and device, each with its packed factors, in one launch."""
    staging = list(filter(_reads_of, steps))
    for operands in staging:
        for array, copy in operands.reads:
            layout.copy(array, copy)
    if devices.on_gpu(like := steps[0]._data):
        cuda.update.run(like, steps, factors)
    else:
        count, parts = len(steps), [b""] * (2 * len(steps))
        parts[::2], parts[1::2] = map(_words_of, steps), factors
        _launch(dtype, sum(map(_size_of, steps)) * dtype.itemsize, count, b"".join(parts))
    for operands in staging:
        for array, copy in operands.writes:
            layout.copy(copy, array)


def _usual_starts(grad: Tensor, *others: Tensor) -> list[int] | None:
    """The addresses of row-major arrays of reals that are alike, writeable and apart, and so need no other check."""
    if type(grad) is not np.ndarray or (dtype := grad.dtype) not in checks.REALS:
        return None
    shape, size, starts = grad.shape, grad.nbytes, list[int]()
    for own in grad, *others:
        if not (
            type(own) is np.ndarray and own.dtype is dtype and own.shape == shape and own.flags.num & _USUAL == _USUAL
        ):
            return None
        start = data_address(own)
        for other in starts:
            if -size < start - other < size:
                return None
        starts.append(start)
    return starts


def _step(rule: Rule, factors: dict[str, Any], grad: Tensor, use_locking: bool, **given: Tensor) -> None:
    """Check the gradient, and the parameter and states that are `given`, and update those."""
    if not use_locking and (starts := _usual_starts(grad, *given.values())):
        table = _pack_address(starts[0]) + _row(rule, grad, starts[1:]) + rule.pack(factors)
        return _launch(grad.dtype, grad.nbytes, 1, table)
    arrays: dict[str, Array] = {}
    (name, first), *_ = given.items()
    data = checks.writable(name, first, None, None)
    grad = checks.real("grad", grad, data, data.shape)
    for name, value in given.items():
        arrays[name] = checks.writable(name, value, data, data.shape, **arrays, grad=grad)
    operands = Operands(rule, data, list(arrays.values())[1:])
    operands.set_gradient(grad)
    with locking.held(data, use_locking):
        run(data.dtype, [operands], [rule.pack(factors)])


def betas_of(name: str, betas: Any) -> tuple[float, float]:
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ValueError(f"{name} must be a pair of numbers, got {betas!r}")
    return checks.number(f"{name}[0]", betas[0], 0, 1), checks.number(f"{name}[1]", betas[1], 0, 1)


@devices.placed
def adam_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: int,
    *,
    lr: float = 1e-3,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    max_exp_avg_sq: Tensor | None = None,
) -> Tensor:
    """Take Adam's `step`-th step, counted from 1, as `torch.optim.Adam` does. Returns `param`.

    `param` and the two moments, which start as zeros, change in place. Giving `max_exp_avg_sq` selects AMSGrad.
    """
    options = {
        "lr": checks.number("lr", lr, 0),
        "eps": checks.number("eps", eps, 0),
        "weight_decay": checks.number("weight_decay", weight_decay, 0),
        "maximize": checks.flag("maximize", maximize),
        "decoupled_weight_decay": checks.flag("decoupled_weight_decay", decoupled_weight_decay),
        "betas": betas_of("betas", betas),
    }
    factors = updates.adam_factors(options, checks.integer("step", step, 1))
    arrays = {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    if max_exp_avg_sq is None:
        _step(updates.adam, factors, grad, False, **arrays)
    else:
        _step(updates.amsgrad, factors, grad, False, **arrays, max_exp_avg_sq=max_exp_avg_sq)
    return param


def proximal_factors(alpha: float, l1: float, l2: float) -> dict[str, float]:
    """As in TensorFlow, any scalars will do."""
    return {"lr": checks.scalar("alpha", alpha), "l1": checks.scalar("l1", l1), "l2": checks.scalar("l2", l2)}


@devices.placed
def apply_proximal_gradient_descent(
    var: Tensor, alpha: float, l1: float, l2: float, grad: Tensor, use_locking: bool = False
) -> Tensor:
    """Set `var = sign(u) * max(abs(u) - alpha * l1, 0) / (1 + alpha * l2)`, where `u = var - alpha * grad`.

    An `l1` that is not positive counts as 0. Calls with `use_locking` on the same memory take turns. Returns `var`.
    """
    _step(updates.proximal, proximal_factors(alpha, l1, l2), grad, checks.flag("use_locking", use_locking), var=var)
    return var
