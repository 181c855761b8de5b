"""Packing the weights of a fused chain, all in one launch."""

from hotloop.kernels.cpu.copying import pack_panels
from hotloop.kernels.cpu.jit.compiler import inline
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ints, Ptr, itemsize, pointer_at
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_BYTES

# An entry has the addresses of the weights and of their packed form, and then the weights' shape and element strides.
_WEIGHTS, _PACKED, _FILTERS, _INPUTS, _HEIGHT, _WIDTH, _PER_FILTER, _PER_INPUT, _PER_ROW, _PER_TAP, _WORDS = range(11)


@inline
def _pack_filters(entry: Ints, w: Ptr, first: int, stop: int, packed: Ptr) -> None:
    """Pack depthwise filters by vector of channels and tap."""
    step = lanes(w)
    for c in range(first, stop):
        to = packed + (c // step * entry[_HEIGHT] * entry[_WIDTH] * step + c % step)
        for i in range(entry[_HEIGHT]):
            for j in range(entry[_WIDTH]):
                to[0] = w[c * entry[_PER_FILTER] + i * entry[_PER_ROW] + j * entry[_PER_TAP]]
                to += step


@Kernel
def pack(item: Item, entries: Ints, count: int, depthwise: int, items: int) -> None:
    """Pack an item's share of the filters of `count` entries, of which number `depthwise` is no 1 x 1 convolution's."""
    panel = TILE_BYTES // itemsize(item.scratch)
    for number in range(count):
        entry = entries + number * _WORDS
        w, packed = pointer_at(entry[_WEIGHTS], item.scratch), pointer_at(entry[_PACKED], item.scratch)
        panels, inputs, apart = ceil_div(entry[_FILTERS], panel), entry[_INPUTS], entry[_PER_FILTER]
        first = item.number * panels // items * panel
        stop = min((item.number + 1) * panels // items * panel, entry[_FILTERS])
        if number == depthwise:
            _pack_filters(entry, w, first, stop, packed)
        else:
            pack_panels(
                w + first * apart, entry[_PER_INPUT], apart, inputs, stop - first, packed + first * inputs, inputs, 0
            )
