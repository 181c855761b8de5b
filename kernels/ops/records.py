"""One record for each differentiable operation, from which come the tape's wrappers and the bridges to frameworks.

A record relies on how operations name their parameters. A backward function has the gradient of the result `y` as
`dy`, and whatever else it needs under the name that this has among the forward function's parameters or results. So its
signature says what is to be saved.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotloop.kernels.core import geometry
from hotloop.kernels.core.checks import DType, Shape
from hotloop.kernels.core.dtypes import widened
from hotloop.kernels.formulas.losses import ElementLoss

from . import activation as _activation
from . import attention as _attention
from . import batch_norm as _batch_norm
from . import conv as _conv
from . import conv_transpose as _conv_transpose
from . import dropout as _dropout
from . import elementwise as _elementwise
from . import loss as _loss
from . import matmul as _matmul
from . import norm as _norm
from . import pool as _pool
from . import recurrent as _recurrent
from . import rowwise as _rowwise
from . import scan as _scan
from . import softmax as _softmax
from . import sparse as _sparse
from . import upsample as _upsample

Named = Mapping[str, Any]  # arguments or results, by name


class _Signature:
    """A function's parameters, for calls by name in a fraction of the time that `inspect` takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        parameters = self.parameters.values()
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
        self.takes_any_option = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def call(self, arguments: Named) -> Any:
        """Arguments go by position where they can, which is how an operation finds its plan soonest."""
        options, args = dict(arguments), []
        for name in self.positional:
            if name not in options:
                break
            args.append(options.pop(name))
        return self.function(*args, *options.pop(self.variadic, ()), **options)


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    # The arguments that have gradients, in the backward function's order. A last one may be "*name", for a tuple.
    operands: tuple[str, ...]
    # From the forward function's arguments, as keywords, to the shape of each result that is an array. It reads only
    # the tensors' `shape`, whose sizes may be symbolic. Without it, there is one result, like the first operand.
    shapes: Callable[..., list[Shape]] | None = None
    results: tuple[str, ...] = ("y",)  # those that have gradients
    by_products: tuple[str, ...] = ()  # the results after those
    # For each result that may not have the first operand's dtype, a function from that dtype to the result's.
    dtypes: Mapping[str, Callable[[DType], DType]] = dataclasses.field(default_factory=dict)
    # From the forward function's arguments to those of the backward function that no name in common provides.
    implied: Callable[[Named], Named] | None = None

    @functools.cached_property
    def _forward(self) -> _Signature:
        return _Signature(self.forward)

    @functools.cached_property
    def _backward(self) -> _Signature:
        return _Signature(self.backward)

    @functools.cached_property
    def all_results(self) -> tuple[str, ...]:
        return self.results + self.by_products

    @functools.cached_property
    def saved_results(self) -> list[str]:
        """The results that the backward function cannot do without."""
        required = self._backward.parameters.keys() - self._backward.defaults.keys()
        return [name for name in self.all_results if name in required]

    def takes(self, name: str) -> bool:
        """Whether the forward function has this parameter."""
        return name in self._forward.parameters

    def _saves(self, name: str) -> bool:
        """Whether the backward function reads the forward function's argument of this name."""
        if name in self._backward.parameters:
            return name != "out"
        return self._backward.takes_any_option and not self.takes(name)

    def bind(self, args: Sequence[Any], options: Named) -> dict[str, Any]:
        """The arguments of `forward(*args, **options)` by name."""
        positional, variadic = self._forward.positional, self._forward.variadic
        arguments = dict(zip(positional, args, strict=False), **options)
        if variadic:
            arguments[variadic] = tuple(args[len(positional) :])
        elif len(arguments) != len(args) + len(options):
            inspect.signature(self.forward).bind(*args, **options)  # raises Python's own TypeError
        return arguments

    def operands_in(self, arguments: Named) -> list[Any]:
        """The operands in the order of their gradients, with None for those that are absent."""
        operands, last = [*map(arguments.get, self.operands)], self.operands[-1]
        return [*operands[:-1], *arguments.get(last[1:], ())] if last[0] == "*" else operands

    def with_operands(self, arguments: Named, operands: Sequence[Any]) -> dict[str, Any]:
        """The arguments, with these in place of `operands_in(arguments)`."""
        replaced = dict(arguments)
        for index, name in enumerate(self.operands):
            if name in replaced:
                replaced[name] = operands[index]
            elif name[0] == "*" and name[1:] in replaced:
                replaced[name[1:]] = tuple(operands[index:])
        return replaced

    def result_shapes(self, arguments: Named) -> list[Shape]:
        if self.shapes is None:
            return [tuple(arguments[self.operands[0]].shape)]
        return self.shapes(**{**self._forward.defaults, **arguments})

    def result_dtype(self, name: str, first: DType) -> DType:
        """A result's dtype, where the first operand has the dtype `first`."""
        return self.dtypes[name](first) if name in self.dtypes else first

    def run(self, arguments: Named) -> dict[str, Any]:
        """The forward function's results by name."""
        made, names = self._forward.call(arguments), self.all_results
        return dict(zip(names, made, strict=True)) if len(names) > 1 else {names[0]: made}

    def gradients(self, arguments: Named, results: Named, upstream: Sequence[Any], **options: Any) -> Sequence[Any]:
        """The operands' gradients, from the `upstream` ones of the results. `options` are `needs`, `out` and the like.

        `results` may leave out one that the backward function can do without.
        """
        parameters = self._backward.parameters
        given = {name: value for name, value in arguments.items() if self._saves(name)}
        given.update([(name, value) for name, value in results.items() if name in parameters])
        given.update([("d" + name, gradient) for name, gradient in zip(self.results, upstream, strict=True)])
        given.update(self.implied(arguments) if self.implied else (), **options)
        return self._backward.call(given)


