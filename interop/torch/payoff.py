"""Whether our kernel is faster than PyTorch's, judged by shapes alone, so that a program's results repeat.

A call from PyTorch's dispatcher into Python costs about 20 µs, so small tensors are left alone. The other limits are
fitted to timings of many shapes. `bench/bench_payoff.py` checks those for convolutions.

The limits for 16 bits are for CPUs without instructions for them. `precision` knows what to leave on the others.
"""

import functools
import math
from collections.abc import Sequence

from torch import Tensor, float16, is_grad_enabled


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 < x.shape[1]


def product(a: Tensor, b: Tensor, is_training: bool) -> bool:
    """For a product of two matrices in 16 bits, or of two batches. PyTorch's speed depends on their memory orders."""
    (*_, terms, columns), elements = b.shape, a.numel()
    if (products := elements * columns) < 256 * (1 if a.ndim == 2 else len(a)) or (a.ndim == 3 and columns == 1):
        return False
    if is_training:  # the three products have three orders, of which one is slow
        return products >= 6e4
    if a.ndim == 2 and b.stride(0) == 1:  # as in `Linear`: PyTorch takes a dot product for each element
        return products + 128 * products / terms >= (1.5e5 if columns > 4 else 1e6)
    return products >= (3e5 if a.ndim == 2 and a.stride(0) == 1 else 3e4)


def convolution(x: Tensor, w: Tensor, stride: Sequence[int], transposed: bool, groups: int, is_training: bool) -> bool:
    return _convolution(x.shape, w.shape, tuple(stride), transposed, groups, is_training, x.itemsize, x.stride(1))


@functools.lru_cache(1024)
def _convolution(
    x: Sequence[int], w: Sequence[int], stride: Sequence[int], transposed: bool, groups: int, is_training: bool,
    itemsize: int, channel_stride: int,
) -> bool:  # fmt: skip
    (batch, channels, *sides), (outer, inner, *window) = x, w
    is_channels_last = channel_stride == 1 < channels
    pixels, taps = batch * math.prod(sides), math.prod(window)
    positions, weights = pixels if transposed else pixels // math.prod(stride), outer * inner * taps
    products = positions * weights
    if itemsize == 2:  # PyTorch unfolds the input, and takes one slow product for each group
        if is_channels_last and positions <= 4 < taps and groups == 1 and not is_training:
            return False
        return groups > 2 or products >= (1.2e5 if is_training else 5e4)
    # Here PyTorch calls BLAS, in a few microseconds. Elsewhere it calls oneDNN, which takes longer to start than we do.
    has_small_window = len(window) == 1 or min(window[-2:]) <= 3
    counted = channels * math.prod(sides[:2])  # PyTorch's measure of an image, which leaves out a third side
    is_small = batch == groups == 1 and has_small_window and counted <= 20480
    if is_small or (itemsize == 8 and groups <= 2):
        least = 2e7 if taps == 1 else 2e6 if positions > 100 else 1e7
        return batch >= 8 or (positions > 32 and products > least)
    if positions <= 16 and weights > 1.5e5:
        return is_channels_last  # it is bound by reading the weights, which we pack first
    if transposed and groups == channels > 1 and stride[-1] > 1 and products > 1e5:  # as in bilinear upsampling
        return is_channels_last == (channels >= 8) or (is_training and taps > 9)
    if transposed or stride[-1] == 1 or products <= 2e6:
        return True
    if groups == channels >= 128 and taps == 9:
        return not is_channels_last
    is_patch_embedding = channels <= 4 <= stride[-1]
    is_subsampling = taps == 1 and products > 2e7 and not is_channels_last
    return is_training or not (is_patch_embedding or is_subsampling)


def batch_norm(x: Tensor, is_training: bool) -> bool:
    if not is_training or (elements := x.numel()) < 1 << 18:
        return False
    if x.itemsize == 2 and elements < 1 << 20:
        return False
    if _is_channels_last(x):  # PyTorch's vectors run along the channels, so it is slow only when there are few
        return elements >= (1 << 19 if x.shape[1] <= 64 else 1 << 21)
    return elements >= 16 * x.shape[0] * x.shape[1]


def group_norm(x: Tensor, groups: int) -> bool:
    if (elements := x.numel()) < 1 << 18:
        return False
    if x.ndim == 2:
        return groups < x.shape[1]
    if _is_channels_last(x):  # PyTorch's vectors run along the channels of one group
        return x.shape[1] < 8 * groups or elements >= 1 << 20
    return elements >= 1 << 21


def pool(x: Tensor, is_maximum: bool) -> bool:
    if (elements := x.numel()) < 1 << 16 or x.shape[1] < 8:
        return False
    if x.is_contiguous():
        return x.requires_grad or not (is_maximum and x.ndim == 3)
    return x.ndim == 5 if not is_maximum else x.ndim > 3 and elements >= 1 << 20 and not x.requires_grad


def attention(query: Tensor, key: Tensor, is_fused: bool, is_training: bool) -> bool:
    """`is_fused` tells whether PyTorch has its fused kernel for the call."""
    *leading, queries, features = query.shape
    keys = key.shape[-2]
    # Each score costs about as much again as 32 features do, and each query as 32 keys. Few queries wait for memory.
    work = math.prod(leading) * max(queries, 4) * (keys + 32) * (features + 32)
    if is_fused and query.itemsize == 2:  # without its fused kernel, PyTorch works in float32
        if is_training or query.dtype is float16:
            return work >= 1.2e6
        return features <= 128 and work >= (7e5 if queries == 1 else 5e6)
    if features > (128 if is_fused else 256):
        return False
    if queries < min(keys, 16) and (is_training or (is_fused and queries > 1)):
        return False
    return work >= (1.5e6 if not is_fused else 2.5e7 if is_training else 9e6)


def huber_loss(x: Tensor) -> bool:
    least = 1 << 20 if x.requires_grad else 1 << 18
    return x.numel() >= (least // 8 if x.itemsize == 2 else least)


def _is_bound_by_packing(batch: int, weights: int) -> bool:
    """Whether a step or two are large GEMMs, which a BLAS does as well as we do."""
    return batch > 96 and weights > (2e5 if is_grad_enabled() else 2e6)


def recurrent_cell(gates: int, batch: int, weights: int, itemsize: int) -> bool:
    """PyTorch takes an operator or two for each gate, and is slow at multiplying a few rows by large weights."""
    if itemsize == 2:
        return gates == 3 or batch * weights >= (2e5 if gates == 1 else 5e4)
    if gates == 1:
        return batch <= 96 and weights >= (1e6 if batch == 1 or is_grad_enabled() else 2e5)
    if batch == 1:
        return gates == 3 or weights >= 1e5
    return not _is_bound_by_packing(batch, weights)


def recurrent_under_autocast(h: Tensor, weights: Sequence[Tensor]) -> bool:
    """We read float32 weights and PyTorch reads its 16-bit casts, which decides where few rows wait for memory."""
    return h.ndim < 2 or h.shape[-2] > 4 or sum(map(Tensor.numel, weights)) < 4e6


def recurrent_layer(gates: int, batch: int, steps: int, weights: int, itemsize: int, needs_padding: bool) -> bool:
    """Padding a packed sequence takes about 0.1 ms, which a few steps do not win back."""
    if needs_padding:
        return steps >= (4 if gates > 1 else 8)
    return steps > 2 or itemsize == 2 or not _is_bound_by_packing(batch, weights)
