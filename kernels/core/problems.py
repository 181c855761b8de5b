"""Frozen descriptions of work, which an operation hands to a back end together with the views of its arrays."""

import math
from typing import Any, NamedTuple

from .strides import Shape

LARGEST_SIZE = 1 << 40  # the limit for an axis, a window, a stride or a padding
FORWARD, BACKWARD_DATA, BACKWARD_WEIGHTS = range(3)  # the passes of a convolution
MAX, AVERAGE, AVERAGE_WITH_PADDING, SUM = range(4)  # the kinds of pooling


class Slide(NamedTuple):
    """A sliding window along one axis, which maps `size` inputs to `out` outputs."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    after: int
    out: int


class Convolution(NamedTuple):
    """The geometry that a convolution's forward pass, data gradient and weight gradient share."""

    batch: int
    channels: int
    filters: int
    groups: int
    axes: tuple[Slide, ...]
    algorithm: str

    @property
    def x_shape(self) -> Shape:
        return self.batch, self.channels, *[axis.size for axis in self.axes]

    @property
    def y_shape(self) -> Shape:
        return self.batch, self.filters, *[axis.out for axis in self.axes]


class Link(NamedTuple):
    """One convolution of a chain, with its checked arguments."""

    g: Convolution
    w: Any
    snapshot: Any  # the `Scalar` of the `Packed` that w comes from, or None
    bias: Any
    epilogue: Any


class Noise(NamedTuple):
    """An operand of uniform random numbers in (0, 1). Each is a hash of a key and of its flat index modulo 2**32."""

    seed: Any  # an integer, which may be a run-time one
    shape: Shape
    stream: int = 0  # tells apart several operands that share a seed
    first_row: Any = 0  # for a part of a batch: the row of the whole batch at which it starts


class RandomOperand(NamedTuple):
    """A `Noise` as kernels take it. The key and the start are integers, or `Scalar`s."""

    shape: Shape
    key: Any
    start: Any  # the flat index of its first number

    @property
    def steps(self) -> Shape:
        """The stride of the flat index along each axis."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class ResponseWindow(NamedTuple):
    """Local response normalisation: `x / (k + alpha * s)**beta`, where s sums the squares of nearby channels."""

    before: int
    after: int
    k: float
    alpha: float
    beta: float


class Score(NamedTuple):
    """A traced function of attention's scaled score s, of the query's and the key's positions, and of the head."""

    source: str  # (s, i, j, head) -> (score,)
    with_slope: str  # (s, i, j, head) -> (score, its derivative with respect to s)


class Attention(NamedTuple):
    """The sizes and the options that both passes of attention share."""

    batch: int
    heads: int
    groups: int  # the heads of k and v. Head h of q uses number `h // (heads // groups)`
    queries: int
    keys: int
    features: int  # of a query and of a key
    value_features: int
    scale: float
    causal: bool  # whether query i sees only the keys j <= i
    score: Score | None
    dropout: float  # the rate
    # The key and the start of dropout's `RandomOperand`, whose shape is (N, H, T, S). They are integers, or `Scalar`s.
    random_key: Any
    random_start: Any