# The shapes of results.


def _conv_shapes(x: Any, w: Any, stride: Any, padding: Any, dilation: Any, **_: Any) -> list[Shape]:
    axes = geometry.slides(x.shape[2:], w.shape[2:], stride, padding, dilation)
    return [geometry.output_shape(x.shape[0], w.shape[0], axes)]


def _conv_transpose_shapes(
    x: Any, w: Any, stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: int, **_: Any
) -> list[Shape]:
    axes = geometry.transposed_slides(x.shape[2:], w.shape[2:], stride, padding, output_padding, dilation)
    return [(x.shape[0], w.shape[1] * groups, *[axis.size for axis in axes])]


def _pool_shapes(
    x: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, **_: Any
) -> list[Shape]:
    axes = _pool.pool_slides(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    return [geometry.output_shape(x.shape[0], x.shape[1], axes)]


def _loss_shapes(name: str, predictions: Any, reduction: str, from_logits: bool = False, **_: Any) -> list[Shape]:
    if reduction != "none":
        return [()]
    kind = _loss.choose(name, {"from_logits": True} if from_logits else {}).kind
    return [tuple(predictions.shape if isinstance(kind, ElementLoss) else kind.shape(predictions))]


def _sequence_shapes(x: Any, w_hh: Any, **_: Any) -> list[Shape]:
    """The shapes of a recurrent layer's y and last h."""
    return [(*x.shape[:2], w_hh.shape[1]), (x.shape[0], w_hh.shape[1])]


def _lstm_shapes(w_hh: Any, **arguments: Any) -> list[Shape]:
    y, h = _sequence_shapes(w_hh=w_hh, **arguments)
    return [y, h, (h[0], w_hh.shape[0] // 4)]


def _cell_shapes(cell: Any, **arguments: Any) -> list[Shape]:
    y, h = _sequence_shapes(**arguments)
    return [y, h, (cell.states, *h)]


# The records, each under its operation's name.

activate = Record(_activation.activate, _activation.activate_backward, ("x",))
attention = Record(
    _attention.attention,
    _attention.attention_backward,
    ("q", "k", "v", "mask"),
    lambda q, v, **_: [(*q.shape[:3], v.shape[3]), tuple(q.shape[:3])],
    by_products=("logsumexp",),
    dtypes={"logsumexp": widened},
)
avg_pool = Record(_pool.avg_pool, _pool.avg_pool_backward, ("x",), _pool_shapes)
batch_norm = Record(
    _batch_norm.batch_norm,
    _batch_norm.batch_norm_backward,
    ("x", "weight", "bias"),
    lambda x, **_: [tuple(x.shape), (x.shape[1],), (x.shape[1],)],
    by_products=("mean", "var"),
    dtypes={"mean": widened, "var": widened},
    implied=lambda arguments: {"training": arguments.get("mean") is None},
)
conv = Record(_conv.conv, _conv.conv_backward, ("x", "w", "bias", "*operands"), _conv_shapes)
conv_transpose = Record(
    _conv_transpose.conv_transpose,
    _conv_transpose.conv_transpose_backward,
    ("x", "w", "bias", "*operands"),
    _conv_transpose_shapes,
)
dropout = Record(_dropout.dropout, _dropout.dropout_backward, ("x",))
elementwise = Record(
    _elementwise.elementwise,
    _elementwise.elementwise_backward,
    ("*operands",),
    lambda operands, **_: [_elementwise.common_shape([getattr(operand, "shape", ()) for operand in operands])],
)
embedding = Record(
    _sparse.embedding,
    _sparse.embedding_backward,
    ("table",),
    lambda table, indices, **_: [(*indices.shape, *table.shape[1:])],
)
group_norm = Record(_norm.group_norm, _norm.group_norm_backward, ("x", "weight", "bias"))
gru = Record(
    _recurrent.gru,
    _recurrent.gru_backward,
    ("x", "w_ih", "w_hh", "b_ih", "b_hh", "h0"),
    _sequence_shapes,
    results=("y", "h"),
    by_products=("saved",),
)
huber_loss = Record(
    _loss.huber_loss,
    _loss.huber_loss_backward,
    ("predictions", "labels", "weights"),
    functools.partial(_loss_shapes, "huber"),
    results=("loss",),
)
layer_norm = Record(_norm.layer_norm, _norm.layer_norm_backward, ("x", "weight", "bias"))
local_response_norm = Record(_norm.local_response_norm, _norm.local_response_norm_backward, ("x",))
loss = Record(_loss.loss, _loss.loss_backward, ("predictions", "labels", "weights"), _loss_shapes, results=("loss",))
lp_pool = Record(_pool.lp_pool, _pool.lp_pool_backward, ("x",), _pool_shapes)
lstm = Record(
    _recurrent.lstm,
    _recurrent.lstm_backward,
    ("x", "w_ih", "w_hh", "bias", "h0", "c0", "peephole", "w_hr"),
    _lstm_shapes,
    results=("y", "h", "c"),
    by_products=("saved",),
)
matmul = Record(
    _matmul.matmul,
    _matmul.matmul_backward,
    ("a", "b", "bias", "*operands"),
    lambda a, b, **_: [_matmul.product_shapes(a.shape, b.shape)[1]],
)
max_pool = Record(_pool.max_pool, _pool.max_pool_backward, ("x",), _pool_shapes)
prelu = Record(_elementwise.prelu, _elementwise.prelu_backward, ("x", "weight"))
recurrent = Record(
    _recurrent.recurrent,
    _recurrent.recurrent_backward,
    ("x", "w_ih", "w_hh", "b_ih", "b_hh", "h0", "state0", "params"),
    _cell_shapes,
    results=("y", "h", "state"),
    by_products=("saved",),
)
rms_norm = Record(_norm.rms_norm, _norm.rms_norm_backward, ("x", "weight"))
rnn = Record(
    _recurrent.rnn,
    _recurrent.rnn_backward,
    ("x", "w_ih", "w_hh", "bias", "h0", "gain"),
    _sequence_shapes,
    results=("y", "h"),
    by_products=("saved",),
)
rowwise = Record(_rowwise.rowwise, _rowwise.rowwise_backward, ("*operands",), _rowwise.result_shapes)
selective_scan = Record(
    _scan.selective_scan,
    _scan.selective_scan_backward,
    ("x", "delta", "a", "b", "c", "d", "h0"),
    _scan.result_shapes,
    results=("y", "h"),
    by_products=("saved",),
    dtypes={"saved": widened},
)
softmax = Record(_softmax.softmax, _softmax.softmax_backward, ("x",))
softmax_cross_entropy = Record(
    _loss.softmax_cross_entropy,
    _loss.softmax_cross_entropy_backward,
    ("logits", "labels", "weights"),
    lambda logits, reduction, **_: _loss_shapes("mcxent", logits, reduction, from_logits=True),
    results=("loss",),
)
upsample = Record(
    _upsample.upsample,
    _upsample.upsample_backward,
    ("x",),
    lambda x, scale_factor, **_: [_upsample.upsampled_shape(x.shape, scale_factor)],
)
