"""The table of rules.

A rule has the arguments of its operator, after a `Site`, with values in place of tensors. It returns the result's
value, or several, which may be float32 where the operator's has 16 bits. It refuses by raising TypeError or ValueError
with the reason, and PyTorch then runs the node.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from hotloop.kernels.core.checks import Array, Shape
from hotloop.kernels.core.layout import Order
from hotloop.kernels.graph.ir import Graph, Value
from hotloop.kernels.graph.nodes import Call

from ...precision import why_pytorch_multiplies
from ..sizes import Sizes
from ..tensors import TO_TORCH

F = TypeVar("F", bound=Callable[..., Any])


class Site(NamedTuple):
    """The node that is being lowered."""

    graph: Graph
    node: fx.Node
    shape: Shape  # of its first result
    dtype: Any
    sizes: Sizes

    def check_product(self, *sides: int) -> None:
        """Refuse a product with these numbers of rows, columns and terms, if this CPU makes PyTorch's faster."""
        if reason := why_pytorch_multiplies(TO_TORCH[self.dtype], min(sides)):
            raise TypeError(reason)

    def call(
        self, function: Callable[..., Any], order: Callable[[Array], Order], shapes: list[Shape] | Shape | None = None,
        *, kind: type[Call] = Call, **arguments: Any,
    ) -> Any:  # fmt: skip
        """Add a call of an operation. If `shapes` is a list, it is a backward function, with a result for each."""
        arrays = {name: v for name, v in arguments.items() if isinstance(v, Value) or name in ("weight", "bias")}
        options = tuple((name, value) for name, value in arguments.items() if name not in arrays)
        op = kind(function, tuple(arrays), options, order, isinstance(shapes, list))
        if isinstance(shapes, list):
            dy, parameters = arrays["dy"], arrays.get("weight") or arrays.get("bias") or arrays["dy"]
            gradients = [Value(shapes[0], dy.dtype), *(Value(shape, parameters.dtype) for shape in shapes[1:])]
            return self.graph.add(op, arrays.values(), gradients)
        return self.graph.apply(op, [*arrays.values()], self.shape if shapes is None else shapes)


class Rule(NamedTuple):
    function: Callable[..., Any]
    is_repeated: bool  # whether it is a view, a constant or a mask, which PyTorch makes again if it needs it
    promotes: bool  # whether tensors of other dtypes are converted to the result's, as in PyTorch's arithmetic
    mixes: bool  # whether it reads tensors of float32 and of 16 bits as they are, whichever the result has
    takes_integers: bool  # whether it reads int64 and boolean tensors as they are


RULES: dict[Any, Rule] = {}


def operators(*names: Any) -> list[Any]:
    """ATen's operators with names such as "relu" or "add.Tensor". Anything but a string stands for itself."""
    parts = [name.partition(".") if isinstance(name, str) else None for name in names]
    return [
        name if part is None else getattr(getattr(torch.ops.aten, part[0]), part[2] or "default")
        for name, part in zip(names, parts, strict=True)
    ]


def lowers(
    *names: Any, is_repeated: bool = False, promotes: bool = False, mixes: bool = False, takes_integers: bool = False
) -> Callable[[F], F]:
    """Decorates the rule for these operators. Arguments that have their defaults are not passed."""

    def register(function: F) -> F:
        rule = Rule(function, is_repeated, promotes, mixes or promotes, takes_integers)
        RULES.update(dict.fromkeys(operators(*names), rule))
        return function

    return register
