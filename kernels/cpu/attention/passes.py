"""The planners of attention's two passes. The last axis of each array but the mask is contiguous."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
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
    return Strides(*[0] * (5 - array.ndim), *steps)


def _bind(p: Plan, q: Array, k: Array, v: Array, mask: Array | None, y: Array) -> None:
    p.q, p.k, p.v, p.mask, p.y = map(_strides, (q, k, v, mask, y))
    p.microkernel, p.mask_itemsize = tile_microkernel.address(q.dtype), 0 if mask is None else mask.itemsize


def _extents(p: Plan, q: Array, mask: Array | None) -> Array | None:
    """Plan the measuring of a mask, where that may save more than it costs."""
    if mask is None or p.mask.column != 1 or p.keys < _LEAST_MEASURED_KEYS:
        return None
    panels = ceil_div(p.queries, p.panel) if p.mask.row else 1
    shape = len(mask) if p.mask.batch else 1, p.heads if p.mask.head else 1, panels
    extents = planner_of(q).empty((*shape, EXTENT_WORDS), np.dtype(np.int64))
    p.extents, items = _strides(extents), math.prod(shape)
    work = items * (p.panel if p.mask.row else 1) * ceil_div(p.keys * mask.itemsize, 2)
    measure_mask.add_step(q.dtype, Schedule(items, work=work), p, mask, extents, *shape[1:])
    return extents


def _numbers(problem: Attention) -> tuple[Any, ...]:
    return problem.scale, problem.dropout, problem.random_key, problem.random_start


def forward(problem: Attention, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array) -> None:
    """Set y and the dense `logsumexp`. The mask has the shape of all scores, with any strides."""
    kernel, plan = (attend_few, plan_few_queries) if has_few_queries(problem, q.itemsize) else (attend, plan_forward)
    p, tables, schedule = plan(problem, q.itemsize)
    if problem.score is not None:
        p.formula = formula_routine(problem.score.source, False).address(q.dtype)
    results: tuple[Any, ...] = y, logsumexp, None
    if p.key_splits > 1:
        results = tuple(layout.empty((p.key_splits, *like.shape), q) for like in (y, logsumexp, logsumexp))
    _bind(p, q, k, v, mask, results[0])
    masks = (mask,) if kernel is attend_few else (mask, _extents(p, q, mask))
    kernel.add_step(q.dtype, schedule, p, tables, q, k, v, *masks, *results, logsumexp.size, *_numbers(problem))
    if p.key_splits > 1:
        items, work = (
            problem.batch * p.heads * ceil_div(p.queries, p.query_block),
            results[0].nbytes // VECTOR_BYTES * 4,
        )
        schedule = Schedule(items, scratch_bytes=p.key_splits * q.itemsize, work=work)
        merge_splits.add_step(q.dtype, schedule, p, *results, logsumexp.size, y, _strides(y), logsumexp)


def _copies(gradient: Array | None, splits: int) -> Array | None:
    return gradient if gradient is None or splits == 1 else layout.empty((splits, *gradient.shape), gradient)


def _sum_into(terms: Array, dest: Array, add: bool) -> None:
    shape = (1,) * (terms.ndim - dest.ndim) + dest.shape
    layout.copy(sum_to(terms, shape, layout.row_major(terms.ndim)).reshape(dest.shape), dest, add=add)


def _backward_of_heads(
    problem: Attention, first_head: int, first_score: int, inputs: list[Any], gradients: list[Any], adds_dmask: bool
) -> None:
    """One launch, for the heads that the arrays have. A gradient with several owners is the sum of their copies."""
    dy, q, k, v, mask, y, _ = inputs
    dq, dk, dv, dmask = gradients
    p, b, tables, schedule = plan_backward(problem, q.itemsize)
    p.first_head, p.first_score = first_head, first_score
    if problem.score is not None:
        p.formula = formula_routine(problem.score.with_slope, True).address(q.dtype)
    _bind(p, q, k, v, mask, y)
    extents = _extents(p, q, mask)
    written = [_copies(dq, p.key_splits), _copies(dk, b.query_splits), _copies(dv, b.query_splits), dmask]
    if dmask is not None:
        b.sums_queries = dmask.shape[2] < p.queries
        shape = problem.batch, p.heads, ceil_div(p.queries, p.query_block) if b.sums_queries else p.queries, p.keys
        terms = written[3] = dmask if dmask.shape == shape and not adds_dmask else layout.empty(shape, q)
        if b.sums_queries or p.causal or extents is not None:
            terms.fill(0)
    b.dy, b.dq, b.dk, b.dv, b.dmask = map(_strides, (dy, *written))
    differentiate.add_step(q.dtype, schedule, p, b, tables, *inputs, extents, *written, *_numbers(problem))
    for copies, gradient in zip(written, gradients, strict=True):
        if copies is not None and copies is not gradient:
            _sum_into(copies, gradient, adds_dmask and gradient is dmask)


def _launches(problem: Attention, dmask: Array | None) -> Iterator[tuple[range, range]]:
    """The sequences and the heads of keys of each launch: all at once, unless dmask's terms would take much memory."""
    batch, groups = problem.batch, problem.groups
    if dmask is not None and dmask.shape[:2] != (batch, problem.heads):
        fitting = max(_DMASK_BYTES // (problem.heads // groups * dmask[0, 0].nbytes), 1)
        batch, groups = max(fitting // groups, 1), min(fitting, groups)
    for n, g in itertools.product(range(0, problem.batch, batch), range(0, problem.groups, groups)):
        yield range(n, min(n + batch, problem.batch)), range(g, min(g + groups, problem.groups))


def backward(
    problem: Attention, dy: Array, q: Array, k: Array, v: Array, mask: Array | None, y: Array, logsumexp: Array,
    dq: Array | None, dk: Array | None, dv: Array | None, dmask: Array | None,
) -> None:  # fmt: skip
    """Set the gradients that are given. dmask is dense, and is summed over its axes of length 1."""
    group = problem.heads // problem.groups
    for sequences, groups in _launches(problem, dmask):
        n, g = slice(sequences.start, sequences.stop), slice(groups.start, groups.stop)
        h = slice(groups.start * group, groups.stop * group)
        arrays = zip((dy, q, k, v, mask, y, logsumexp, dq, dk, dv), (h, h, g, g, h, h, h, h, g, g), strict=True)
        parts = [None if array is None else array[n, heads] for array, heads in arrays]
        dmask_part, adds = None, False
        if dmask is not None:
            by_sequence, by_head = dmask.shape[0] > 1, dmask.shape[1] > 1
            dmask_part = dmask[n if by_sequence else slice(None), h if by_head else slice(None)]
            adds = (n.start > 0 and not by_sequence) or (h.start > 0 and not by_head)
        launch = problem._replace(batch=len(sequences), heads=len(groups) * group, groups=len(groups))
        first_score = (n.start * problem.heads + h.start) * problem.queries * problem.keys % 2**32
        _backward_of_heads(launch, h.start, first_score, parts[:7], [*parts[7:], dmask_part], adds)
