"""How well `interop/torch/payoff.py` chooses: random convolutions within `enabled`, against PyTorch alone."""

import itertools
import math
import random
import statistics
import timeit

import torch

from hotloop.interop.torch import enabled, payoff


def random_convolution(choose):
    """x, w and the options of `torch.convolution`; or None if it is too large to time quickly."""
    rank, batch, channels = choose([1, 2, 2, 2, 3]), choose([1, 1, 2, 8, 32]), choose([3, 16, 32, 64, 128, 256, 512])
    side = choose({1: [8, 100, 500, 4000], 2: [4, 7, 14, 28, 56, 112], 3: [4, 8, 16]}[rank])
    taps, stride, transposed = choose([1, 1, 3, 3, 3, 4, 5, 7]), choose([1, 1, 2]), choose([False] * 5 + [True])
    taps += channels == 3 and taps < stride  # or PyTorch 2.13's backward pass can hang, if it is channels-last
    groups = choose([1, 1, 1, channels])
    filters = channels if groups > 1 else choose([3, 32, channels, 2 * channels])
    weights = (channels, filters // groups) if transposed else (filters, channels // groups)
    if max(batch * side**rank, 30) * max(math.prod(weights) * taps**rank, 100 * max(channels, filters)) > 1e8:
        return None
    x, w = torch.randn(batch, channels, *[side] * rank), torch.randn(*weights, *[taps] * rank)
    if rank > 1 and choose([False, True]):
        x, w = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) for tensor in (x, w))
    return x, w, (None, [stride] * rank, [(taps - 1) // 2] * rank, [1] * rank, transposed, [0] * rank, groups)


def best_time(call):
    times = timeit.repeat(call, number=1, repeat=2)
    while sum(times[1:]) < 0.01:
        times.append(timeit.timeit(call, number=1))
    return min(times)


def timings(x, w, options):
    """For inference and for training: whether the convolution moves, our time, and PyTorch's."""
    dy, leaves = torch.convolution(x, w, *options), [tensor.clone().requires_grad_() for tensor in (x, w)]
    calls = (
        lambda: torch.convolution(x, w, *options),
        lambda: torch.autograd.grad(torch.convolution(*leaves, *options), leaves, dy),
    )
    for is_training, call in enumerate(calls):
        moves = payoff.convolution(x, w, options[1], options[4], options[6], is_training)
        turns = [(enabled()(best_time)(call), best_time(call)) for _ in range(2)]
        yield moves, *map(min, zip(*turns, strict=True))


def test_random_convolutions(capsys):
    choose = random.Random(0).choice
    cases = itertools.islice(filter(None, iter(lambda: random_convolution(choose), ())), 200)
    inference, training = zip(*[timings(*case) for case in cases], strict=True)
    for name, found in ("inference", inference), ("training", training):
        ratios = [theirs / ours for moves, ours, theirs in found if moves]
        costs = [ours - theirs for moves, ours, theirs in found if not moves]
        with capsys.disabled():
            print(
                f"\n{name}: {len(ratios)} move, at {statistics.geometric_mean(ratios):.2f}x;",
                f"{sum(ratio < 0.9 for ratio in ratios)} are below 0.9x, and the lowest is at {min(ratios):.2f}x.",
                f"Handing one back takes {statistics.median(costs) * 1e6:.0f} µs.",
            )
