"""The CUDA kernels beside PyTorch (cuDNN, cuBLAS, fused Adam), as a table.

Both get the same arrays. First the results of all cases are compared, on all cores, which also compiles the kernels.
Then those that agree are timed, one at a time. A time is that of many calls, which are not waited for one by one, so
it includes Python's share where the GPU is the faster. A case that fails, crashes or hangs does not end the others.
"""

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import cupy
import numpy as np
import torch
import torch.nn.functional as F
from worker import Failure, Worker

import hotloop
from hotloop import kernels, optim
from hotloop.bench.races import normal, numpy_dtype, tensor, with_gradients
from hotloop.kernels.core.checks import Shape

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # hotloop, and PyTorch
SECONDS_FOR_A_CASE = 90  # after which it is taken to hang


class Precision(NamedTuple):
    """The dtype of the arrays, and who may round the factors of a float32 product to TF32."""

    dtype: str
    tolerance: float  # for the difference between two results, as a share of the largest element
    hotloop_tf32: bool = False
    cudnn_tf32: bool = False
    cublas_tf32: bool = False

    def apply(self) -> None:
        hotloop.set_allow_tf32(self.hotloop_tf32)
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = self.cudnn_tf32, self.cublas_tf32


PRECISIONS = {
    "float32": Precision("float32", 2e-4),
    "tf32": Precision("float32", 4e-3, hotloop_tf32=True, cudnn_tf32=True, cublas_tf32=True),
    "bfloat16": Precision("bfloat16", 2e-2),  # two or three units in the last place
    # What a user gets who sets nothing: PyTorch's convolutions and recurrent layers use TF32, and ours do not.
    "defaults": Precision("float32", 4e-3, cudnn_tf32=True),
}


class Device(NamedTuple):
    """The device on which PyTorch runs, and the dtype of all reals."""

    name: str = "cuda"
    dtype: str = "float32"

    def both(self, *arrays: np.ndarray) -> tuple[list[Any], list[torch.Tensor]]:
        """Copies for hotloop, and for PyTorch, in the same memory order."""
        arrays = tuple(a.astype(numpy_dtype(self.dtype), copy=False) if a.dtype.kind == "f" else a for a in arrays)
        orders = [np.argsort([-stride for stride in array.strides], kind="stable") for array in arrays]
        ours = [
            cupy.asarray(a.transpose(o).copy()).transpose(np.argsort(o).tolist())
            for a, o in zip(arrays, orders, strict=True)
        ]
        return ours, [tensor(array).to(self.name, copy=True) for array in arrays]


def matmul(m: int, n: int, k: int, device: Device) -> Pair:
    (a, b), (ta, tb) = device.both(normal(m, k), normal(k, n))
    return lambda: [kernels.matmul(a, b)], lambda: [ta @ tb]


