"""Prints the rounding error of each convolution algorithm, as a Markdown table. Run it as a script."""

import numpy as np

from hotloop import kernels
from hotloop.kernels import reference

SHAPES = {
    "3x3, 56 x 56": ((4, 64, 56, 56), 3, 1),
    "3x3, 14 x 14": ((16, 256, 14, 14), 3, 1),
    "3x3 stride 2, 56 x 56": ((4, 64, 56, 56), 3, 2),
    "5x5, 28 x 28": ((8, 64, 28, 28), 5, 1),
    "3x3x3, 16 x 24 x 24": ((2, 32, 16, 24, 24), 3, 1),
    "7 taps, 2,000": ((4, 64, 2000), 7, 1),
    "11 taps, 2,000": ((4, 64, 2000), 11, 1),
}


def errors(shape: tuple[int, ...], taps: int, stride: int) -> list[float]:
    """The largest error in any of y, dx and dw, as a share of that array's largest value."""
    rng, options = np.random.default_rng(0), {"stride": stride, "padding": taps // 2}
    x, w = (rng.standard_normal(s, np.float32) for s in (shape, (shape[1], shape[1], *[taps] * (len(shape) - 2))))
    y = reference.conv(x, w, **options)
    dy = rng.standard_normal(y.shape, np.float32)
    exact, worst = (y, *reference.conv_backward(dy, x, w, **options)[:2]), []
    for dtype in np.float32, np.float64:
        for algorithm in "direct", "winograd":
            arrays, given = [array.astype(dtype) for array in (dy, x, w)], {**options, "algorithm": algorithm}
            ours = kernels.conv(*arrays[1:], **given), *kernels.conv_backward(*arrays, **given)[:2]
            worst.append(max(abs(a - b).max() / abs(b).max() for a, b in zip(ours, exact, strict=True)))
    return worst


def window_error(shape: tuple[int, ...], taps: int, stride: int, dtype: type) -> float:
    """Winograd's largest error in y, as a share of its window's largest input times its filter's absolute sum.

    Half of the blocks of pixels are as much larger than the rest as the guard allows. Each filter has one dominant
    weight, so that no errors average out.
    """
    rng, rank, options = np.random.default_rng(0), len(shape) - 2, {"stride": stride, "padding": taps // 2}
    scales = rng.choice([1.0, 31.9], (shape[0], 1, *[size // taps + 1 for size in shape[2:]]))
    scales = np.kron(scales, np.ones([taps] * rank))[:, :, *map(slice, shape[2:])]
    x = (rng.choice([-1, 1], (shape[0], 16, *shape[2:])) * scales).astype(dtype)
    w = rng.uniform(0, 0.002, (64, 16, *[taps] * rank)).astype(dtype)
    w.reshape(64, -1)[np.arange(64), rng.integers(w[0].size, size=64)] = rng.uniform(0.5, 1, 64)
    errors = abs(kernels.conv(x, w, **options, algorithm="winograd") - reference.conv(x, w, **options))
    sums = w.reshape(64, -1).sum(1).reshape(-1, *[1] * rank)
    return (errors / reference.max_pool(scales, taps, **options) / sums).max()


if __name__ == "__main__":
    print("| Kernel and image | Channels | float32 direct | Winograd | float64 direct | Winograd |\n|---|" + "--:|" * 5)
    for name, case in SHAPES.items():
        print(f"| {name} | {case[0][1]} | {' | '.join(f'{error:.0e}' for error in errors(*case))} |")
    for dtype in np.float32, np.float64:
        worst = max(window_error(*case, dtype) for case in SHAPES.values())
        print(f"\nIn {dtype.__name__}, an output is off by up to {worst:.0e} of its window's bound.", end="")
    print()
