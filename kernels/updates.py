"""Optimiser steps, which change their arrays in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import checks, layout
from .checks import Array, DType, Tensor
from .cpu import adam as cpu
from .cpu.memory import data_address


class AdamOptions(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled_weight_decay: bool
    maximize: bool


def adam_options(
    lr: float, betas: Sequence[float], eps: float, weight_decay: float, decoupled_weight_decay: bool, maximize: bool
) -> AdamOptions:
    """The options, checked."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ValueError(f"betas must be a pair of numbers, got {betas!r}")
    return AdamOptions(
        checks.number("lr", lr, 0),
        checks.number("betas[0]", betas[0], 0, 1),
        checks.number("betas[1]", betas[1], 0, 1),
        checks.number("eps", eps, 0),
        checks.number("weight_decay", weight_decay, 0),
        bool(decoupled_weight_decay),
        bool(maximize),
    )


class AdamTensor(NamedTuple):
    """Checked arrays of one shape and dtype."""

    param: Array
    grad: Array
    exp_avg: Array
    exp_avg_sq: Array
    max_exp_avg_sq: Array | None
    step: int
    options: AdamOptions


def adam_steps(tensors: Sequence[AdamTensor]) -> None:
    """Step all tensors, in one launch for each dtype. The caller has checked the arrays."""
    tables: dict[DType, list[tuple[int, ...]]] = {}
    factors: dict[tuple[Any, ...], int] = {}
    staged: list[tuple[Array, Array | None]] = []  # dense copies, and where each goes back to
    for param, grad, first, second, peak, step, options in tensors:
        if param.size == 0:
            continue
        order, addresses = layout.order_of(param), []
        for index, array in enumerate((param, grad, first, second, peak)):
            if array is not None and not layout.is_dense(array, order):
                staged.append((layout.dense(array, order), None if index == 1 else array))
                array = staged[-1][0]
            addresses.append(0 if array is None else data_address(array))
        table = tables.setdefault(param.dtype, [])
        end = param.size + (table[-1][0] if table else 0)
        table.append((end, factors.setdefault((step, *options), len(factors)), *addresses))
    rows = np.array([cpu.factors(*key) for key in factors], np.float64)
    for dtype, table in tables.items():
        schedule = layout.stream(table[-1][0] * dtype.itemsize, 24)
        cpu.adam.launch(dtype, schedule, np.array(table, np.int64), len(table), rows)
    for copy, original in staged:
        if original is not None:
            layout.copy(copy, original)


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
) -> Array:
    """Take Adam's `step`-th step, counted from 1, as `torch.optim.Adam` does. Returns `param`.

    `param` and the two moments, which start as zeros, change in place. Giving `max_exp_avg_sq` selects AMSGrad.
    """
    options = adam_options(lr, betas, eps, weight_decay, decoupled_weight_decay, maximize)
    param = checks.writable("param", param, None, None)
    like = param.dtype, param.shape
    grad = checks.real("grad", grad, *like)
    checks.writable("param", param, *like, grad=grad)
    exp_avg = checks.writable("exp_avg", exp_avg, *like, param=param, grad=grad)
    exp_avg_sq = checks.writable("exp_avg_sq", exp_avg_sq, *like, param=param, grad=grad, exp_avg=exp_avg)
    if max_exp_avg_sq is not None:
        others = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        max_exp_avg_sq = checks.writable("max_exp_avg_sq", max_exp_avg_sq, *like, **others)
    adam_steps([AdamTensor(param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq, checks.integer("step", step, 1), options)])
    return param
