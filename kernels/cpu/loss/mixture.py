"""The negative log-likelihood of a mixture of isotropic Gaussians (Bishop, "Mixture density networks", 1994).

A row of predictions holds the M components' logits, their M log standard deviations, and their M means of L values.
This kernel takes a row through all steps at once, which is several times as fast as the GPU's three row formulas.
"""

import math

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.cpu.copying import fill
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div, clip, round_up
from hotloop.kernels.cpu.jit.memory import Ptr, address_of
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel, Schedule
from hotloop.kernels.cpu.simd.vector import (
    at_least,
    fma,
    keep_first,
    lane_max,
    lane_sum,
    lanes,
    load,
    load_first,
    splat,
    store,
    store_first,
)
from hotloop.kernels.cpu.simd.vmath import exp, log
from hotloop.kernels.cpu.tuning import STREAM_BYTES

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2


@inline
def _softmax_in_place(x: Ptr, count: int) -> tuple[float, float]:
    """Replaces x by multiples of its softmax. Returns their sum, and log(sum(exp(x)))."""
    best, norm = splat(x, -math.inf), 0.0
    for i in range(0, count, lanes(x)):
        best = at_least(best, keep_first(load_first(x + i, count - i), count - i, -math.inf))
    top = lane_max(best)
    for i in range(0, count, lanes(x)):
        terms = keep_first(exp(load_first(x + i, count - i) - top), count - i, 0.0)
        store_first(x + i, terms, count - i)
        norm += lane_sum(terms)
    return norm, top + 0.0 + lane_max(log(splat(x, norm)))


@Kernel
def likelihood(
    item: Item, rows: int, block: int, parts: int, width: int, predictions: Ptr, labels: Ptr, losses: Ptr,
    upstream: Ptr, da: Ptr, dy: Ptr,
) -> None:  # fmt: skip
    """An item is a `block` of rows. A zero in `upstream` hides anything. The last four pointers may be null."""
    n, step = parts * (width + 2), lanes(labels)
    prior, joint = item.scratch, item.scratch + parts
    distances, precisions = item.scratch + 2 * parts, item.scratch + 3 * parts
    pulls = item.scratch + 4 * parts  # the sums that become a row of dy
    for row in range(item.number * block, min((item.number + 1) * block, rows)):
        a, y = predictions + row * n, labels + row * width
        means = a + 2 * parts
        for m in range(parts):
            total = splat(a, 0.0)
            for i in range(0, width, step):
                error = load_first(means + (m * width + i), width - i) - load_first(y + i, width - i)
                total = fma(error, error, total)
            distances[m] = lane_sum(total)
        for m in range(0, parts, step):
            k = parts - m
            logit, log_deviation = load_first(a + m, k), load_first(a + (parts + m), k)
            precision = exp(log_deviation * -2.0)
            distance = load_first(distances + m, k) * precision
            store_first(prior + m, logit, k)
            store_first(joint + m, logit - (log_deviation + _LOG_ROOT_2PI) * width - distance * 0.5, k)
            store_first(distances + m, distance, k)
            store_first(precisions + m, precision, k)
        prior_norm, log_prior = _softmax_in_place(prior, parts)
        joint_norm, log_joint = _softmax_in_place(joint, parts)
        if address_of(losses):
            losses[row] = log_prior - log_joint
        if address_of(dy):
            fill(dy + row * width, width, 0.0)
            fill(pulls, round_up(width, step), 0.0)
        if address_of(da):
            fill(da + row * n, n, 0.0)
        if not address_of(upstream) or upstream[row] == 0:
            continue
        for m in range(parts):
            share = upstream[row] * joint[m] / joint_norm  # the component's posterior probability
            if address_of(da):
                da[row * n + m] = upstream[row] * prior[m] / prior_norm - share
            if share == 0:  # the component's distance or precision may have overflowed
                continue
            if address_of(da):
                da[row * n + parts + m] = share * (width - distances[m])
            for i in range(0, width, step):
                k = width - i
                pull = (load_first(means + (m * width + i), k) - load_first(y + i, k)) * (share * precisions[m])
                if address_of(da):
                    store_first(da + (row * n + 2 * parts + m * width + i), pull, k)
                if address_of(dy):
                    store(pulls + i, load(pulls + i) - pull)
        for i in range(0, width if address_of(dy) else 0, step):
            store_first(dy + (row * width + i), load(pulls + i), width - i)


def mixture_density(
    a: Array, y: Array, losses: Array | None, upstream: Array | None, da: Array | None, dy: Array | None
) -> None:
    """Set the row-major `losses`, or the gradients times `upstream`. The others are dense matrices, with four axes."""
    itemsize = layout.widened(a).itemsize
    rows, width, row_bytes = len(a), y.shape[2], a.shape[2] * itemsize
    parts, block = a.shape[2] // (width + 2), clip(STREAM_BYTES // 4 // row_bytes, 1, 128)
    work = rows * (ceil_div(row_bytes, VECTOR_BYTES) + 2) * 24
    schedule = Schedule(ceil_div(rows, block), scratch_bytes=(4 * parts + width) * itemsize + VECTOR_BYTES, work=work)
    gradients = (a.dtype if gradient is None else gradient for gradient in (da, dy))
    likelihood.add_step(a.dtype, schedule, rows, block, parts, width, a, y, losses, upstream, *gradients)
