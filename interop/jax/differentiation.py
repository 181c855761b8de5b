"""From an operation's record to a function of JAX's arrays that `jax.grad` can differentiate."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from hotloop.kernels.ops.records import Record

from . import ffi


class _Call(NamedTuple):
    record: Record
    names: tuple[str, ...]  # of the arrays
    options: dict[str, Any]

    def results(self, arrays: tuple[Any, ...], training: bool) -> list[Any]:
        named = dict(zip(self.names, arrays, strict=True))
        options = self.options | ({"training": training} if self.record.takes("training") else {})
        outs = [jax.ShapeDtypeStruct(shape, arrays[0].dtype) for shape in self.record.result_shapes(named | options)]
        return ffi.call(self.record, outs, [], named, options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(call: _Call, *arrays: Any) -> list[Any]:
    return call.results(arrays, False)[: len(call.record.results)]


def _forward(call: _Call, *primals: Any) -> tuple[list[Any], Any]:
    record, arrays = call.record, tuple(None if primal is None else primal.value for primal in primals)
    results = call.results(arrays, True)
    saved = [results[record.all_results.index(name)] for name in record.saved_results]
    # Residuals become arrays, but their structure stays static: so () and None stand for True and False.
    needs = [() if primal is not None and primal.perturbed else None for primal in primals]
    return results[: len(record.results)], (saved, arrays, needs)


def _backward(call: _Call, residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    saved, arrays, needs = residuals
    upstream = [jnp.zeros(d.shape, d.dtype) if isinstance(d, SymbolicZero) else d for d in cotangents]
    outs = [None if needed is None else array for array, needed in zip(arrays, needs, strict=True)]
    return tuple(
        ffi.call(call.record, outs, upstream + saved, dict(zip(call.names, arrays, strict=True)), call.options)
    )


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


def apply(record: Record, arrays: dict[str, Any], **options: Any) -> list[Any]:
    """An operation's differentiable results. `arrays` has its operands in order, and then any other arrays."""
    return _apply(_Call(record, tuple(arrays), options), *arrays.values())
