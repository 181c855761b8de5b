"""Layers, vertices and functions such as a user would write."""

import dataclasses
import operator

from recurrences import odd_cell

from hotloop import kernels
from hotloop import layers as L
from hotloop.layers import tape

N = 4  # the examples in a batch


@dataclasses.dataclass(eq=False)
class Offset(L.Layer):
    """Adds a parameter to each value of a batch, so its gradient is that of the next layer's input."""

    _applies_mask = True  # so that hidden values, and their gradients, get through to the layer that is tested

    def declare(self, input_shape):
        return {"x": L.ParamSpec((N, *input_shape), 0.0)}

    def forward(self, x, training=False):
        return kernels.elementwise(operator.add, x, self.param_table()["x"])

    def backward(self, dy, needs_dx=True):
        self.gradient_table()["x"][...] = dy
        return dy


class Dot(L.BaseOutputLayer):
    """Its labels are the gradient of its input, also where that is hidden."""

    _applies_mask = True

    def output_mask(self, x, mask):
        return None

    def losses(self, logits, labels, weights):
        return kernels.elementwise(operator.mul, logits, labels.astype(logits.dtype))

    def loss_gradient(self, logits, labels, weights):
        return labels.astype(logits.dtype)


@dataclasses.dataclass(eq=False)
class Highway(L.SameDiffLayer):
    gain: float = 1.0

    def declare(self, input_shape):
        n = input_shape[-1]
        return {"b": L.ParamSpec((n,), role="bias"), "W": L.ParamSpec((n, n))}

    def define(self, x, params, mask):
        gate = tape.sigmoid(x @ params["W"].T + params["b"])
        return gate * tape.tanh(x) * self.gain + (1 - gate) * x


@dataclasses.dataclass(eq=False)
class Robust(L.SameDiffOutputLayer):
    def declare(self, input_shape):
        return {"W": L.ParamSpec((3, *input_shape)), "trust": L.ParamSpec((1, 3), 1.0, "other")}

    def define(self, x, params, mask):
        return x @ params["W"].T

    def define_loss(self, logits, labels, params):
        return tape.huber_loss(logits, labels, params["trust"] ** 2, delta=0.7, reduction="none")


@dataclasses.dataclass(eq=False)
class Bilinear(L.SameDiffGraphVertex):
    def declare(self, a, b):
        return {"W": L.ParamSpec((*a, *b))}

    def define(self, inputs, params, masks):
        return (inputs[0] @ params["W"]) * inputs[1]


def halves(x):
    return x[:, 1:] - x[:, :-1]


def gate(a, b):
    return a * tape.sigmoid(b)


CUSTOM = [Offset, Dot, Highway, Robust, Bilinear, halves, gate]
CUSTOM = {entry.__name__: entry for entry in CUSTOM} | {"Cell": odd_cell}
