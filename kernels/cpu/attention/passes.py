"""The planners of attention's two passes. The last axis of each array but the mask is contiguous."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array, DType
from hotloop.kernels.core.dtypes import HALVES, widened
from hotloop.kernels.core.integers import ceil_div
from hotloop.kernels.core.problems import Attention
from hotloop.kernels.core.views import planner_of
from hotloop.kernels.cpu.gemm.microkernel import tile_microkernel
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.sums import sum_to

from .backward import differentiate
from .extents import EXTENT_WORDS, measure_mask
from .few_queries import attend_few
from .forward import attend, merge_splits
from .plan import Plan, Strides, has_few_queries, plan_backward, plan_few_queries, plan_forward
from .scores import formula_routine

_LEAST_MEASURED_KEYS = 32
_DMASK_BYTES = 16 << 20  # the most for the terms of a broadcast mask's gradient, unless one head of keys needs more


def _strides(array: Array | None) -> Strides:
    """An array has four axes, or five with a copy for each split. One of length 1 gets a stride of 0."""
    if array is None:
        return Strides()
    steps = [step if length > 1 else 0 for length, step in zip(array.shape, layout.element_strides(array), strict=True)]
    return Strides(*[0] * (5 - array.ndim), *steps, array.itemsize)


def _bind(p: Plan, q: Array, k: Array, v: Array, mask: Array | None, y: Array) -> None:
    p.q, p.k, p.v, p.mask, p.y = map(_strides, (q, k, v, mask, y))
    p.microkernel = tile_microkernel.address(widened(q.dtype))


def _typed(mask: Array | None, q: Array) -> tuple[Array | None, DType]:
    """The mask, and the dtype of its terms. Without terms that is q's, so that fewer variants are compiled."""
    return mask, q.dtype if mask is None or mask.dtype == bool else mask.dtype


def _extents(p: Plan, q: Array, mask: Array | None) -> Array | None:
    """Plan the measuring of a mask, where that may save more than it costs."""
    if mask is None or p.mask.column != 1 or p.keys < _LEAST_MEASURED_KEYS:
        return None
    panels = ceil_div(p.queries, p.panel) if p.mask.row else 1
    shape = len(mask) if p.mask.batch else 1, p.heads if p.mask.head else 1, panels
    extents = planner_of(q).empty((*shape, EXTENT_WORDS), np.dtype(np.int64))
    p.extents, items = _strides(extents), math.prod(shape)
    work = items * (p.panel if p.mask.row else 1) * ceil_div(p.keys * mask.itemsize, 2)
    dtype = widened(q.dtype) if mask.dtype == bool else mask.dtype
    measure_mask.add_step(dtype, Schedule(items, work=work), p, mask, dtype, extents, *shape[1:])
    return extents


def _numbers(problem: Attention) -> tuple[Any, ...]:
    return problem.scale, problem.dropout, problem.random_key, problem.random_start


def forward(problem: Attention, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array) -> None:
    """Set y and the dense `logsumexp`. The mask has the shape of all scores, with any strides."""
    itemsize = logsumexp.itemsize
    kernel, plan = (attend_few, plan_few_queries) if has_few_queries(problem, itemsize) else (attend, plan_forward)
    p, tables, schedule = plan(problem, itemsize)
    if problem.score is not None:
        p.formula = formula_routine(problem.score.source, False).address(logsumexp.dtype)
    results: tuple[Any, ...] = y, logsumexp, None
    if p.key_splits > 1:
        results = tuple(layout.empty((p.key_splits, *like.shape), logsumexp) for like in (y, logsumexp, logsumexp))
    _bind(p, q, k, v, mask, results[0])
    masks = _typed(mask, q) if kernel is attend_few else (*_typed(mask, q), _extents(p, q, mask))
    kernel.add_step(q.dtype, schedule, p, tables, q, k, v, *masks, *results, logsumexp.size, *_numbers(problem))
    if p.key_splits > 1:
        items, work = (
            problem.batch * p.heads * ceil_div(p.queries, p.query_block),
            results[0].nbytes // VECTOR_BYTES * 4,
        )
        schedule = Schedule(items, scratch_bytes=p.key_splits * itemsize, work=work)
        merge_splits.add_step(q.dtype, schedule, p, *results, logsumexp.size, y, _strides(y), logsumexp)


def _unrounded(gradient: Array) -> Array:
    """An array to add terms to: the gradient itself, or one of float32 in the place of one of 16 bits."""
    if gradient.dtype == widened(gradient.dtype):
        return gradient
    return layout.empty(gradient.shape, layout.widened(gradient), layout.last_axis_fastest(gradient))


def _written(gradient: Array | None, splits: int, is_added_to: bool) -> Array | None:
    """What the kernel writes for a gradient: a copy for each split, sums that it adds to, or the gradient itself."""
    if gradient is None:
        return None
    if splits > 1:
        return layout.empty((splits, *gradient.shape), layout.widened(gradient))
    return _unrounded(gradient) if is_added_to else gradient


