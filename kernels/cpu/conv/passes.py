"""The three passes of a checked convolution: `select` chooses and plans an algorithm, and its launches become steps.

`interop/c/conv.c` makes the same launches.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import dtypes, layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.integers import ceil_div, even_size
from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Convolution
from hotloop.kernels.core.strides import dense_strides
from hotloop.kernels.core.views import Scalar, as_array
from hotloop.kernels.cpu import copying
from hotloop.kernels.cpu.epilogue import epilogue_table
from hotloop.kernels.cpu.gemm import blocked, blocking, prepacked
from hotloop.kernels.cpu.gemm.microkernel import tile_microkernel
from hotloop.kernels.cpu.gemm.thin import thin_microkernel
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE
from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule
from hotloop.kernels.cpu.tuning import BLOCK_BYTES, CONV_TEMPORARY_BYTES
from hotloop.kernels.cpu.window import strides_of, window_of
from hotloop.kernels.formulas.epilogue import Epilogue

from . import select
from .chain.planner import fuse_chain as fuse_chain
from .depthwise import data as depthwise_data
from .depthwise import weights as depthwise_weights
from .direct import data as direct_data
from .direct import plan as direct_plan
from .direct import weights as direct_weights
from .winograd import data as winograd_data
from .winograd import matrices, screening, sequences
from .winograd import plan as winograd_plan
from .winograd import weights as winograd_weights
from .winograd.choice import possible_tilings

_REQUESTS = {"auto": select.AUTO, "direct": select.NEVER_WINOGRAD, "winograd": select.ALWAYS_WINOGRAD}
# With so many pixels, a snapshot keeps no large direct form beside Winograd's: the rare call that needs one packs it.
_PIXELS_THAT_HIDE_PACKING = 1024


class _Layout(NamedTuple):
    """All that the choice of an algorithm reads of an array."""

    strides: Shape
    dtype: DType


def choose(
    kind: int, g: Convolution, source: Array | _Layout, dest: Array | _Layout, w: Array | _Layout | None, add: bool
) -> tuple[int, select.Choice]:
    """The algorithm and the plans of one pass. Arrays of float32 and of 16 bits may be mixed."""
    real = dtypes.widened(source.dtype)
    arrays = source, dest, _Layout((0, 0), real) if w is None else w
    *images, weights = (strides_of(array.strides, array.dtype.itemsize) for array in arrays)
    narrow = [0 if array.dtype == real else array.dtype.itemsize for array in arrays]
    per_group = g.filters // g.groups * weights.n
    if kind == BACKWARD_DATA:
        weights.n, weights.c = weights.c, weights.n
    problem = kind, real.itemsize, window_of(g.batch, g.channels, g.axes), g.filters, g.groups
    direct = direct_plan.Plan(*problem, *images, weights, per_group, bool(add), *narrow)
    algorithm = select.choose(ANY_DTYPE, choice := select.Choice(_REQUESTS[g.algorithm], w is None, direct))
    if algorithm == select.REFUSED:  # all other errors have been refused by name
        raise ValueError(f"x and w must give a convolution of at most 2**56 steps, got one with outputs {g.y_shape}")
    return algorithm, choice


def _tilings(plan: winograd_plan.Plan) -> tuple[tuple[int, int, int, int], ...]:
    """For each axis, what identifies its transforms."""
    v = plan.direct.window
    return tuple((t.m, t.taps, axis.stride, t.shift) for t, axis in ((plan.d, v.d), (plan.h, v.h), (plan.w, v.w)))


def _transforms(plan: winograd_plan.Plan, dtype: DType) -> Array:
    """The addresses of each axis's three transforms. The kernels skip a depth axis that has one tap.

    The 1-D kernel has only the last axis, and reverses the taps itself for the data gradient.
    """
    skipped = [(0, 0, 0)] * (2 if plan.segments else plan.d.taps == 1)
    kind = FORWARD if plan.segments else plan.direct.kind
    used = [matrices.pass_addresses(kind, *tiling, dtype) for tiling in _tilings(plan)[len(skipped) :]]
    return np.array(skipped + used, np.int64)


def convolve(
    kind: int, g: Convolution, source: Array, w: Array, snapshot: Scalar | None, dest: Array, bias: Array | None,
    epilogue: Epilogue | None, add: bool,
) -> None:  # fmt: skip
    """Set `dest`, or add to it, from the forward pass or the data gradient of a batch that is not empty."""
    if epilogue is not None and epilogue.needs_buffer(dest, add, axes=(1,)):
        buffer = layout.empty(dest.shape, layout.widened(dest) if add else dest, layout.image_order(dest))
        convolve(kind, g, source, w, snapshot, buffer, bias, epilogue, False)
        layout.copy(buffer, dest, add=add)
        return
    algorithm, choice = choose(kind, g, source, dest, w, add)
    direct, dtype, bias = choice.direct, dtypes.widened(w.dtype), layout.wide_copy(bias)
    if algorithm == select.GEMM:
        starts = np.outer(np.arange(g.batch, dtype=np.int64), (0, direct.source.n, direct.dest.n))
        arrays = w, source, bias, dest, starts, bool(add), epilogue_table(epilogue, dest, row_axis=1), None
        return blocked.matmul.add_step(
            dtype, choice.gemm.schedule, choice.gemm, tile_microkernel.address(dtype), *arrays, source.dtype
        )

    def add_step(kernel: Kernel, schedule: Schedule, form: tuple[Any, ...] | None, *args: Any) -> None:
        """Add a kernel whose phase 0 packs the weights. A snapshot keeps them under `form`, if there is one."""
        kept = snapshot if form else None
        prepacked.add_step(kept, w, (kind, g.groups, form), schedule.shared_bytes, kernel, schedule, *args)

    operands, selection_map = (source, w, bias, dest, epilogue_table(epilogue, dest, column_axis=1)), None
    if algorithm == select.DEPTHWISE:
        return add_step(depthwise_data.convolve, choice.depthwise.schedule, ("depthwise",), choice.depthwise, *operands)
    direct_args = direct, (thin_microkernel if direct.thin else tile_microkernel).address(dtype)
    direct_form = "direct", *[(axis.stride, axis.dilation) for axis in g.axes if kind == BACKWARD_DATA]
    keeps_direct = True
    if algorithm == select.WINOGRAD:  # the direct kernel then computes only the pixels that the guard has selected
        plan = choice.winograd
        selection_map = layout.empty((ceil_div(plan.selection_bytes, dest.itemsize),), dest)
        add_step(screening.screen, plan.screening, ("screening",), plan, selection_map, source, w)
        args = plan, tile_microkernel.address(dtype), _transforms(plan, dtype), selection_map, *operands
        if plan.shares_source:  # it transforms the weights as it goes, from the direct kernel's form if that is kept
            panels = None
            if snapshot is not None and kind == FORWARD and not direct.thin:
                packing = direct_data.convolve, direct.schedule, *direct_args, None, *operands
                form = kind, g.groups, direct_form
                panels = prepacked.packed_panels(snapshot, w, form, direct.schedule.shared_bytes, *packing)
                args = tuple(w.dtype if arg is w else arg for arg in args)  # type: ignore[assignment]
            winograd_data.convolve.add_step(dtype, plan.schedule, *args, panels)
        else:
            kernel = sequences.convolve if plan.segments else winograd_data.convolve
            add_step(kernel, plan.schedule, ("winograd", _tilings(plan)), *args)
            keeps_direct = (
                dest.size < _PIXELS_THAT_HIDE_PACKING * dest.shape[1] or w.size * dtype.itemsize < BLOCK_BYTES
            )
    kept_form = direct_form if keeps_direct else None
    add_step(direct_data.convolve, direct.schedule, kept_form, *direct_args, selection_map, *operands)


def weight_gradient(g: Convolution, dy: Array, x: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
    """Set, or add to, dw; and set dbias, which is contiguous and not narrow.

    One of them may be None. The batch is not empty.
    """
    algorithm, choice = choose(BACKWARD_WEIGHTS, g, x, dy, dw, add)
    dtype, arrays = dtypes.widened(x.dtype), (x, dy, x.dtype if dw is None else dw, dbias)
    if algorithm == select.DEPTHWISE:
        return depthwise_weights.weight_gradient.add_step(dtype, choice.depthwise.schedule, choice.depthwise, *arrays)
    microkernel = tile_microkernel.address(dtype)
    if algorithm == select.WINOGRAD:
        plan = choice.winograd
        transforms = _transforms(plan, dtype)
        winograd_weights.weight_gradient.add_step(dtype, plan.schedule, plan, microkernel, transforms, *arrays)
    elif algorithm == select.DIRECT:
        direct_weights.weight_gradient.add_step(dtype, choice.direct.schedule, choice.direct, microkernel, *arrays)
    elif dw is not None and dw.dtype != dtype and choice.direct.window.batch > 1:  # each image's GEMM adds to the sums
        sums = layout.empty(dw.shape, layout.widened(dw), layout.order_of(dw))
        weight_gradient(g, dy, x, sums, dbias, False)
        layout.copy(sums, dw, add=add)
    else:

        def add_gemm(gemm: blocking.Plan, a: Array, b: Array, c: Array | None, adds: bool) -> None:
            blocked.matmul.add_step(
                dtype, gemm.schedule, gemm, microkernel, a, b, None, c, None, adds, None, None, b.dtype
            )

        one = as_array(1.0, x)
        for image in range(choice.direct.window.batch):  # which is 1 if the plan has joined the images
            add_gemm(choice.gemm, dy[image:], x[image:], dw, bool(add or image))
            if dbias is not None:
                add_gemm(choice.bias_gemm, one, dy[image:], dbias, image > 0)


def _resized(g: Convolution, outputs: int, pixels: int) -> Convolution:
    """The convolution with so many outputs in each phase of each axis, and a batch of about so many pixels."""
    axes = []
    for axis in g.axes:
        unread = (axis.taps - 1) * axis.dilation + 1 - axis.before - axis.after
        size = max((outputs * axis.dilation - 1) * axis.stride + unread, 1)
        axes.append(axis._replace(size=size, out=(size - unread) // axis.stride + 1))
    return g._replace(batch=ceil_div(pixels, math.prod(axis.out for axis in axes)), axes=tuple(axes))


def _load(kernel: Kernel, dtype: DType) -> None:
    """Load the variant of a kernel that takes the caller's arrays in this dtype. Biases and panels are never narrow."""
    given = {"source", "weights", "dest", "x", "dy", "dw"}.intersection(kernel.pointers)
    kernel.address(dtype, **dict.fromkeys(given, dtype))


