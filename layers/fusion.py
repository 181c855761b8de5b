"""Neighbouring layers that run as one kernel."""

import math
from collections.abc import Sequence

from hotloop.kernels.checks import Shape

from .base import FusedActivationLayer, Layer
from .convolution import ConvolutionLayer
from .feedforward import ActivationLayer
from .normalization import BatchNormalization


def fused(layers: Sequence[Layer], shapes: Sequence[Shape], rows: int, training: bool) -> list[Layer]:
    """What to run for a batch of `rows`, in place of layers whose outputs have these shapes."""
    steps: list[Layer] = []
    for layer, shape in zip(layers, shapes, strict=False):
        host = steps[-1] if steps else None
        if not (isinstance(host, FusedActivationLayer) and host.is_linear()):
            steps.append(layer)
        elif type(layer) is ActivationLayer and layer.activation != "softmax":
            steps[-1] = host.twin(activation=layer.activation)
        elif (
            type(layer) is BatchNormalization
            and type(host) is ConvolutionLayer
            and not training
            and host.num_params() < rows * math.prod(shape)
        ):
            # A pass over the weights takes the place of one over the outputs, where that is less.
            steps[-1] = host.twin(activation=layer.activation, _table=layer.folded_into(host.param_table()))
        else:
            steps.append(layer)
    return steps