def conv(
    shape: Shape, filters: int, taps: int, stride: int, groups: int, device: Device, order: Literal["K", "C"] = "K"
) -> Pair:
    """The arrays are channels-last, unless `order` is "C"."""
    options: Any = {"stride": stride, "padding": taps // 2, "groups": groups}
    outputs = shape[0], filters, *(-(-side // stride) for side in shape[2:])
    shapes = outputs, shape, (filters, shape[1] // groups, taps, taps)
    (dy, x, w), theirs = device.both(*(np.asarray(normal(*sizes), order=order) for sizes in shapes))

    def ours() -> Sequence[Any]:
        return kernels.conv(x, w, **options), *kernels.conv_backward(dy, x, w, needs=(True, True, False), **options)[:2]

    return ours, with_gradients(functools.partial(F.conv2d, **options), *theirs)


def channels_first_conv(shape: Shape, filters: int, taps: int, stride: int, groups: int, device: Device) -> Pair:
    return conv(shape, filters, taps, stride, groups, device, "C")


def recurrent(kind: str, batch: int, steps: int, hidden: int, device: Device) -> Pair:
    peer = getattr(torch.nn, kind.upper())(hidden, hidden, bias=False, batch_first=True).to(device.name)
    sequences = np.ascontiguousarray(normal(batch, steps, hidden))
    weights = [weight.detach().cpu().numpy() for weight in peer.parameters()]
    (dy, x, w_ih, w_hh), (tdy, tx, *_) = device.both(np.cos(sequences), sequences, *weights)
    forward, backward = getattr(kernels, kind), getattr(kernels, f"{kind}_backward")

    def ours() -> Sequence[Any]:
        return (result := forward(x, w_ih, w_hh)).y, *backward(dy, result.saved)[:3]

    return ours, with_gradients(lambda x, *_: peer(x)[0], tdy, tx, *peer.parameters())


def attention(batch: int, heads: int, steps: int, features: int, causal: bool, device: Device) -> Pair:
    """On heads that are views of (N, T, H * D)."""
    arrays = normal(4, batch * steps * heads * features).reshape(4, batch, steps, heads, features).swapaxes(2, 3)
    (dy, *operands), theirs = device.both(*arrays)

    def ours() -> Sequence[Any]:
        y, logsumexp = kernels.attention(*operands, causal=causal)
        return y, *kernels.attention_backward(dy, *operands, y=y, logsumexp=logsumexp, causal=causal)[:3]

    return ours, with_gradients(functools.partial(F.scaled_dot_product_attention, is_causal=causal), *theirs)


def _parallel_scan(decay: torch.Tensor, drive: torch.Tensor) -> torch.Tensor:
    """All states of `h = decay * h + drive`, for (N, T, C, S) with T a power of two, by merging pairs of steps."""
    if drive.shape[1] == 1:
        return drive
    (even_decay, odd_decay), (even_drive, odd_drive) = (t.unflatten(1, (-1, 2)).unbind(2) for t in (decay, drive))
    odd = _parallel_scan(odd_decay * even_decay, torch.addcmul(odd_drive, odd_decay, even_drive))
    even = torch.addcmul(even_drive, even_decay, F.pad(odd, (0, 0, 0, 0, 1, -1)))
    return torch.stack((even, odd), 2).flatten(1, 2)


def scan(batch: int, steps: int, channels: int, states: int, device: Device) -> Pair:
    """Mamba's selective scan. PyTorch has no kernel for it, so the peer is a parallel scan of its operators."""
    dy, x, delta = normal(3, batch * steps * channels).reshape(3, batch, steps, channels)
    b, c = normal(2, batch * steps * states).reshape(2, batch, steps, states)
    (dy, *operands), theirs = device.both(dy, x, abs(delta) / 10, -abs(normal(channels, states)), b, c)

    def ours() -> Sequence[Any]:
        y, _, saved = kernels.selective_scan(*operands)
        return y, *kernels.selective_scan_backward(dy, *operands, saved=saved)[:5]

    def peer(x: Any, delta: Any, a: Any, b: Any, c: Any) -> torch.Tensor:
        h = _parallel_scan(torch.exp(delta[..., None] * a), (delta * x)[..., None] * b[:, :, None])
        return (h * c[:, :, None]).sum(3)

    return ours, with_gradients(peer, *theirs)


def huber(size: int, device: Device) -> Pair:
    (a, y), (ta, ty) = device.both(normal(size), np.cos(normal(size)))

    def ours() -> Sequence[Any]:
        return kernels.huber_loss(a, y), kernels.huber_loss_backward(a, y, needs=(True, False, False))[0]

    return ours, with_gradients(lambda a: F.huber_loss(a, ty), None, ta)


def adam(tensors: int, size: int, device: Device) -> Pair:
    (data, theirs), (grads, their_grads) = (device.both(*[f(normal(size))] * tensors) for f in (np.sin, np.cos))
    for parameter, grad in zip(theirs, their_grads, strict=True):
        parameter.grad = grad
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


class Case(NamedTuple):
    make: Callable[..., Pair]  # takes the sizes, and a `Device`
    sizes: tuple[Any, ...]
    precision: str  # a key of `PRECISIONS`
    target: float | None  # for PyTorch's time divided by ours

    def pair(self, device: str = "cuda") -> Pair:
        """Put the precision in force, for hotloop and for PyTorch, and make the contenders."""
        (precision := PRECISIONS[self.precision]).apply()
        return self.make(*self.sizes, Device(device, precision.dtype))


def _cases(make: Callable[..., Pair], sizes: dict[str, Any], **targets: float | None) -> dict[str, Case]:
    """A case for each of the named sizes, in each precision that is given with its target."""
    return {
        f"{name}, {precision}": Case(make, given, precision, target)
        for name, given in sizes.items()
        for precision, target in targets.items()
    }


_DENSE = {
    "conv 3x3, 56 x 56 x 64": ((32, 64, 56, 56), 64, 3, 1, 1),
    "conv 3x3, 27 x 27 x 96": ((32, 96, 27, 27), 144, 3, 1, 1),
    "conv 3x3, 14 x 14 x 256": ((64, 256, 14, 14), 256, 3, 1, 1),
    "conv 3x3 / 2, 56 x 56 x 128": ((32, 128, 56, 56), 128, 3, 2, 1),
    "conv 1x1, 28 x 28 x 512": ((32, 512, 28, 28), 128, 1, 1, 1),
}
_DEPTHWISE = {
    "depthwise 3x3, 56 x 56 x 144": ((32, 144, 56, 56), 144, 3, 1, 144),
    "depthwise 3x3 / 2, 112 x 112 x 96": ((16, 96, 112, 112), 96, 3, 2, 96),
    "depthwise 7x7, 28 x 28 x 192": ((32, 192, 28, 28), 192, 7, 1, 192),
}
_DENSE_PLANES = {"channels-first conv 3x3, 28 x 28 x 128": ((32, 128, 28, 28), 128, 3, 1, 1)}
_DEPTHWISE_PLANES = {
    "channels-first depthwise 3x3, 56 x 56 x 144": ((32, 144, 56, 56), 144, 3, 1, 144),
    "channels-first depthwise 3x3, 14 x 14 x 576": ((32, 576, 14, 14), 576, 3, 1, 576),  # with no 128-bit loads
}
_SMALL_RECURRENT = {f"{kind} 32 x 100 x {n}": (kind, 32, 100, n) for kind in ("lstm", "gru") for n in (48, 128)}
_ATTENTION = {
    "attention 32 x 12 x 128 x 64": (32, 12, 128, 64, False),
    "attention 8 x 12 x 1024 x 64, causal": (8, 12, 1024, 64, True),
    "attention 2 x 16 x 2048 x 128": (2, 16, 2048, 128, False),
}
_SCANS = {f"scan {n} x {t} x {c}": (n, t, c, 16) for n, t, c in ((1, 1024, 768), (8, 256, 256), (8, 1024, 1536))}
_ADAM = {f"adam {n} x {size:,}": (n, size) for n, size in ((300, 512), (60, 50_000), (1, 25_000_000))}
_PROXIMAL = {f"proximal {n:,} of 10^6 rows x {width}": (10**6, width, n) for n, width in ((1000, 16), (100_000, 96))}
CASES = {
    **_cases(matmul, {f"matmul {n}": (n, n, n) for n in (1024, 4096)}, float32=0.7, tf32=0.7, bfloat16=0.7),
    **_cases(conv, _DENSE, float32=0.7, tf32=0.7, bfloat16=0.7, defaults=None),
    **_cases(conv, _DEPTHWISE, float32=1, bfloat16=1, defaults=1),
    **_cases(channels_first_conv, _DENSE_PLANES, float32=0.7, tf32=0.7),
    **_cases(channels_first_conv, _DEPTHWISE_PLANES, float32=1),
    **_cases(recurrent, _SMALL_RECURRENT, float32=1, defaults=1),
    **_cases(recurrent, {"lstm 64 x 50 x 1024": ("lstm", 64, 50, 1024)}, float32=None, tf32=None, defaults=None),
    **_cases(attention, _ATTENTION, float32=None, bfloat16=0.7),
    **_cases(scan, _SCANS, float32=1),
    **_cases(huber, {f"huber {n:,}": (n,) for n in (1000, 10**6, 10**8)}, float32=1),
    **_cases(adam, _ADAM, float32=1),
    **_cases(proximal, _PROXIMAL, float32=1),
}
# The short benchmark: these sizes, in all their precisions.
SHORT = (
    "matmul 4096,", "conv 3x3, 56 x 56 x 64,", "depthwise 3x3, 56 x 56 x 144,", "lstm 32 x 100 x 128,",
    "attention 8 x 12 x 1024 x 64,", "scan 1 x 1024 x 768,", "huber 1,000,000,", "adam 60 x 50,000,",
    "proximal 1,000 of", "channels-first depthwise 3x3, 56 x 56 x 144,",
)  # fmt: skip


def check(case: Case, device: str = "cuda") -> None:
    """Raise an error unless hotloop's results are PyTorch's."""
    ours, peer = case.pair(device)
    for number, (array, theirs) in enumerate(zip(ours(), peer(), strict=True)):
        found, expected = array.get().astype(np.float32, copy=False), theirs.detach().float().cpu().numpy()
        if found.shape != expected.shape:
            raise AssertionError(f"result {number} must have shape {expected.shape}, got {found.shape}")
        error, tolerance = abs(found - expected).max() / abs(expected).max(), PRECISIONS[case.precision].tolerance
        if not error <= tolerance:
            raise AssertionError(f"result {number} may be off by {tolerance} of its largest element, got {error:.2g}")


def seconds(run: Callable[[], Any]) -> float:
    """The time of one call, in the best of five rounds of 50 ms."""

    def each(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    run()  # which plans, or chooses cuDNN's algorithm
    count = 1 + int(0.05 / each(3))
    return min(each(count) for _ in range(5))


def race(case: Case) -> tuple[float, float]:
    """The seconds that hotloop takes, and those that PyTorch does."""
    torch.backends.cudnn.benchmark = True
    ours, peer = case.pair()
    return seconds(ours), seconds(peer)


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def _outcome(worker: Worker, function: Callable[[Case], Any], name: str) -> Any:
    """The function's result for a case; or its `Failure`, which is printed as a row."""
    try:
        return worker.call(function, CASES[name])
    except Failure as failure:
        print(f"| {name} | | | | FAILED: {str(failure).splitlines()[0]} |", flush=True)
        return failure


def _agreeing(names: Sequence[str]) -> list[str]:
    with Worker(SECONDS_FOR_A_CASE) as worker:
        return [name for name in names if _outcome(worker, check, name) is None]


def table(names: Sequence[str]) -> bool:
    """Print each case's row as soon as it is known. Returns whether all have been timed."""
    print("| Case | hotloop, ms | PyTorch, ms | Ratio | Target |\n|---|--:|--:|--:|--:|", flush=True)
    cores = min(len(os.sched_getaffinity(0)), 16)  # each has a CUDA context, and the arrays of a case
    with ThreadPoolExecutor(cores) as pool:
        good = {name for share in pool.map(_agreeing, [names[i::cores] for i in range(cores)]) for name in share}
    with Worker(SECONDS_FOR_A_CASE) as worker:
        for name in [name for name in names if name in good]:
            if isinstance(times := _outcome(worker, race, name), Failure):
                good.remove(name)
                continue
            (ours, theirs), target = times, CASES[name].target
            verdict = "" if target is None else f"{target:.1f}x{' missed' * (theirs / ours < target)}"
            print(f"| {name} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}x | {verdict} |", flush=True)
    return len(good) == len(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases that have all these in their name")
    parser.add_argument("--part", choices=["short", "rest"], help="only one size of each operation, or only the others")
    arguments = parser.parse_args()
    names = [name for name in CASES if all(word in name for word in arguments.words)]
    if arguments.part:
        names = [name for name in names if name.startswith(SHORT) == (arguments.part == "short")]
    if not names:
        parser.error(f"no case has all of {arguments.words} in its name")
    print(machine(), end="\n\n")
    sys.exit(not table(names))


if __name__ == "__main__":
    main()
