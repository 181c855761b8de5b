"""The operations of the reverse-mode tape, for `SameDiffLayer` and its kin. See docs/extending.md.

Those that are named after a kernel take its arguments, without `out`, and those of `kernels.math` work element-wise.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels import math as formulas
from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import copying
from hotloop.kernels.ops import recurrent as ops_recurrent
from hotloop.kernels.ops.batch_norm import with_channels

from . import activations
from .autodiff.recording import Node
from .autodiff.variable import Variable, elementwise, like, matmul, values_of
from .core import moments

__all__ = [
    "Variable", "activate", "avg_pool", "batch_norm", "clip", "concatenate", "conv", "conv_transpose", "elementwise",
    "embedding", "erf", "exp", "expm1", "gru", "huber_loss", "layer_norm", "local_response_norm", "log", "log1p",
    "loss", "lp_pool", "lstm", "matmul", "max_pool", "maximum", "minimum", "pad", "recurrent", "relu", "rnn", "sigmoid",
    "sign", "softmax", "softmax_cross_entropy", "softplus", "sqrt", "stack", "stop_gradient", "tanh", "upsample",
    "where",
]  # fmt: skip

_Operation = Callable[..., Variable]


def _lifted(formula: Any) -> _Operation:
    return lambda *operands: elementwise(formula, *operands)


clip, erf, exp, expm1 = map(_lifted, (formulas.clip, formulas.erf, formulas.exp, formulas.expm1))
log, log1p, maximum, minimum = map(_lifted, (formulas.log, formulas.log1p, formulas.maximum, formulas.minimum))
relu, sigmoid, sign, softplus = map(_lifted, (formulas.relu, formulas.sigmoid, formulas.sign, formulas.softplus))
sqrt, tanh, where = map(_lifted, (formulas.sqrt, formulas.tanh, formulas.where))


def _value(x: Any, name: str = "x") -> Array:
    if not isinstance(x, Variable):
        raise TypeError(f"{name} must be a tape.Variable, got {type(x).__name__}")
    return x.value


def _check_parts(parts: Any) -> None:
    if not (isinstance(parts, tuple | list) and parts and all(hasattr(part, "ndim") for part in parts)):
        raise TypeError(f"parts must be a list of at least one variable or array, got {parts!r}")


def stop_gradient(x: Variable) -> Variable:
    return Variable(_value(x))


def concatenate(parts: Sequence[Any], axis: int = 0) -> Variable:
    _check_parts(parts)
    arrays = values_of(*parts)
    (axis,) = checks.axes("axis", [axis], arrays[0].ndim)
    if len({(a.ndim, a.shape[:axis], a.shape[axis + 1 :]) for a in arrays}) > 1:
        raise ValueError(f"parts must have one shape but for axis {axis}, got {[a.shape for a in arrays]}")
    ends = np.cumsum([a.shape[axis] for a in arrays]).tolist()
    places = [(*[slice(None)] * axis, slice(end - a.shape[axis], end)) for a, end in zip(arrays, ends, strict=True)]
    y = like(arrays[0], (*arrays[0].shape[:axis], ends[-1], *arrays[0].shape[axis + 1 :]))
    for array, place in zip(arrays, places, strict=True):
        copying.copy(checks.real("each of parts", array, y), y[place])
    return Variable(y, parts, lambda dy, _: [dy[place] for place in places])


def stack(parts: Sequence[Any], axis: int = 0) -> Variable:
    _check_parts(parts)
    (axis,) = checks.axes("axis", [axis], parts[0].ndim + 1)
    return concatenate([part.reshape(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts], axis)


def pad(x: Variable, widths: Sequence[Sequence[int]]) -> Variable:
    """x with zeros round it. `widths` has a (before, after) for each axis."""
    if np.array(widths, object).shape != (_value(x).ndim, 2):
        raise ValueError(f"widths must have a pair for each of {x.ndim} axes, got {widths!r}")
    pairs = [(checks.integer("widths", first, 0), checks.integer("widths", last, 0)) for first, last in widths]
    inside = tuple(slice(first, first + n) for (first, _), n in zip(pairs, x.shape, strict=True))
    y = like(x.value, tuple(sum(pair) + n for pair, n in zip(pairs, x.shape, strict=True)))
    for axis, span in enumerate(inside):
        y[*inside[:axis], : span.start] = y[*inside[:axis], span.stop :] = 0
    copying.copy(x.value, y[inside])
    return Variable(y, [x], lambda dy, _: [dy[inside]])


def activate(x: Variable, activation: activations.Activation, rng: np.random.Generator | None = None) -> Variable:
    """Any activation that a layer takes. A random one draws from `rng`, or is as at inference."""
    activations.check(activation)
    y, vjp = activations.apply(activation, _value(x), rng)
    return Variable(y, [x], lambda dy, _: [vjp(dy)])


def softmax(x: Variable, *, axis: int = -1) -> Variable:
    y = kernels.softmax(_value(x), axis=axis)
    return Variable(y, [x], lambda dy, _: kernels.softmax_backward(dy, y, axis=axis))


def embedding(table: Variable, indices: Any) -> Variable:
    rows = _value(table, "table")

    def vjp(dy: Array, _: Any) -> Any:
        return kernels.embedding_backward(dy, rows, indices, out=[layout.empty(rows.shape, rows)])

    return Variable(kernels.embedding(rows, indices), [table], vjp)


def _of_one(forward: Callable[..., Array], backward: Callable[..., Any]) -> _Operation:
    def operation(x: Variable, *args: Any, **options: Any) -> Variable:
        value = _value(x)
        return Variable(forward(value, *args, **options), [x], lambda dy, _: backward(dy, value, *args, **options))

    return operation


avg_pool = _of_one(kernels.avg_pool, kernels.avg_pool_backward)
local_response_norm = _of_one(kernels.local_response_norm, kernels.local_response_norm_backward)
lp_pool = _of_one(kernels.lp_pool, kernels.lp_pool_backward)
max_pool = _of_one(kernels.max_pool, kernels.max_pool_backward)
upsample = _of_one(kernels.upsample, kernels.upsample_backward)


def _convolution(forward: Callable[..., Array], backward: Callable[..., Any]) -> _Operation:
    def operation(x: Any, w: Any, bias: Any = None, **options: Any) -> Variable:
        *given, shift = values_of(x, w, bias)
        y = forward(*given, shift, **options)
        return Variable(
            y, (x, w, bias), lambda dy, needs: backward(dy, *given, bias=shift, y=y, needs=needs, **options)
        )

    return operation


conv = _convolution(kernels.conv, kernels.conv_backward)
conv_transpose = _convolution(kernels.conv_transpose, kernels.conv_transpose_backward)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Variable:
    a, gain, shift = values_of(x, weight, bias)
    y = kernels.layer_norm(a, gain, shift, eps=eps)
    return Variable(
        y, (x, weight, bias), lambda dy, needs: kernels.layer_norm_backward(dy, a, gain, eps=eps, needs=needs)
    )


def batch_norm(x: Any, weight: Any = None, bias: Any = None, **options: Any) -> Variable:
    """The `y` of `kernels.batch_norm`. Without the constants `mean` and `var`, it uses the batch's statistics."""
    given, measured = values_of(x, weight, bias), options.get("mean") is None
    shared = moments.measure(with_channels(given[0]), None) if measured and options.get("var") is None else None
    statistics: Any = {} if shared is None else {"mean": shared.mean, "var": shared.var}
    y, mean, var = kernels.batch_norm(*given, **options | statistics)
    options = {name: value for name, value in options.items() if name not in ("mean", "var")}

    def vjp(dy: Array, needs: list[bool]) -> Any:
        if shared is not None:
            return moments.backward(dy, given[0], given[1], given[2], shared, None, needs=needs, **options)
        return kernels.batch_norm_backward(dy, *given, mean=mean, var=var, training=measured, needs=needs, **options)

    return Variable(y, (x, weight, bias), vjp)


