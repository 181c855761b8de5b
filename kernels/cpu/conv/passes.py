"""The three passes of a checked convolution: for each, the choice of a kernel, its plan and its launch."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.checks import Array, DType, Shape
from hotloop.kernels.core.integers import even_size
from hotloop.kernels.core.problems import BACKWARD_DATA, BACKWARD_WEIGHTS, FORWARD, Convolution
from hotloop.kernels.core.views import Scalar
from hotloop.kernels.cpu.activation import forward_address
from hotloop.kernels.cpu.gemm import prepacked
from hotloop.kernels.cpu.gemm.microkernel import tile_product
from hotloop.kernels.cpu.gemm.thin import thin_product
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule
from hotloop.kernels.cpu.tuning import CONV_TEMPORARY_BYTES
from hotloop.kernels.cpu.window import strides_of, window_of
from hotloop.kernels.formulas.activations import Activation

from . import as_matmul
from .depthwise import data as depthwise_data
from .depthwise import plan as depthwise_plan
from .depthwise import weights as depthwise_weights
from .direct import data as direct_data
from .direct import plan as direct_plan
from .direct import weights as direct_weights
from .winograd import data as winograd_data
from .winograd import matrices
from .winograd import plan as winograd_plan
from .winograd import screening as winograd_screening
from .winograd import weights as winograd_weights


def require_winograd(g: Convolution) -> None:
    none = (0,) * (2 + len(g.axes))
    plan = winograd_plan.Plan(_direct_plan(FORWARD, g._replace(batch=1), 4, none, none, none, False), True)
    if winograd_plan.plan(ANY_DTYPE, plan) == winograd_plan.UNFIT:
        taps, strides, dilations = ([axis[field] for axis in g.axes] for field in (1, 2, 3))
        raise ValueError(
            f"algorithm='winograd' needs several taps on two axes or more, and on each axis at most "
            f"{winograd_plan.MOST_TAPS} taps and a stride of 1, or of 2 with several taps and no dilation; "
            f"got taps {taps}, strides {strides} and dilations {dilations}"
        )


def _direct_plan(
    kind: int, g: Convolution, size: int, source: Shape, dest: Shape, w: Shape, add: bool
) -> direct_plan.Plan:
    weights = strides_of(w, size)
    per_group = g.filters // g.groups * weights.n
    if kind == BACKWARD_DATA:
        weights.n, weights.c = weights.c, weights.n
    window = window_of(g.batch, g.channels, g.axes)
    arrays = strides_of(source, size), strides_of(dest, size), weights
    plan = direct_plan.Plan(kind, size, window, g.filters, g.groups, *arrays, per_group, add)
    if direct_plan.plan(ANY_DTYPE, plan) != direct_plan.OK:  # all other errors have been refused by name
        raise ValueError(f"x and w must give a convolution of at most 2**56 steps, got one with outputs {g.y_shape}")
    return plan


class _Launch(NamedTuple):
    kernel: Kernel
    schedule: Schedule
    arguments: tuple[Any, ...]  # those before the arrays
    form: Hashable  # of the packed weights, or None if there are none to keep

    def add_step(self, snapshot: Scalar | None, w: Array, *arrays: Any) -> None:
        """For a kernel whose phase 0 works on the weights."""
        kernel, schedule, arguments, form = self
        prepacked.add_step(
            snapshot if form else None, w, form, schedule.shared_bytes, kernel, schedule, *arguments, *arrays
        )


class _Guarded(NamedTuple):
    """Winograd's forward pass or data gradient. Its three launches share a selection map of `map_bytes`."""

    screening: _Launch
    tiles: _Launch
    direct: _Launch
    map_bytes: int


def _direct_launch(plan: direct_plan.Plan, g: Convolution, dtype: DType) -> _Launch:
    kernel = direct_weights.weight_gradient if plan.kind == BACKWARD_WEIGHTS else direct_data.convolve
    form = plan.kind, g.groups, *((axis.stride, axis.dilation) for axis in g.axes if plan.kind == BACKWARD_DATA)
    return _Launch(kernel, plan.schedule, (plan, (thin_product if plan.thin else tile_product).address(dtype)), form)


