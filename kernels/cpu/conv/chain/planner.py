"""Which chains of convolutions are fused, and the steps of those that are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core import dtypes, layout, packing
from hotloop.kernels.core.checks import Array
from hotloop.kernels.core.integers import clip, round_up
from hotloop.kernels.core.problems import Convolution, Link
from hotloop.kernels.core.strides import reshaped_strides
from hotloop.kernels.cpu.conv.depthwise.microkernel import is_one_term
from hotloop.kernels.cpu.epilogue import epilogue_table
from hotloop.kernels.cpu.gemm.microkernel import tile_microkernel
from hotloop.kernels.cpu.jit.target import VECTOR_BYTES
from hotloop.kernels.cpu.runtime import threads
from hotloop.kernels.cpu.runtime.launcher import Schedule
from hotloop.kernels.cpu.tuning import ITEMS, STREAM_BYTES
from hotloop.kernels.cpu.window import window_of
from hotloop.kernels.formulas.epilogue import varies_only_along

from . import data
from .packing import pack
from .plan import Plan, plan_chain


def _is_pointwise(g: Convolution) -> bool:
    return g.groups == 1 and all(axis.taps == axis.stride == 1 and axis.out == axis.size for axis in g.axes)


def _suits_depthwise(g: Convolution, itemsize: int) -> bool:
    h, w = g.axes
    if not g.channels == g.filters == g.groups or g.channels * itemsize % VECTOR_BYTES:
        return False
    return h.dilation == w.dilation == 1 and is_one_term(w.taps, w.stride) and max(h.before, h.after) < h.taps


def _pixel_pitch(images: Array) -> int:
    """The elements from pixel to pixel, if that is the same through a channels-last batch; or else 0."""
    pixels = images.transpose(0, 2, 3, 1)
    shape = pixels.size // pixels.shape[3], pixels.shape[3]
    strides = reshaped_strides(pixels.shape, pixels.strides, images.itemsize, shape)
    return 0 if strides is None or (strides[1] != images.itemsize and shape[1] > 1) else strides[0] // images.itemsize


def _pack(weights: Sequence[Array], depthwise: int) -> list[Array]:
    """Add the step that packs some weights, of which number `depthwise`, if there is one, are the depthwise filters."""
    step, entries = VECTOR_BYTES // weights[0].itemsize, list[Any]()
    matrices = [w.reshape(len(w), -1) for w in weights]
    packed = [layout.empty((round_up(len(w), step) * w.shape[1],), w) for w in matrices]
    for w, panels in zip(matrices, packed, strict=True):
        entries += w, panels, *w.shape, *layout.element_strides(w)
    nbytes = sum(panels.nbytes for panels in packed)
    items = clip(nbytes // (STREAM_BYTES // 2), 1, ITEMS)
    schedule = Schedule(items, work=nbytes // VECTOR_BYTES * 8)
    pack.add_step(weights[0].dtype, schedule, tuple(entries), len(weights), depthwise, items)
    return packed


def _packed_weights(links: Sequence[Link], depthwise: int) -> list[Array]:
    """Each link's packed weights: from the snapshots if all have one, or else packed in each run."""
    if any(link.snapshot is None for link in links):
        return _pack([link.w for link in links], depthwise)

    def kept(link: Link, place: int) -> Array:
        return packing.packed_form(link.snapshot, link.w, ("chain", place == 0), lambda w: _pack([w], place)[0])

    return [kept(link, depthwise - number) for number, link in enumerate(links)]


def fuse_chain(x: Array, links: Sequence[Link], y: Array) -> bool:
    """Set y from a batch that is not empty, in one launch. Returns False, and adds no step, if that does not apply.

    It applies to channels-last images that are not narrow, and to a depthwise convolution with a 1 x 1 one on either
    side or on both. The size of the images plays no part, so a new size needs no other kernel.
    """
    if x.ndim != 4 or len(links) < 2 or x.dtype in dtypes.NARROW:
        return False
    depthwise = int(_is_pointwise(links[0].g))
    before, middle, after = links[:depthwise], links[depthwise], links[depthwise + 1 :]
    if len(after) > 1 or not all(_is_pointwise(link.g) for link in after) or not _suits_depthwise(middle.g, x.itemsize):
        return False
    *inner, last = [link.epilogue for link in links]
    if not all(varies_only_along(operand, (1,)) for epilogue in inner if epilogue for operand in epilogue.operands):
        return False
    if not (_pixel_pitch(x) and _pixel_pitch(y)) or (last and last.needs_buffer(y, False, axes=(1,))):
        return False

    window = window_of(len(x), middle.g.channels, middle.g.axes)
    plan = Plan(x.itemsize, window, x.shape[1] * len(before), y.shape[1] * len(after), _pixel_pitch(x), _pixel_pitch(y))
    plan_chain(plan, threads.get_num_threads())
    stages: list[Any] = []
    for link, weights in zip(links, _packed_weights(links, depthwise), strict=True):
        # An inner result has no address, and its epilogue needs none.
        result = y if link is links[-1] else np.broadcast_to(y[:1, :1, :1, :1], link.g.y_shape)
        stages += weights, link.bias, epilogue_table(link.epilogue, result, column_axis=1)
    stages = [None] * (0 if before else 3) + stages + [None] * (0 if after else 3)
    terms = max(plan.inputs, window.channels)
    tables = np.array([terms, 0, *range(terms)], np.int64)
    claims = (0,) * plan.schedule.first  # a table is written anew in each run
    data.convolve.add_step(
        x.dtype, plan.schedule, plan, tile_microkernel.address(x.dtype), tables, claims, x, y, *stages
    )
    return True
