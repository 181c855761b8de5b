"""The CUDA kernels beside PyTorch (cuDNN, cuBLAS, fused Adam), as a table: `python bench/on_gpu.py [WORD ...]`.

Both get the same arrays, and their results are compared first. A time is that of many calls, which are not waited for
one by one, so it includes Python's share where the GPU is the faster. Each case takes its sizes, and a `Device`.
"""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
import torch.nn.functional as F

import hotloop
from hotloop import kernels, optim
from hotloop.bench.races import normal, with_gradients
from hotloop.kernels.core.checks import Shape

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # hotloop, and PyTorch


class Device(NamedTuple):
    """The device on which PyTorch runs."""

    name: str = "cuda"

    def both(self, *arrays: np.ndarray) -> tuple[list[Any], list[torch.Tensor]]:
        """Copies for hotloop, and for PyTorch, in the same memory order."""
        orders = [np.argsort([-stride for stride in array.strides], kind="stable") for array in arrays]
        ours = [
            cupy.asarray(a.transpose(o).copy()).transpose(np.argsort(o).tolist())
            for a, o in zip(arrays, orders, strict=True)
        ]
        return ours, [torch.from_numpy(array).to(self.name, copy=True) for array in arrays]


def matmul(m: int, n: int, k: int, device: Device) -> Pair:
    (a, b), (ta, tb) = device.both(normal(m, k), normal(k, n))
    return lambda: [kernels.matmul(a, b)], lambda: [ta @ tb]


