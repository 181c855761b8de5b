"""Local response normalisation over the channels of channels-last pixels. An item is a block of pixels.

The terms of the windows' sums are written to scratch for the whole block, with zeros between the pixels. A window is
then a few shifted loads, long after the stores that they overlap.
"""

from hotloop.kernels.core import layout
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.problems import ResponseWindow

from .copying import fill
from .jit.compiler import inline
from .jit.integers import ceil_div, round_up
from .jit.memory import Ptr, Struct, struct
from .jit.target import VECTOR_BYTES
from .runtime.launcher import Item, Kernel, Schedule
from .simd.vector import Vec, fma, keep_first, lanes, load, load_first, sqrt, store, store_first
from .simd.vmath import exp, log
from .tuning import STRIP_BYTES


@struct
class Plan(Struct):
    pixels: int
    channels: int
    before: int  # the channels in a window before its centre, and after it
    after: int
    block: int  # pixels in an item
    margin: int  # zeros before each pixel's terms, and behind the last; whole vectors
    pitch: int
    size: int  # of the terms of a block. The backward pass has scratch for three


@inline
def _window(terms: Ptr, before: int, after: int) -> Vec:
    total = load(terms + -before)
    for k in range(1 - before, after + 1):
        total += load(terms + k)
    return total


@inline
def _inverse_power(x: Vec, beta: float) -> Vec:
    if beta == 0.75:  # AlexNet's, and so nearly everyone's
        root = sqrt(x)
        return 1.0 / (root * sqrt(root))
    return exp(log(x) * -beta)


@inline
def _squares(item: Item, p: Plan, x: Ptr) -> tuple[int, int, Ptr]:
    """Write the item's squares to scratch. Returns its first element, its number of pixels, and the squares."""
    first, squares = item.number * p.block * p.channels, item.scratch + p.margin
    pixels = min(p.block, p.pixels - item.number * p.block)
    fill(item.scratch, p.size, 0.0)
    for i in range(pixels):
        for c in range(0, p.channels, lanes(x)):
            value = load_first(x + (first + i * p.channels + c), p.channels - c)
            store(squares + (i * p.pitch + c), value * value)
    return first, pixels, squares


@Kernel
def normalise(item: Item, p: Plan, x: Ptr, k: float, alpha: float, beta: float, y: Ptr) -> None:
    first, pixels, squares = _squares(item, p, x)
    channels, pitch, before, after = p.channels, p.pitch, p.before, p.after
    for i in range(pixels):
        for c in range(0, channels, lanes(x)):
            at, n = first + i * channels + c, channels - c
            divisor = fma(_window(squares + (i * pitch + c), before, after), alpha, k)
            store_first(y + at, load_first(x + at, n) * _inverse_power(divisor, beta), n)


@Kernel
def normalise_backward(item: Item, p: Plan, dy: Ptr, x: Ptr, k: float, alpha: float, beta: float, dx: Ptr) -> None:
    first, pixels, squares = _squares(item, p, x)
    channels, pitch, before, after, terms = p.channels, p.pitch, p.before, p.after, squares + p.size
    directs = terms + p.size  # the part of each gradient that does not pass through a divisor
    fill(item.scratch + p.size, p.size, 0.0)
    for i in range(pixels):
        for c in range(0, channels, lanes(x)):
            at, n = first + i * channels + c, channels - c
            divisor = fma(_window(squares + (i * pitch + c), before, after), alpha, k)
            direct = load_first(dy + at, n) * _inverse_power(divisor, beta)
            store(directs + (i * pitch + c), direct)
            store(terms + (i * pitch + c), keep_first(direct * load_first(x + at, n) / divisor, n, 0.0))
    for i in range(pixels):
        for c in range(0, channels, lanes(x)):
            at, n = first + i * channels + c, channels - c
            through = _window(terms + (i * pitch + c), after, before) * load_first(x + at, n)
            store_first(dx + at, fma(through, -2 * alpha * beta, load(directs + (i * pitch + c))), n)


def response_norm(window: ResponseWindow, dy: Array | None, x: Array, result: Array) -> None:
    """Plan y from x if `dy` is None, and otherwise dx from dy and x. All are dense and channels-last."""
    itemsize = layout.widened(x).itemsize
    (before, after, *factors), channels, step = window, x.shape[1], VECTOR_BYTES // itemsize
    pixels, margin = x.size // channels, round_up(window.before, step)
    pitch = round_up(channels, step) + margin
    block = max(2 * STRIP_BYTES // (pitch * itemsize), 1)
    plan = Plan(pixels, channels, before, after, block, margin, pitch, margin + block * pitch)
    work = pixels * pitch // step * (30 + before + after)
    schedule = Schedule(ceil_div(pixels, block), scratch_bytes=3 * plan.size * itemsize, work=work)
    if dy is None:
        normalise.add_step(x.dtype, schedule, plan, x, *factors, result)
    else:
        normalise_backward.add_step(x.dtype, schedule, plan, dy, x, *factors, result)
