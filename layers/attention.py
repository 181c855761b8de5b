"""The layers that a transformer needs beside dense ones and norms: self-attention, and learned positions."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop._options import Count, Flag, Rate
from hotloop.kernels.core import devices, layout
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import copying

from . import noise, tape
from .autodiff.variable import Variable
from .base.layer import Layer
from .base.passes import Params, Result, masked
from .core import masks, shapes
from .core.shapes import Dims
from .core.trainable import ParamSpec, bias
from .feedforward import affine, dense_weight


@dataclasses.dataclass(eq=False)
class SelfAttentionLayer(Layer):
    """Multi-head self-attention, from sequences (T, F) to (T, n_out). Each head has `n_out / n_heads` features.

    W (3 n_out, F) and b give the queries, the keys and the values, in that order, and oW (n_out, n_out) and ob mix the
    heads' results, as in PyTorch's `MultiheadAttention`. With `causal`, a step sees only itself and earlier steps. In
    training, attention weights are dropped at the rate `attention_dropout`.
    """

    n_out: Count
    n_heads: Count = 1
    _: KW_ONLY
    causal: Flag = False
    attention_dropout: Rate = 0.0
    has_bias: Flag = True

    def output_shape(self, input_shape: Dims) -> Dims:
        if self.n_out % self.n_heads:
            raise ValueError(f"n_heads must divide n_out, which is {self.n_out}; got {self.n_heads}")
        return *shapes.spatial(input_shape, 1), int(self.n_out)

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        inputs, width = shapes.features(input_shape), self.n_out
        specs = {
            "W": dense_weight(3 * width, inputs)._replace(fans=(inputs, width)),
            "b": bias(3 * width),
            "oW": dense_weight(width, width),
            "ob": bias(width),
        }
        return {key: spec for key, spec in specs.items() if self.has_bias or spec.role != "bias"}

    def _heads(self, steps: Array) -> Array:
        """A view (N, heads, T, head's features) of an array (N, T, n_out)."""
        return copying.reshape(steps, (*steps.shape[:2], self.n_heads, self.n_out // self.n_heads)).swapaxes(1, 2)

    def _queries_keys_values(self, steps: Array) -> list[Array]:
        return [self._heads(steps[..., start : start + self.n_out]) for start in range(0, 3 * self.n_out, self.n_out)]

    def _forward(self, x: Array, training: bool, mask: Array | None) -> Result:
        projected = affine(self, masks.applied(x, mask), None)
        q, k, v = self._queries_keys_values(projected.value)
        present = None if mask is None else mask[:, None, None]
        options: dict[str, Any] = {"causal": self.causal}
        if self.attention_dropout and (rng := self._binding.random(training)) is not None:
            draws = noise.for_examples(x, rng)
            options |= {"dropout": self.attention_dropout, "seed": draws.seed, "first_row": draws.first_row}
        mixed = layout.empty((*x.shape[:2], self.n_out), x)
        y, logsumexp = kernels.attention(q, k, v, present, out=self._heads(mixed), **options)
        output = affine(self, mixed, None, bias_key="ob", weight_key="oW")

        def vjp(dy: Array, needs_dx: bool) -> Array | None:
            dmixed, dprojected = self._heads(output.vjp(dy, True)), layout.empty(projected.value.shape, x)
            out = *self._queries_keys_values(dprojected), None
            kernels.attention_backward(dmixed, q, k, v, present, y=y, logsumexp=logsumexp, out=out, **options)
            return projected.vjp(dprojected, needs_dx)

        return Result(output.value, vjp).masked(mask)


@dataclasses.dataclass(eq=False)
class PositionEmbeddingLayer(Layer):
    """Adds row t of W (max_length, F) to step t of each sequence. Under a mask, t counts from its first present one."""

    max_length: Count

    def output_shape(self, input_shape: Dims) -> Dims:
        shapes.spatial(input_shape, 1)  # the length is checked in each pass, since padding does not count
        return input_shape

    def declare(self, input_shape: Dims) -> dict[str, ParamSpec]:
        features = shapes.features(input_shape)
        return {"W": ParamSpec((self.max_length, features), fans=(1, features))}

    def _check_length(self, steps: int) -> None:
        if steps > self.max_length:
            raise ValueError(f"a sequence must have at most max_length={self.max_length} steps, got {steps}")

    def define(self, x: Variable, params: Params, mask: Array | None) -> Variable:
        if mask is None or not mask.size:
            self._check_length(x.shape[1])
            return x + params["W"][: x.shape[1]]
        present = np.broadcast_to(devices.to_host(mask), x.shape[:2])
        positions = np.where(present, np.arange(x.shape[1]) - present.argmax(axis=1, keepdims=True), 0)
        self._check_length(positions.max() + 1)
        return masked(x + tape.embedding(params["W"], positions), mask)