def _load_winograd(plan: winograd_plan.Plan, dtype: DType) -> None:
    """Load the kernels of this plan, and the transforms of every tile size that its window can have."""
    kind, tilings, real = plan.direct.kind, _tilings(plan)[plan.d.taps == 1 :], dtypes.widened(dtype)
    kernels = screening.screen, sequences.convolve if plan.segments else winograd_data.convolve
    for kernel in [winograd_weights.weight_gradient] if kind == BACKWARD_WEIGHTS else kernels:
        _load(kernel, dtype)
    _transforms(plan, real)
    for tiling in [] if plan.segments else possible_tilings(kind, real.itemsize):
        if any(tiling[1:3] == used[1:3] for used in tilings):
            matrices.pass_addresses(kind, *tiling, real)


def load_kernels(kind: int, g: Convolution, dtype: DType) -> None:
    """Compile or load all that this pass can launch on channels-last arrays, at any batch and spatial size.

    It plans the pass for inputs from one pixel to a huge size, which between them meet each algorithm that it can take.
    """
    select.choose.address(ANY_DTYPE)
    tile_microkernel.address(dtype)
    if dtype in dtypes.HALVES:  # a bias is widened, and its gradient is rounded
        copying.strided.address(dtype, **{"dest" if kind == BACKWARD_WEIGHTS else "source": dtype})
    rank, for_weights = len(g.axes), kind == BACKWARD_WEIGHTS
    w = dense_strides((g.filters, g.channels // g.groups, *[axis.taps for axis in g.axes]), None, dtype.itemsize)
    for sample in _resized(g, 1, 1), _resized(g, 2, 1), _resized(g, 12, 1), _resized(g, 60, 1 << 20):
        x, y = (dense_strides(s, (0, *range(2, rank + 2), 1), dtype.itemsize) for s in (sample.x_shape, sample.y_shape))
        source, dest = (_Layout(strides, dtype) for strides in ((y, x) if kind == BACKWARD_DATA else (x, y)))
        try:
            algorithm, choice = choose(kind, sample, source, dest, _Layout(w, dtype), False)
        except ValueError:  # no input can be so large
            continue
        if algorithm == select.GEMM:
            blocked.matmul.address(dtype, a=dtype, b=dtype, c=dtype, panels=dtype)
            if for_weights:  # the bias's gradient
                blocked.matmul.address(dtype, b=dtype, panels=dtype)
        elif algorithm == select.DEPTHWISE:
            _load(depthwise_weights.weight_gradient if for_weights else depthwise_data.convolve, dtype)
        else:
            _load(direct_weights.weight_gradient if for_weights else direct_data.convolve, dtype)
            (thin_microkernel if choice.direct.thin else tile_microkernel).address(dtype)
        if algorithm == select.WINOGRAD:
            _load_winograd(choice.winograd, dtype)


def images_at_a_time(dy: Array) -> int:
    """How many images a backward pass takes together, so that its temporaries like dy do not grow with the batch."""
    nbytes = dy.size * dtypes.widened(dy.dtype).itemsize
    return even_size(len(dy), CONV_TEMPORARY_BYTES * len(dy) // max(nbytes, 1), 1)
