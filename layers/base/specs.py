"""The parameters that a layer or a vertex declares, checked: a user may have written its `declare`."""

from collections.abc import Sequence
from typing import Any

from hotloop.kernels.core import checks
from hotloop.layers import initializers
from hotloop.layers.core.shapes import Dims, check_size
from hotloop.layers.core.trainable import ROLES, ParamSpec


def _checked_spec(key: Any, spec: Any) -> ParamSpec:
    if not isinstance(key, str) or not isinstance(spec, ParamSpec):
        raise TypeError(f"declare must give a ParamSpec for each name, got {key!r}: {spec!r}")
    checks.choice(f"the role of {key}", spec.role, ROLES)
    if spec.init is not None:
        initializers.checked(f"the init of {key}", spec.init)
    if not isinstance(spec.shape, tuple | list) or None in spec.shape:
        raise ValueError(f"the shape of {key} must be a tuple of fixed sizes, got {spec.shape!r}")
    check_size(key, shape := tuple(checks.integer(f"the shape of {key}", n, 1) for n in spec.shape))
    order = None if spec.order is None else checks.axes(f"the order of {key}", spec.order, len(shape))
    if order is not None and len(order) != len(shape):
        raise ValueError(f"the order of {key} must list all {len(shape)} axes, got {spec.order!r}")
    if spec.fans is not None and not (isinstance(spec.fans, tuple | list) and len(spec.fans) == 2):
        raise TypeError(f"the fans of {key} must be two numbers, got {spec.fans!r}")
    for fan in spec.fans or ():
        checks.positive(f"the fans of {key}", fan)
    return spec._replace(shape=shape, order=order)


def declared(unit: Any, shapes: Sequence[Dims]) -> dict[str, ParamSpec]:
    """The unit's own parameters, for inputs of these shapes."""
    return {key: _checked_spec(key, spec) for key, spec in unit.declare(*shapes).items()}


def parameter_shapes(unit: Any, shapes: Sequence[Dims]) -> list[Dims]:
    """The shapes of all parameters that the unit, or else its parts, would need for inputs of these shapes."""
    of_parts = [shape for _, part in unit._parts() for shape in parameter_shapes(part, unit._shapes_of(part, shapes))]
    return of_parts or [spec.shape for spec in declared(unit, shapes).values()]