def loss(name: str, predictions: Any, labels: Any, weights: Any = None, **options: Any) -> Variable:
    a, y, w = values_of(predictions, labels, weights)
    if hasattr(labels, "flags") and labels.dtype.kind in "iu" and labels.ndim < getattr(a, "ndim", 0):  # class numbers
        y = labels

    def vjp(dy: Array, needs: list[bool]) -> Any:
        return kernels.loss_backward(name, a, y, w, dloss=dy, needs=needs, **options)

    return Variable(kernels.loss(name, a, y, w, **options), (predictions, labels, weights), vjp)


def huber_loss(predictions: Any, labels: Any, weights: Any = None, **options: Any) -> Variable:
    return loss("huber", predictions, labels, weights, **options)


def softmax_cross_entropy(logits: Any, labels: Any, weights: Any = None, **options: Any) -> Variable:
    return loss("mcxent", logits, labels, weights, from_logits=True, **options)


def _recurrence(forward: Any, backward: Any, fields: Sequence[str]) -> Callable[..., tuple[Variable, ...]]:
    signature, names = inspect.signature(forward), [field.removeprefix("d") for field in fields]

    def operation(*args: Any, **options: Any) -> tuple[Variable, ...]:
        """The kernel's results, without `saved`."""
        given = signature.bind(*args, **options).arguments
        parents = [given.get(name) for name in names]
        training = any(isinstance(parent, Variable) and parent.tracked for parent in parents)
        result = forward(**given | dict(zip(names, values_of(*parents), strict=True)), training=training)
        *outputs, saved = result
        keywords = [f"d{field}" for field in result._fields[:-1]]
        whole = Node(
            None, parents, lambda d, needs: backward(saved=saved, needs=needs, **dict(zip(keywords, d, strict=True)))
        )

        def part(index: int) -> Variable:
            return Variable(outputs[index], [whole], lambda d, _: [tuple(d if i == index else None for i in places)])

        places = range(len(outputs))
        return tuple(map(part, places))

    return operation


gru = _recurrence(kernels.gru, kernels.gru_backward, ops_recurrent.GruGradients._fields)
lstm = _recurrence(kernels.lstm, kernels.lstm_backward, ops_recurrent.LstmGradients._fields)
recurrent = _recurrence(kernels.recurrent, kernels.recurrent_backward, ops_recurrent.RecurrentGradients._fields)
rnn = _recurrence(kernels.rnn, kernels.rnn_backward, ops_recurrent.RnnGradients._fields)
