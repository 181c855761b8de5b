"""Optimiser steps on dense arrays, which they change in place."""

import functools
import hashlib
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import checks, devices, dtypes, layout, locking
from hotloop.kernels.core.checks import Array, DType, Shape, Tensor
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.views import Scalar, backend_of
from hotloop.kernels.formulas import updates
from hotloop.kernels.formulas.updates import FACTOR_WORDS, Rule

from .dispatch import plan_for, planned

_layout_of, _arrays_of = operator.attrgetter("layout"), operator.attrgetter("arrays")


def _plan_updates(groups: Sequence[tuple[Rule, Array, Sequence[Sequence[Array]]]]) -> None:
    """Plan one update. Each group is a rule, its factors, and for each tensor a gradient, a parameter and its states.

    An array that is not dense in its parameter's memory order is staged: the kernel works on a copy of it.
    """
    staged = [
        (rule, factors, [[layout.dense(array, layout.order_of(arrays[1])) for array in arrays] for arrays in tensors])
        for rule, factors, tensors in groups
    ]
    backend_of(groups[0][1]).update.update(staged)
    for (_, _, copies), (_, _, tensors) in zip(staged, groups, strict=True):
        for copied, arrays in zip(copies, tensors, strict=True):
            for copy, array in zip(copied[1:], arrays[1:], strict=True):
                layout.write_back(copy, array)


@functools.lru_cache(maxsize=16)  # telling bfloat16 by its name takes longer than all other checks
def _is_half(dtype: DType) -> bool:
    return dtypes.canonical(dtype) in dtypes.HALVES


def checked_gradient(name: str, value: Tensor, like: Array, shape: Shape) -> Array:
    """Check a gradient. It has the dtype of its parameter, `like`; or 16 bits, if that is float32 and on the CPU."""
    array = value if type(value) is np.ndarray else checks.view(name, value)
    if array.dtype == like.dtype or like.dtype != dtypes.FLOAT32 or devices.on_gpu(like):
        return checks.real(name, array, like, shape)
    if not _is_half(checks.beside(name, array, like).dtype):
        got = dtypes.described(array.dtype)
        raise TypeError(f"{name} must be float32 like the other arrays, or bfloat16 or float16; got {got}")
    return checks.real(name, array, array, shape)


def _digest(*facts: Any) -> bytes:
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).digest()


@functools.lru_cache(maxsize=1024)
def _with_gradient(digest: bytes, dtype: DType, strides: Shape, overlaps: bool) -> bytes:
    return _digest(digest, dtypes.canonical(dtype).name, strides, overlaps)


class Operands:
    """A checked parameter, its states and its gradient. An optimiser keeps them from step to step.

    `layout` is a digest of all that a plan depends on, so that a step need not inspect each array again.
    """

    __slots__ = "_layout", "_pins", "_start", "arrays", "layout", "overlaps", "rule"

    def __init__(self, rule: Rule, data: Array, states: Sequence[Array]) -> None:
        self.rule, self._start = rule, devices.address(data)
        self.arrays: list[Any] = [None, data, *states]
        self._layout = _digest(rule.source, data.shape, [array.strides for array in (data, *states)])
        self._pins = [weakref.ref(array) for array in (data, *states)]  # NumPy will not resize an array that has one

    def set_gradient(self, given: Tensor) -> Array:
        data = self.arrays[1]
        is_alike = getattr(given, "dtype", None) is data.dtype
        grad = self.arrays[0] = (checks.real if is_alike else checked_gradient)("grad", given, data, data.shape)
        self._pins[len(self.arrays) - 1 :] = [weakref.ref(grad)]
        self.overlaps = abs(devices.address(grad) - self._start) < data.nbytes
        usual = is_alike and grad.strides == data.strides and not self.overlaps
        self.layout = self._layout if usual else _with_gradient(self._layout, grad.dtype, grad.strides, self.overlaps)
        return grad

    def drop_gradient(self) -> None:
        self.arrays[0] = None


class Tensors:
    """The `Operands` of several parameters, with their layouts and their arrays concatenated."""

    def __init__(self, operands: list[Operands]) -> None:
        self.operands, self.layout = operands, b"".join(map(_layout_of, operands))
        self.arrays: list[Array] = functools.reduce(operator.iadd, map(_arrays_of, operands), [])


