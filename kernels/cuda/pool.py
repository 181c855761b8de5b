"""Pooling, on the sliding-window kernels."""

import numpy as np

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.problems import MAX, SUM, Slide
from hotloop.kernels.core.views import planner_of

from .window import launch


def pool(kind: int, axes: tuple[Slide, ...], x: Array, y: Array) -> None:
    launch(False, "max" if kind == MAX else "mean", axes, x, y, kind).add_step(x, y, None)


def pool_backward(kind: int, axes: tuple[Slide, ...], dy: Array, x: Array | None, dx: Array) -> None:
    """In all arrays, the channels of a pixel are adjacent. Only a maximum needs x."""
    order, winners = layout.channels_last(dy.ndim), None
    dy = layout.dense(dy, order)  # the kernels find the winners and the shares at its offsets
    if x is not None:
        winners = planner_of(dy).empty(dy.shape, np.dtype(np.int32), order)
        launch(False, "argmax", axes, x, dy, kind).add_step(x, None, winners)
    elif kind != SUM:
        shares = layout.empty(dy.shape, dy, order)
        launch(False, "share", axes, dx, dy, kind).add_step(dy, shares, None)
        dy = shares
    launch(True, "sum" if x is None else "max", axes, dx, dy, 0).add_step(dy, dx, winners)