def _winograd_launch(plan: winograd_plan.Plan, dtype: DType) -> _Launch:
    kind, v = plan.direct.kind, plan.direct.window
    tilings = tuple(
        (tiling.m, axis.taps, axis.stride, axis.before % axis.stride * (kind == BACKWARD_DATA))
        for tiling, axis in ((plan.d, v.d), (plan.h, v.h), (plan.w, v.w))
    )
    skipped = [(0, 0, 0)] * (v.d.taps == 1)
    routines = np.array(skipped + [matrices.pass_addresses(kind, *t, dtype) for t in tilings[len(skipped) :]], np.int64)
    kernel = winograd_weights.weight_gradient if kind == BACKWARD_WEIGHTS else winograd_data.convolve
    form = None if plan.shares_source else (kind, plan.direct.groups, tilings)
    return _Launch(kernel, plan.schedule, (plan, tile_product.address(dtype), routines), form)


def _choose(
    kind: int, g: Convolution, dtype: DType, source: Shape, dest: Shape, w: Shape, add: bool
) -> _Launch | _Guarded:
    """One pass, for arrays with these strides."""
    plan = _direct_plan(kind, g, dtype.itemsize, source, dest, w, add)
    if (
        g.groups > 1
        and g.algorithm != "winograd"
        and depthwise_plan.plan(ANY_DTYPE, depthwise := depthwise_plan.Plan(plan))
    ):
        kernel = depthwise_weights.weight_gradient if kind == BACKWARD_WEIGHTS else depthwise_data.convolve
        return _Launch(kernel, depthwise.schedule, (depthwise,), ("lanewise", kind, g.groups))
    if g.algorithm != "direct" and len(g.axes) > 1 and plan.taps > 1:
        faster = winograd_plan.Plan(plan, g.algorithm == "winograd")
        if winograd_plan.plan(ANY_DTYPE, faster) == winograd_plan.CHOSEN:
            tiles = _winograd_launch(faster, dtype)
            if kind == BACKWARD_WEIGHTS:
                return tiles
            screening = _Launch(winograd_screening.screen, faster.screening, (faster,), ("screening", kind, g.groups))
            return _Guarded(screening, tiles, _direct_launch(plan, g, dtype), faster.selection_bytes)
    direct = _direct_launch(plan, g, dtype)
    return direct if kind == BACKWARD_WEIGHTS else direct._replace(arguments=(*direct.arguments, None))  # no map


def convolve(
    kind: int, g: Convolution, source: Array, w: Array, snapshot: Scalar | None, dest: Array, bias: Array | None,
    activation: Activation | None, add: bool,
) -> None:  # fmt: skip
    """The forward pass or the data gradient, from `source` into `dest`, for a batch that is not empty."""
    if as_matmul.convolve(kind == BACKWARD_DATA, g, source, w, dest, bias, activation, add):
        return
    chosen = _choose(kind, g, w.dtype, source.strides, dest.strides, w.strides, bool(add))
    operands = source, w, bias, dest, forward_address(activation, w.dtype)
    if isinstance(chosen, _Launch):
        return chosen.add_step(snapshot, w, *operands)
    selection_map = layout.empty((ceil_div(chosen.map_bytes, w.itemsize),), dest)
    chosen.screening.add_step(snapshot, w, selection_map, source, w)
    chosen.tiles.add_step(snapshot, w, selection_map, *operands)
    chosen.direct.add_step(snapshot, w, selection_map, *operands)


def weight_gradient(g: Convolution, dy: Array, x: Array, dw: Array | None, dbias: Array | None, add: bool) -> None:
    """Set, or add to, dw; and set the contiguous dbias. One of them may be None. The batch is not empty."""
    if dw is not None and as_matmul.weight_gradient(g, dy, x, dw, dbias, add):
        return
    w_strides, g = ((0,) * x.ndim, g._replace(algorithm="direct")) if dw is None else (dw.strides, g)
    chosen = _choose(BACKWARD_WEIGHTS, g, x.dtype, x.strides, dy.strides, w_strides, bool(add))
    assert isinstance(chosen, _Launch)
    chosen.kernel.add_step(x.dtype, chosen.schedule, *chosen.arguments, x, dy, dw, dbias)


def images_at_a_time(dy: Array) -> int:
    """For a backward pass that needs a temporary like dy, whose memory is then not to grow with the batch."""
    return even_size(len(dy), CONV_TEMPORARY_BYTES * len(dy) // max(dy.nbytes, 1), 1)