def run(kind: tuple[DType, int | None], lists: list[Tensors], factors: list[bytes], choices: list[int]) -> None:
    """Update parameters of one dtype and device, as one plan. The i-th tensor uses `factors[choices[i]]`."""

    def describe(planner: Planner) -> None:
        table, groups = planner.like(planner.given(), slots[0]), dict[tuple[Rule, int], list[Any]]()
        for operands, choice in zip((entry for tensors in lists for entry in tensors.operands), choices, strict=True):
            grad, *arrays = (planner.like(planner.given(), array) for array in operands.arrays)
            groups.setdefault((operands.rule, choice), []).append([grad.copy() if operands.overlaps else grad, *arrays])
        rows = table.reshape(-1, FACTOR_WORDS)
        _plan_updates([(rule, rows[choice], tensors) for (rule, choice), tensors in groups.items()])

    slots = functools.reduce(operator.iadd, map(_arrays_of, lists), [np.frombuffer(b"".join(factors))])
    plan_for((kind, len(factors), *map(_layout_of, lists), *choices), kind[1], describe).run(slots)


@planned()
def _step(rule: Rule, factors: Array, grad: Tensor, **given: Tensor) -> None:
    """Check the gradient, the parameter and its states, which are `given` in that order, and apply the rule."""
    arrays: dict[str, Array] = {}
    (name, first), *_ = given.items()
    data = checks.writable(name, first, None, None)
    grad = checked_gradient("grad", grad, data, data.shape)
    for name, value in given.items():
        arrays[name] = checks.writable(name, value, data, data.shape, **arrays, grad=grad)
    _plan_updates([(rule, factors, [[grad, *arrays.values()]])])


def betas_of(name: str, betas: Any) -> tuple[float, float]:
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise ValueError(f"{name} must be a pair of numbers, got {betas!r}")
    return checks.number(f"{name}[0]", betas[0], 0, 1), checks.number(f"{name}[1]", betas[1], 0, 1)


def _in_each_run(function: Callable[..., Array], first: Any, *args: Any) -> Array:
    """The view of the packed factors that `function(first, *args)` gives, where `first` is a run-time number."""
    planner = first.slot.planner
    return planner.held_by(planner.prepare(function, first, *args), (FACTOR_WORDS,), (8,), dtypes.FLOAT64, None)


def packed_adam(
    step: int, lr: float, betas: Any, eps: float, weight_decay: float, decoupled: bool, maximize: bool, rule: Rule
) -> Array:
    """Check the options of `adam_step`, and return the rule's packed factors."""
    options = {
        "lr": checks.number("lr", lr, 0),
        "eps": checks.number("eps", eps, 0),
        "weight_decay": checks.number("weight_decay", weight_decay, 0),
        "maximize": checks.flag("maximize", maximize),
        "decoupled_weight_decay": checks.flag("decoupled_weight_decay", decoupled),
        "betas": betas_of("betas", betas),
    }
    return np.frombuffer(rule.pack(updates.adam_factors(options, checks.integer("step", step, 1))))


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
    On the CPU, `grad` may be bfloat16 or float16 if the others are float32.
    """
    rule, arrays = updates.adam, {"param": param, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    if max_exp_avg_sq is not None:
        rule, arrays["max_exp_avg_sq"] = updates.amsgrad, max_exp_avg_sq
    if isinstance(step, Scalar):
        factors = _in_each_run(packed_adam, step, lr, betas, eps, weight_decay, decoupled_weight_decay, maximize, rule)
    else:
        factors = packed_adam(step, lr, betas, eps, weight_decay, decoupled_weight_decay, maximize, rule)
    _step(rule, factors, grad, **arrays)
    return param


def proximal_factors(alpha: float, l1: float, l2: float) -> Array:
    """The proximal rule's packed factors. As in TensorFlow, any scalars will do."""
    if isinstance(alpha, Scalar):
        return _in_each_run(proximal_factors, alpha, l1, l2)
    factors = {"lr": checks.scalar("alpha", alpha), "l1": checks.scalar("l1", l1), "l2": checks.scalar("l2", l2)}
    return np.frombuffer(updates.proximal.pack(factors))


def apply_proximal_gradient_descent(
    var: Tensor, alpha: float, l1: float, l2: float, grad: Tensor, use_locking: bool = False
) -> Tensor:
    """Set `var = sign(u) * max(abs(u) - alpha * l1, 0) / (1 + alpha * l2)`, where `u = var - alpha * grad`.

    An `l1` that is not positive counts as 0. Calls with `use_locking` on the same memory take turns. Returns `var`.
    On the CPU, `grad` may be bfloat16 or float16 if `var` is float32.
    """
    factors = proximal_factors(alpha, l1, l2)
    with locking.held(var, checks.flag("use_locking", use_locking)):
        _step(updates.proximal, factors, grad, var=var)
    return var
