"""How well `interop/torch/payoff.py` chooses: random convolutions and recurrent modules, against PyTorch alone."""

import collections
import copy
import functools
import itertools
import math
import random
import statistics
import timeit

import torch

from hotloop.interop.torch import accelerate, enabled, payoff, report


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
        case = f"x {[*x.shape]} with strides {x.stride()}, w {[*w.shape]}, {options[1:]}"
        yield moves, *map(min, zip(*turns, strict=True)), case


def print_ratios(name, found):
    """`found` has each case's ratio and its description."""
    mean, losers = statistics.geometric_mean(ratio for ratio, _ in found), [pair for pair in found if pair[0] < 0.9]
    print(f"\n{name}: {len(found)} cases at {mean:.2f}x, of which {len(losers)} are below 0.9x")
    for ratio, case in sorted(losers)[:10]:
        print(f"  {ratio:.2f}x  {case}")


def test_random_convolutions(capsys):
    choose = random.Random(0).choice
    cases = itertools.islice(filter(None, iter(lambda: random_convolution(choose), ())), 200)
    inference, training = zip(*[timings(*case) for case in cases], strict=True)
    for name, found in ("inference", inference), ("training", training):
        costs = [ours - theirs for moves, ours, theirs, _ in found if not moves]
        with capsys.disabled():
            print_ratios(name, [(theirs / ours, case) for moves, ours, theirs, case in found if moves])
            print(f"Handing one back takes {statistics.median(costs) * 1e6:.0f} µs.")


def random_recurrence(choose):
    """A layer or a cell of `torch.nn`, and its input; or None if it is too large to time quickly."""
    kind, is_cell = choose(["RNN", "GRU", "LSTM"]), choose([False, True])
    features, units, batch = choose([16, 128, 512]), choose([16, 64, 256, 512, 1024]), choose([1, 1, 4, 16, 64, 256])
    steps = () if is_cell else (choose([1, 2, 10, 50]),)
    if math.prod(steps) * batch * units * (features + units) > 1e8:
        return None
    return getattr(torch.nn, kind + "Cell" * is_cell)(features, units), torch.randn(*steps, batch, features)


def passes(module, x, is_training):
    with torch.set_grad_enabled(is_training):
        y = module(x)
    if is_training:
        torch.autograd.grad((y[0] if isinstance(y, tuple) else y).sum(), [*module.parameters()])


def test_random_recurrences(capsys):
    choose, found = random.Random(0).choice, collections.defaultdict(list)
    for module, x in itertools.islice(filter(None, iter(lambda: random_recurrence(choose), ())), 200):
        accelerated = accelerate(copy.deepcopy(module))
        for is_training in False, True:
            calls = [functools.partial(passes, way, x, is_training) for way in (accelerated, module)]
            ours, theirs = map(min, zip(*[[*map(best_time, calls)] for _ in range(2)], strict=True))
            moved = "layers that move" if x.ndim == 3 else "cells that move"
            case = f"{module}, {[*x.shape]}, {'training' if is_training else 'inference'}"
            found[moved if report(accelerated)[0].moved else "calls that PyTorch keeps"].append((theirs / ours, case))
    with capsys.disabled():
        for name, ratios in found.items():
            print_ratios(name, ratios)
