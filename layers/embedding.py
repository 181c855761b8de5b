"""Layers that look up rows of a table. Their cost follows the rows that a batch touches."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np

from hotloop import kernels
from hotloop._options import Count, Flag
from hotloop.kernels.core import devices
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import copying, mapping, sums
from hotloop.kernels.ops.sparse import checked_indices

from .activations import Activation
from .base.layer import Layer
from .base.passes import Result
from .core import context, masks
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias


@dataclasses.dataclass(eq=False)
class Embedding(Layer):
    activation: Activation = dataclasses.field(default="identity", kw_only=True)
    n_in: Count
    n_out: Count
    _: KW_ONLY
    has_bias: Flag = False

    _axes: ClassVar[int]  # of a batch of indices
    _blocks = True

    def _indices(self) -> int:
        return self._axes

    def output_shape(self, input_shape: Dims) -> Dims:
        steps = input_shape[: self._axes - 1]
        if len(steps) != self._axes - 1 or input_shape[self._axes - 1 :] not in ((), (1,)):
            need = "one index, of shape (1,)" if self._axes == 1 else "a sequence of indices, (T,) or (T, 1)"
            raise ValueError(f"the input must be {need}; got shape {input_shape}")
        return *steps, int(self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        table = ParamSpec((self.n_in, self.n_out), fans=(1, self.n_out))
        return {"W": table, "b": bias(self.n_out)} if self.has_bias else {"W": table}

    def rows_of(self, x: Array, mask: Array | None, name: str = "x") -> Array:
        """The checked indices. They may be given as whole reals, and anything may stand under the mask."""
        x = devices.to_host(x).reshape(x.shape[: self._axes])
        x = x if mask is None else np.where(mask.reshape(x.shape), x, 0)
        if x.dtype.kind == "f":
            exact = 2 ** (np.finfo(x.dtype).nmant + 1)
            if self.n_in > exact + 1:
                raise TypeError(f"{name} must hold integers, since {x.dtype} cannot tell {self.n_in} rows apart")
            if not (whole := (abs(x) <= exact) & (x == np.floor(x))).all():
                raise ValueError(f"{name} must hold whole numbers in [0, {self.n_in}), got {x[~whole][0]}")
        return checked_indices(name, x if x.dtype.kind in "iu" else x.astype(np.int64), self.n_in, x)

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        context.needs_values(x)  # the backward pass notes the rows that it writes
        params, indices = self.param_table(), self.rows_of(x, mask)
        z = kernels.embedding(params["W"], indices)
        if "b" in params:
            mapping.evaluate(lambda a, b: a + b, z, params["b"], out=z)

        def vjp(dz: Array, needs_dx: bool) -> None:
            if not (gradients := self._binding.gradients):
                return
            dz, rows, slot = copying.reshape(dz, (indices.size, self.n_out)), indices.ravel(), self._slots["W"]
            if "b" in gradients:
                copying.copy(sums.reduce_to(dz, (self.n_out,)), gradients["b"])
            stale: Any = ... if slot.exposed else rows[:0] if slot.rows is None else slot.rows
            gradients["W"][stale] = 0
            slot.rows = rows if mask is None else rows[masks.spread(mask, 2).ravel()]
            kernels.embedding_backward(dz, params["W"], rows, out=[gradients["W"]], accumulate=True)

        return Result(z, vjp).activated(self.activation, self._binding.random(training)).masked(mask)


class EmbeddingLayer(Embedding):
    """`activation(W[x] + b)` for an index of each example, (N, 1) or (N,). W is (n_in, n_out)."""

    _axes = 1


class EmbeddingSequenceLayer(Embedding):
    """`activation(W[x] + b)` for sequences of indices (N, T), giving (N, T, n_out). W is (n_in, n_out)."""

    _axes = 2
