"""What a network gives to each of its layers and vertices, beside the values of their parameters."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.layers.core.shapes import Dims


@dataclasses.dataclass(eq=False)
class Revision:
    """The present options of all layers in one network, which share this object."""

    key: object = None  # under which plans for these options are kept. To set an option is to reset it to None
    may_join: bool = False  # whether a pass can be one plan; known once there is a key
    # By the kind of pass, how many were planned the first time that they came, under any key.
    joined_at_once: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


@dataclasses.dataclass(eq=False)
class Binding:
    """The defaults are those of a layer that is in no network."""

    input_shapes: Sequence[Dims] = ()
    frozen: bool = False
    trusted: bool = False  # whether the layer is built in, so that it needs no copies and no checks of its results
    dropout: Any = None  # the noise on the layer's input
    node: str = ""  # the name of the network's node that holds the layer
    rng: np.random.Generator | None = None
    weight_noise: Sequence[tuple[str, Any]] = ()  # pairs of a parameter's key and its noise
    gradients: dict[str, Array] = dataclasses.field(default_factory=dict)  # by key; none if the layer is frozen
    revision: Revision = dataclasses.field(default_factory=Revision)
    _gradient_options: dict[Any, dict[str, Any]] = dataclasses.field(default_factory=dict, init=False)

    def random(self, training: bool) -> np.random.Generator | None:
        """The source of random numbers, or None if the layer is to run as at inference."""
        if self.frozen or not training:
            return None
        return np.random.default_rng() if self.rng is None else self.rng

    def gradient_options(self, needs_dx: bool, *keys: str) -> dict[str, Any]:
        """The `needs` and `out` of a backward kernel whose gradients are those of x and of these parameters."""
        if (options := self._gradient_options.get((needs_dx, keys))) is None:
            outs = [self.gradients.get(key) for key in keys]
            options = {"needs": (bool(needs_dx), *[out is not None for out in outs]), "out": (None, *outs)}
            self._gradient_options[needs_dx, keys] = options
        return options