def conv(shape: Shape, filters: int, taps: int, stride: int, groups: int, device: Device) -> Pair:
    options: Any = {"stride": stride, "padding": taps // 2, "groups": groups}
    outputs = shape[0], filters, *(-(-side // stride) for side in shape[2:])
    (dy, x, w), theirs = device.both(normal(*outputs), normal(*shape), normal(filters, shape[1] // groups, taps, taps))

    def ours() -> Sequence[Any]:
        return kernels.conv(x, w, **options), *kernels.conv_backward(dy, x, w, needs=(True, True, False), **options)[:2]

    return ours, with_gradients(functools.partial(F.conv2d, **options), *theirs)


def recurrent(kind: str, batch: int, steps: int, hidden: int, device: Device) -> Pair:
    peer = getattr(torch.nn, kind.upper())(hidden, hidden, bias=False, batch_first=True).to(device.name)
    sequences = np.ascontiguousarray(normal(batch, steps, hidden))
    weights = [weight.detach().cpu().numpy() for weight in peer.parameters()]
    (dy, x, w_ih, w_hh), (tdy, tx, *_) = device.both(np.cos(sequences), sequences, *weights)
    forward, backward = getattr(kernels, kind), getattr(kernels, f"{kind}_backward")

    def ours() -> Sequence[Any]:
        return (result := forward(x, w_ih, w_hh)).y, *backward(dy, result.saved)[:3]

    return ours, with_gradients(lambda x, *_: peer(x)[0], tdy, tx, *peer.parameters())


def huber(size: int, device: Device) -> Pair:
    (a, y), (ta, ty) = device.both(normal(size), np.cos(normal(size)))

    def ours() -> Sequence[Any]:
        return kernels.huber_loss(a, y), kernels.huber_loss_backward(a, y, needs=(True, False, False))[0]

    return ours, with_gradients(lambda a: F.huber_loss(a, ty), None, ta)


def adam(tensors: int, size: int, device: Device) -> Pair:
    (data, theirs), (grads, their_grads) = (device.both(*[f(normal(size))] * tensors) for f in (np.sin, np.cos))
    for tensor, grad in zip(theirs, their_grads, strict=True):
        tensor.grad = grad
    ours, peer = optim.Adam(map(optim.Parameter, data, grads), lr=0.01), torch.optim.Adam(theirs, lr=0.01, fused=True)
    return lambda: ours.step() or data, lambda: peer.step() or theirs


def proximal(rows: int, width: int, count: int, device: Device) -> Pair:
    """The sparse proximal update, without duplicate indices, which PyTorch's three operations would get wrong."""
    chosen = np.random.default_rng(0).choice(rows, count, replace=False)
    (var, *given), (tvar, grad, indices) = device.both(np.ones((rows, width), "f4"), normal(count, width), chosen)

    def peer() -> Sequence[Any]:
        moved = tvar.index_select(0, indices).sub_(grad, alpha=0.1)
        return [tvar.index_copy_(0, indices, F.softshrink(moved, 0.001).div_(1.001))]

    step = functools.partial(kernels.sparse_apply_proximal_gradient_descent, var, 0.1, 0.01, 0.01, *given)
    return lambda: [step()], peer


_DENSE = {
    "3x3, 56 x 56 x 64": ((32, 64, 56, 56), 64, 3, 1, 1),
    "3x3, 27 x 27 x 96": ((32, 96, 27, 27), 144, 3, 1, 1),
    "3x3, 14 x 14 x 256": ((64, 256, 14, 14), 256, 3, 1, 1),
    "3x3 / 2, 56 x 56 x 128": ((32, 128, 56, 56), 128, 3, 2, 1),
    "1x1, 28 x 28 x 512": ((32, 512, 28, 28), 128, 1, 1, 1),
}
CASES: dict[str, tuple[Callable[..., Pair], tuple[Any, ...], float | None]] = {  # each with its target
    **{f"matmul {n}{tf32}": (matmul, (n, n, n), None) for n in (1024, 4096) for tf32 in ("", ", TF32")},
    **{f"conv {name}{tf32}": (conv, sizes, 0.7) for name, sizes in _DENSE.items() for tf32 in ("", ", TF32")},
    "depthwise 3x3, 56 x 56 x 144": (conv, ((32, 144, 56, 56), 144, 3, 1, 144), 1),
    "depthwise 3x3 / 2, 112 x 112 x 96": (conv, ((16, 96, 112, 112), 96, 3, 2, 96), 1),
    "depthwise 7x7, 28 x 28 x 192": (conv, ((32, 192, 28, 28), 192, 7, 1, 192), 1),
    **{f"{kind} 32 x 100 x {n}": (recurrent, (kind, 32, 100, n), 1) for kind in ("lstm", "gru") for n in (48, 128)},
    "lstm 64 x 50 x 1024": (recurrent, ("lstm", 64, 50, 1024), None),
    **{f"huber {n:,}": (huber, (n,), 1) for n in (1000, 10**6, 10**8)},
    **{f"adam {n} x {size:,}": (adam, (n, size), 1) for n, size in ((300, 512), (60, 50_000), (1, 25_000_000))},
    "proximal 1,000 of 10^6 rows x 16": (proximal, (10**6, 16, 1000), 1),
    "proximal 100,000 of 10^6 rows x 96": (proximal, (10**6, 96, 100_000), 1),
}


def check(pair: Pair, tf32: bool) -> None:
    for ours, theirs in zip(pair[0](), pair[1](), strict=True):
        expected = theirs.detach().cpu().numpy()
        np.testing.assert_allclose(ours.get(), expected, rtol=0, atol=(4e-3 if tf32 else 2e-4) * abs(expected).max())


def seconds(run: Callable[[], Any]) -> float:
    """The time of one call, in the best of five rounds of 50 ms."""

    def each(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    count = 1 + int(0.05 / each(3))
    return min(each(count) for _ in range(5))


def main(words: Sequence[str]) -> None:
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Case | hotloop, ms | PyTorch, ms | Ratio | Target |\n|---|--:|--:|--:|--:|")
    for name, (make, sizes, target) in CASES.items():
        if all(word in name for word in words):
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32 = name.endswith("TF32")
            hotloop.set_allow_tf32(tf32)
            check(pair := make(*sizes, Device()), tf32)
            ours, theirs = map(seconds, pair)
            verdict = "" if target is None else f"{target:.1f}x{' missed' * (theirs / ours < target)}"
            print(f"| {name} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}x | {verdict} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
