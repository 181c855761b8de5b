"""`accelerate`: JAX's own convolutions on our kernels.

Nothing that JAX traces is replaced. An accelerated function runs under XLA metadata, which JAX records in each
equation, hands on to that equation's derivatives, and makes part of the keys of jit's caches. Our rule for lowering a
convolution on the CPU looks for that mark, and passes any other convolution to JAX's rule. So JAX's transformations see
the function that they would have seen anyway.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from . import ffi
from .convolutions import WEIGHT_GRADIENT, General

P = ParamSpec("P")
R = TypeVar("R")

_WHERE_FASTER = "where faster"  # a mark; any other is an `algorithm`, with which even the smallest convolution moves
_LEAST_PRODUCTS = 1 << 15  # fewer take XLA less time than a foreign call does
# With few rows, packing the weights costs as much as XLA's whole matrix product; more so if they exceed the cache.
_FEW_ROWS, _FEW_ROWS_OF_LARGE_WEIGHTS, _LARGE_WEIGHTS = 8, 32, 1 << 21
_FEW_CHANNELS = 4  # which would leave most lanes of our vectors empty
_decisions: dict[str, str] = {}


def marked(mark: str) -> contextlib.AbstractContextManager[None]:
    """A context in which the convolutions that JAX traces or runs get this mark."""
    _register_rule()
    return set_xla_metadata(hotloop=mark)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """A context in which this thread's code runs as if it were the body of an accelerated function."""
    with marked(_WHERE_FASTER):
        yield


def accelerate(function: Callable[P, R]) -> Callable[P, R]:
    """The same function, with its convolutions and their derivatives on our kernels. The rest stays XLA's.

    The function may be any callable that uses JAX, such as a Flax model's `apply` or a Keras model's `fit`, and need
    not be traceable. Of a jitted function, the methods `lower`, `trace` and `eval_shape` are accelerated too.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")

    @functools.wraps(function, updated=functools.WRAPPER_UPDATES if inspect.isfunction(function) else ())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        with marked(_WHERE_FASTER):
            return function(*args, **kwargs)

    for name in "lower", "trace", "eval_shape":
        if callable(method := getattr(function, name, None)):
            setattr(accelerated, name, accelerate(method))
    if hasattr(function, "clear_cache"):
        accelerated.clear_cache = function.clear_cache  # type: ignore[attr-defined]
    return accelerated


def report() -> dict[str, str]:
    """Each distinct convolution that accelerated code has compiled for the CPU so far, and where it runs.

    A value is "hotloop", or "XLA: " and the reason.
    """
    return dict(_decisions)


def _description(general: General) -> str:
    options = {
        name: getattr(general, name) for name in ("stride", "lhs_dilation", "dilation", "groups", "batch_groups")
    }
    lhs, rhs, out = (f"{operand.array.dtype}{list(operand.array.shape)}" for operand in general[:3])
    given = [f", {name}={value}" for name, value in options.items() if np.any(np.not_equal(value, 1))]
    return f"{general.kind}: {lhs} * {rhs} -> {out}{''.join(given)}"


def _device_count(context: Any) -> int:
    axes = context.module_context.axis_context
    return axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices


def _xla_is_as_fast(general: General) -> bool:
    """Whether the convolution is tiny, or one that XLA runs as a product of vectors or of a thin matrix."""
    lhs, rhs, out = general[:3]
    if out.array.size * math.prod(rhs.shape[1:]) < _LEAST_PRODUCTS:
        return True
    if general.groups * general.batch_groups * math.prod(general.lhs_dilation) > 1:
        return False
    w, y = (out, rhs.exchanged()) if general.kind == WEIGHT_GRADIENT else (rhs, out)
    taps, pixels = math.prod(w.sizes), math.prod(y.sizes)
    if len(lhs.sizes) > 1 and taps > 1 and pixels > 1:
        return False
    filters, channels = w.shape[:2]
    if y.shape[0] * pixels <= (_FEW_ROWS_OF_LARGE_WEIGHTS if w.array.size > _LARGE_WEIGHTS else _FEW_ROWS):
        return True
    if general.kind == WEIGHT_GRADIENT:
        return filters == 1 and channels <= _FEW_CHANNELS
    return taps == 1 and (channels == 1 or max(filters, channels) <= _FEW_CHANNELS)


def _obstacle(context: Any, general: General, mark: str) -> str | None:
    """Why the convolution stays XLA's, or None if it moves."""
    arrays = [operand.array for operand in general[:3]]
    if {array.dtype.name for array in arrays} not in ({"float32"}, {"float64"}, {"bfloat16"}, {"float16"}):
        return "the kernels take one dtype for all three arrays: bfloat16, float16, float32 or float64"
    if not 3 <= arrays[0].ndim <= 5:
        return "the kernels take 1 to 3 spatial axes"
    if not all(array.size for array in arrays):
        return "an array is empty"
    if _device_count(context) > 1:
        return "the program runs on several devices"
    if not ffi.is_available():
        return "this jaxlib's foreign function interface is incompatible"
    if mark == _WHERE_FASTER and _xla_is_as_fast(general):
        return "it is as fast for these shapes"
    return None


def _lower(jax_rule: Callable[..., Any], context: Any, lhs: Any, rhs: Any, **parameters: Any) -> Any:
    """Lower a `conv_general_dilated` for the CPU. An exported program must run without hotloop, and so keeps XLA's."""
    mark = (getattr(context.jaxpr_eqn_ctx, "xla_metadata", None) or {}).get("hotloop")
    if mark is None or context.module_context.lowering_parameters.for_export:
        return jax_rule(context, lhs, rhs, **parameters)
    # On one device, the sharding in an array's type means nothing.
    *operands, out = (jax.core.ShapedArray(aval.shape, aval.dtype) for aval in (*context.avals_in, *context.avals_out))
    general = General.of(*operands, out, parameters)  # type: ignore[call-arg]
    obstacle = _obstacle(context, general, mark)
    algorithm = mark
    if mark == _WHERE_FASTER:
        algorithm = "direct" if lax.Precision.HIGHEST in jax.tree.leaves(parameters["precision"]) else "auto"
        _decisions[_description(general)] = "hotloop" if obstacle is None else f"XLA: {obstacle}"
    if obstacle is not None:
        return jax_rule(context, lhs, rhs, **parameters)
    rule = mlir.lower_fun(lambda x, w: General.of(x, w, out, parameters).result(algorithm), multiple_results=False)
    return rule(context.replace(avals_in=operands, avals_out=[out]), lhs, rhs)


@functools.cache
def _register_rule() -> None:
    primitive = lax.conv_general_dilated_p
    entry = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings[primitive]
    mlir.register_lowering(primitive, functools.partial(_lower, entry.rule), platform="cpu")
