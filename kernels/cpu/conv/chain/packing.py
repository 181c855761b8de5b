"""Packing the weights of a fused chain, all in one launch."""

from hotloop.kernels.cpu.copying import copy_block, pack_panels
from hotloop.kernels.cpu.jit.integers import ceil_div
from hotloop.kernels.cpu.jit.memory import Ints, itemsize, pointer_at
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel
from hotloop.kernels.cpu.simd.vector import lanes
from hotloop.kernels.cpu.tuning import TILE_BYTES

# An entry has the addresses of a matrix of filters and of its packed form, and then its shape and element strides.
_WEIGHTS, _PACKED, _FILTERS, _TERMS, _PER_FILTER, _PER_TERM, _WORDS = range(7)


@Kernel
def pack(item: Item, entries: Ints, count: int, depthwise: int, items: int) -> None:
    """Pack an item's share of each of `count` entries: by vectors for number `depthwise`, and else by panels."""
    step, panel = lanes(item.scratch), TILE_BYTES // itemsize(item.scratch)
    for number in range(count):
        entry = entries + number * _WORDS
        w, packed = pointer_at(entry[_WEIGHTS], item.scratch), pointer_at(entry[_PACKED], item.scratch)
        panels, terms = ceil_div(entry[_FILTERS], panel), entry[_TERMS]
        per_filter, per_term = entry[_PER_FILTER], entry[_PER_TERM]
        first = item.number * panels // items * panel
        stop = min((item.number + 1) * panels // items * panel, entry[_FILTERS])
        if number == depthwise:
            for c in range(first, stop, step):
                copy_block(w + c * per_filter, per_term, per_filter, packed + c * terms, step, 1, terms, step, 0)
        else:
            source, dest = w + first * per_filter, packed + first * terms
            pack_panels(source, per_term, per_filter, terms, stop - first, dest, terms, 0)
