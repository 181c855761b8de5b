"""The choice of an algorithm for one pass of a convolution, with that algorithm's plan.

It sees only integers and can be compiled, so Python and the exported C library share it. It depends neither on timings
nor on the number of threads, so results repeat.
"""

from hotloop.kernels.core import geometry
from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS
from hotloop.kernels.cpu.gemm import blocking
from hotloop.kernels.cpu.jit.compiler import SizingRoutine, inline
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Struct, struct
from hotloop.kernels.cpu.tuning import TILE_BYTES
from hotloop.kernels.cpu.window import Strides, Window

from .depthwise import plan as depthwise_plan
from .direct import plan as direct_plan
from .direct.plan import is_pointwise
from .winograd import plan as winograd_plan
from .winograd.choice import plan_winograd
from .winograd.sequence_plan import plan_sequences

REFUSED, DIRECT, DEPTHWISE, WINOGRAD, GEMM = range(5)  # what `choose` returns
AUTO, NEVER_WINOGRAD, ALWAYS_WINOGRAD = range(3)  # what the caller asks for

# A 1 x 1 convolution of channels-first arrays is `w @ image` for each image, which needs nothing to be transposed.
_FEWEST_PIXELS = 32  # they are the GEMM's columns
_FEWEST_FOR_TRANSPOSING = 128  # for each image, the data gradient copies the weights
_LEAST_WORK = 1 << 23  # of an image's share of the weight gradient, which is a launch by itself
# Channels-last, the direct weight gradient ends by transposing its sums, which a GEMM need not do. But the
# GEMM's columns are the inputs: if these leave its panels partly empty, it wins only with few pixels and many weights.
_MOST_PIXELS, _FEWEST_WEIGHTS = 1024, 1 << 14

_winograd_is_possible = inline(geometry.winograd_is_possible)


@struct
class Choice(Struct):
    # Given.
    request: int
    bias_only: int  # whether a weight gradient is to leave out the weights
    direct: direct_plan.Plan  # with its given fields. It is always finished, since the other plans start from it
    # Derived, for the algorithm that is chosen.
    depthwise: depthwise_plan.Plan
    winograd: winograd_plan.Plan
    gemm: blocking.Plan  # for the whole batch; or for the weight gradient, for one image
    bias_gemm: blocking.Plan  # a row of ones times one image of dy


@inline
def _has_contiguous_planes(v: Window, s: Strides) -> bool:
    rows = (v.w.size == 1 or s.w == 1) and (v.h.size == 1 or s.h == v.w.size)
    return rows and (v.d.size == 1 or s.d == v.h.size * v.w.size)


@inline
def _suits_gemm(q: direct_plan.Plan, pixels: int) -> bool:
    v = q.window
    if q.groups > 1 or min(q.inputs, q.outputs) < 2:
        return False
    if not (is_pointwise(v.d) and is_pointwise(v.h) and is_pointwise(v.w)):
        return False
    if q.kind == BACKWARD_WEIGHTS and q.source.c == 1 and q.dest.c == 1 and v.batch * pixels == v.w.size > 1:
        fills_panels = 4 * round_up(q.inputs * q.itemsize, TILE_BYTES) <= 5 * q.inputs * q.itemsize
        return q.weights.c == 1 and (
            fills_panels or (pixels <= _MOST_PIXELS and q.inputs * q.outputs >= _FEWEST_WEIGHTS)
        )
    if not (_has_contiguous_planes(v, q.source) and _has_contiguous_planes(v, q.dest)):
        return False
    if q.kind == BACKWARD_WEIGHTS and (q.weights.c != 1 or pixels * q.inputs * q.outputs < _LEAST_WORK):
        return False
    return pixels >= (_FEWEST_FOR_TRANSPOSING if q.kind == BACKWARD_DATA else _FEWEST_PIXELS)


@inline
def _plan_gemms(choice: Choice, pixels: int) -> None:
    q, p, sums = choice.direct, choice.gemm, choice.bias_gemm
    p.itemsize, p.m = q.itemsize, q.outputs
    if q.kind == BACKWARD_WEIGHTS:  # dw = dy @ x.T, and dbias = ones @ dy.T
        p.batch, p.n, p.k = 1, q.inputs, pixels
        x_step, dy_step = (q.source.w, q.dest.w) if q.window.w.size > 1 else (1, 1)
        p.a_row, p.a_column, p.b_row, p.b_column, p.c_row = q.dest.c, dy_step, x_step, q.source.c, q.weights.n
        p.narrow_a, p.narrow_b, p.narrow_c = q.narrow_dest, q.narrow_source, q.narrow_weights
        sums.itemsize, sums.batch, sums.m, sums.n, sums.k = q.itemsize, 1, 1, q.outputs, pixels
        sums.b_row, sums.b_column, sums.narrow_b = dy_step, q.dest.c, q.narrow_dest
        blocking.plan_gemm(sums)
    else:  # dest = w @ source
        p.batch, p.n, p.k, p.bias_by_row = q.window.batch, pixels, q.inputs, 1
        p.a_row, p.a_column, p.b_row, p.b_column, p.c_row = q.weights.n, q.weights.c, q.source.c, 1, q.dest.c
        p.narrow_a, p.narrow_b, p.narrow_c = q.narrow_weights, q.narrow_source, q.narrow_dest
    blocking.plan_gemm(p)


def _choose(choice: Choice) -> int:
    """Fill in the derived fields of a choice that is otherwise zero, and return the algorithm."""
    q, v = choice.direct, choice.direct.window
    if direct_plan.plan_direct(q) != direct_plan.OK:
        return REFUSED
    pixels = v.d.size * v.h.size * v.w.size
    if not choice.bias_only and _suits_gemm(q, pixels):
        _plan_gemms(choice, pixels)
        return GEMM
    request = NEVER_WINOGRAD if choice.bias_only else choice.request
    if request != ALWAYS_WINOGRAD and depthwise_plan.suits_depthwise(q):
        choice.depthwise.direct = q
        depthwise_plan.plan_depthwise(choice.depthwise)
        return DEPTHWISE
    if request != NEVER_WINOGRAD and _winograd_is_possible((v.d, v.h, v.w)):
        choice.winograd.direct = q
        choice.winograd.forced = request == ALWAYS_WINOGRAD
        if plan_sequences(choice.winograd) if q.taps == v.w.taps else plan_winograd(choice.winograd):
            return WINOGRAD
    return DIRECT


choose = SizingRoutine(_choose)
