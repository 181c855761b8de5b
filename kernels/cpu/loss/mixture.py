"""The negative log-likelihood of a mixture of isotropic Gaussians (Bishop, "Mixture density networks", 1994).

A row of predictions holds the M components' logits, their M log standard deviations, and their M means of L values.
"""

import math

from hotloop.kernels.cpu.copying import fill
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.memory import Ptr, address_of
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import fma, lane_max, lane_sum, lanes, load_first, splat, store_first
from hotloop.kernels.cpu.simd.vmath import exp, log
from hotloop.kernels.cpu.softmax import Plan, exponentials, largest, rows_of

_LOG_ROOT_2PI = math.log(2 * math.pi) / 2
SCRATCH_ROWS = 4  # of M values each


@inline
def _softmax_in_place(x: Ptr, count: int) -> tuple[float, float]:
    """Replaces x by multiples of its softmax. Returns their sum, and log(sum(exp(x)))."""
    top = largest(x, count)
    norm = exponentials(x, count, top, x)
    return norm, top + 0.0 + lane_max(log(splat(x, norm)))


@Kernel
def mixture_density(
    item: Item, p: Plan, predictions: Ptr, labels: Ptr, width: int, losses: Ptr, upstream: Ptr, da: Ptr, dy: Ptr
) -> None:
    """Sets `losses`, and the gradients times `upstream`, where a zero hides anything. Any of these may be null."""
    first, stop = rows_of(p, item)
    n, step, parts = p.classes, lanes(labels), p.classes // (width + 2)
    prior, joint = item.scratch, item.scratch + parts
    distances, precisions = item.scratch + 2 * parts, item.scratch + 3 * parts
    for row in range(first, stop):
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
                    store_first(dy + (row * width + i), load_first(dy + (row * width + i), k) - pull, k)