def _sum_into(terms: Array, dest: Array, add: bool) -> None:
    if terms.shape != dest.shape:
        shape = (1,) * (terms.ndim - dest.ndim) + dest.shape
        terms = sum_to(terms, shape, layout.row_major(terms.ndim)).reshape(dest.shape)
    layout.copy(terms, dest, add=add)


def _backward_of_heads(
    problem: Attention, first_head: int, first_score: int, inputs: list[Any], gradients: list[Any], adds_dmask: bool
) -> None:
    """One launch, for the heads that the arrays have. A gradient with several owners is the sum of their copies."""
    dy, q, k, v, mask, y, logsumexp = inputs
    dq, dk, dv, dmask = gradients
    p, b, tables, schedule = plan_backward(problem, logsumexp.itemsize, q.dtype in HALVES)
    p.first_head, p.first_score = first_head, first_score
    if problem.score is not None:
        p.formula = formula_routine(problem.score.with_slope, True).address(logsumexp.dtype)
    _bind(p, q, k, v, mask, y)
    extents = _extents(p, q, mask)
    written: list[Any] = [
        _written(dq, p.key_splits, b.parts > 1 or p.keys > p.kept_blocks * p.key_block),
        *(_written(gradient, b.query_splits, b.parts > 1) for gradient in (dk, dv)),
        dmask,
    ]
    if dmask is not None:
        b.sums_queries = dmask.shape[2] < p.queries
        shape = problem.batch, p.heads, ceil_div(p.queries, p.query_block) if b.sums_queries else p.queries, p.keys
        if dmask.shape != shape or adds_dmask:
            written[3] = layout.empty(shape, logsumexp)
        elif b.sums_queries:
            written[3] = _unrounded(dmask)
        if b.sums_queries or p.causal or extents is not None:
            written[3].fill(0)
    b.dy, b.dq, b.dk, b.dv, b.dmask = map(_strides, (dy, *written))
    operands = dy, q, k, v, *_typed(mask, q), y, logsumexp
    differentiate.add_step(q.dtype, schedule, p, b, tables, *operands, extents, *written, *_numbers(problem))
    for copies, gradient in zip(written, gradients, strict=True):
        if copies is not None and copies is not gradient:
            _sum_into(copies, gradient, adds_dmask and gradient is dmask)


def _launches(problem: Attention, dmask: Array | None) -> Iterator[tuple[range, range]]:
    """The sequences and the heads of keys of each launch: all at once, unless dmask's terms would take much memory."""
    batch, groups = problem.batch, problem.groups
    if dmask is not None and dmask.shape[:2] != (batch, problem.heads):
        head_bytes = dmask[0, 0].size * widened(dmask.dtype).itemsize
        fitting = max(_DMASK_BYTES // (problem.heads // groups * head_bytes), 1)
        batch, groups = max(fitting // groups, 1), min(fitting, groups)
    for n, g in itertools.product(range(0, problem.batch, batch), range(0, problem.groups, groups)):
        yield range(n, min(n + batch, problem.batch)), range(g, min(g + groups, problem.groups))


def backward(
    problem: Attention, dy: Array, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array,
    dq: Array | None, dk: Array | None, dv: Array | None, dmask: Array | None,
) -> None:  # fmt: skip
    """Set the gradients that are given. dmask is dense, and is summed over its axes of length 1.

    Beside operands of 16 bits, a gradient may be float32.
    """
    group, launches = problem.heads // problem.groups, list(_launches(problem, dmask))
    dmask_sums = _unrounded(dmask) if dmask is not None and len(launches) > 1 else dmask
    for sequences, groups in launches:
        n, g = slice(sequences.start, sequences.stop), slice(groups.start, groups.stop)
        h = slice(groups.start * group, groups.stop * group)
        arrays = zip((dy, q, k, v, mask, y, logsumexp, dq, dk, dv), (h, h, g, g, h, h, h, h, g, g), strict=True)
        parts = [None if array is None else array[n, heads] for array, heads in arrays]
        dmask_part, adds = None, False
        if dmask_sums is not None:
            by_sequence, by_head = dmask_sums.shape[0] > 1, dmask_sums.shape[1] > 1
            dmask_part = dmask_sums[n if by_sequence else slice(None), h if by_head else slice(None)]
            adds = (n.start > 0 and not by_sequence) or (h.start > 0 and not by_head)
        launch = problem._replace(batch=len(sequences), heads=len(groups) * group, groups=len(groups))
        first_score = (n.start * problem.heads + h.start) * problem.queries * problem.keys % 2**32
        _backward_of_heads(launch, h.start, first_score, parts[:7], [*parts[7:], dmask_part], adds)
    if dmask_sums is not None:
        layout.write_back(dmask_sums, dmask)
