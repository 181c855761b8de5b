"""The operations of the reverse-mode tape, for `SameDiffLayer` and its kin. See docs/extending.md.

Those that are named after a kernel take its arguments, without `out`, and those of `kernels.math` work element-wise.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels import math as formulas
from hotloop.kernels.core import checks, layout
from hotloop.kernels.core.checks import ActivationLike, Array
from hotloop.kernels.ops import copying, records
from hotloop.kernels.ops.batch_norm import with_channels

from . import activations
from .autodiff.variable import Variable, elementwise, like, matmul, recorded, values_of
from .core import moments

__all__ = [
    "Variable", "activate", "avg_pool", "batch_norm", "clip", "concatenate", "conv", "conv_transpose", "cos",
    "elementwise", "embedding", "erf", "exp", "expm1", "group_norm", "gru", "huber_loss", "layer_norm",
    "local_response_norm", "log", "log1p", "loss", "lp_pool", "lstm", "matmul", "max_pool", "maximum", "minimum", "pad",
    "recurrent", "relu", "rms_norm", "rnn", "rowwise", "selective_scan", "sigmoid", "sign", "sin", "softmax",
    "softmax_cross_entropy", "softplus", "sqrt", "stack", "stop_gradient", "tanh", "upsample", "where",
]  # fmt: skip

_Operation = Callable[..., Variable]


def _lifted(formula: Any) -> _Operation:
    return lambda *operands: elementwise(formula, *operands)


clip, erf, exp, expm1 = map(_lifted, (formulas.clip, formulas.erf, formulas.exp, formulas.expm1))
log, log1p, maximum, minimum = map(_lifted, (formulas.log, formulas.log1p, formulas.maximum, formulas.minimum))
relu, sigmoid, sign, softplus = map(_lifted, (formulas.relu, formulas.sigmoid, formulas.sign, formulas.softplus))
cos, sin, sqrt, tanh, where = map(_lifted, (formulas.cos, formulas.sin, formulas.sqrt, formulas.tanh, formulas.where))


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
    return Variable(copying.concatenate(arrays, axis), parts, lambda dy, _: [dy[place] for place in places])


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
    activations.check("activation", activation)
    y, vjp = activations.apply(activation, _value(x), rng)
    return Variable(y, [x], lambda dy, _: [vjp(dy)])


def softmax(x: Variable, *, axis: int = -1) -> Variable:
    _value(x)
    return recorded(records.softmax, x, axis=axis)


def rowwise(formula: Callable[..., Any], *operands: Any, axis: int = -1) -> Any:
    """`kernels.rowwise` on the tape. It gives a variable, or a tuple of them if the formula returns a tuple."""
    return recorded(records.rowwise, formula, *operands, axis=axis)


def embedding(table: Variable, indices: Any) -> Variable:
    """The rows of a table at these indices. The table's gradient is dense."""
    rows = _value(table, "table")

    def vjp(dy: Array, _: Any) -> Any:
        return kernels.embedding_backward(dy, rows, indices, out=[layout.empty(rows.shape, rows)])

    return Variable(kernels.embedding(rows, indices), [table], vjp)


def _of_one_variable(record: records.Record) -> _Operation:
    def operation(x: Variable, *args: Any, **options: Any) -> Variable:
        _value(x)
        return recorded(record, x, *args, **options)

    return operation


avg_pool, lp_pool, max_pool = map(_of_one_variable, (records.avg_pool, records.lp_pool, records.max_pool))
local_response_norm, upsample = map(_of_one_variable, (records.local_response_norm, records.upsample))


def _recurrence(record: records.Record) -> Callable[..., tuple[Variable, ...]]:
    """A recurrent kernel on the tape, which gives the kernel's results without `saved`."""
    return lambda *args, **options: recorded(record, *args, **options)


gru, lstm, recurrent, rnn = map(_recurrence, (records.gru, records.lstm, records.recurrent, records.rnn))
selective_scan = _recurrence(records.selective_scan)


def conv(x: Any, w: Any, bias: Any = None, **options: Any) -> Variable:
    return recorded(records.conv, x, w, bias, **options)


def conv_transpose(x: Any, w: Any, bias: Any = None, **options: Any) -> Variable:
    return recorded(records.conv_transpose, x, w, bias, **options)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, activation: ActivationLike = None
) -> Variable:
    return recorded(records.layer_norm, x, weight, bias, eps=eps, activation=activation)


def rms_norm(x: Any, weight: Any = None, **options: Any) -> Variable:
    return recorded(records.rms_norm, x, weight, **options)


def group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, **options: Any) -> Variable:
    return recorded(records.group_norm, x, groups, weight, bias, **options)


def batch_norm(x: Any, weight: Any = None, bias: Any = None, **options: Any) -> Variable:
    """The `y` of `kernels.batch_norm`. Without the constants `mean` and `var`, it uses the batch's statistics."""
    given, measures = values_of(x, weight, bias), options.get("mean") is None and options.get("var") is None
    if (shared := moments.measure(with_channels(given[0]), None) if measures else None) is None:
        return recorded(records.batch_norm, x, weight, bias, **options)
    # Other processes have further rows of the batch.
    options = {name: value for name, value in options.items() if name not in ("mean", "var")}

    def vjp(dy: Array, needs: list[bool]) -> Any:
        return moments.backward(dy, given[0], given[1], given[2], shared, None, needs=needs, **options)

    return Variable(kernels.batch_norm(*given, mean=shared.mean, var=shared.var, **options).y, (x, weight, bias), vjp)


def loss(name: str, predictions: Any, labels: Any, weights: Any = None, **options: Any) -> Variable:
    if hasattr(labels, "flags") and labels.dtype.kind in "iu" and labels.ndim < np.ndim(values_of(predictions)[0]):
        labels = Variable(labels)  # class numbers, which as a constant would be converted to reals
    return recorded(records.loss, name, predictions, labels, weights, **options)


def huber_loss(predictions: Any, labels: Any, weights: Any = None, **options: Any) -> Variable:
    return loss("huber", predictions, labels, weights, **options)


def softmax_cross_entropy(logits: Any, labels: Any, weights: Any = None, **options: Any) -> Variable:
    return loss("mcxent", logits, labels, weights, from_logits=True, **options)
