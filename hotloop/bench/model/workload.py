"""What all contenders run: one model as a function of tensors, its inputs, and the results that it should give."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .errors import brief

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional and by keyword


class Example(NamedTuple):
    """A model with two sets of arguments, which differ only in their tensors' values."""

    model: nn.Module
    traced: Arguments  # for a contender's first call, in which it may trace the model
    timed: Arguments  # for the comparison and the timing


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


class _Input:
    """Among a model's arguments, the place of the tensor with this number."""

    def __init__(self, number: int) -> None:
        self.number = number


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    """Arguments with tensors in their places. `pytree` would add tens of microseconds to each call."""
    if isinstance(template, _Input):
        return tensors[template.number]
    if isinstance(template, dict):
        return {key: _filled(part, tensors) for key, part in template.items()}
    if isinstance(template, tuple | list):
        parts = [_filled(part, tensors) for part in template]
        return type(template)(*parts) if hasattr(template, "_fields") else type(template)(parts)
    return template


class Flat(nn.Module):  # type: ignore[misc]
    """A model that takes the tensors among its arguments in a row, and gives those among its results as a tuple."""

    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        super().__init__()
        self.model, numbers = model, itertools.count()
        self.args, self.kwargs = pytree.tree_map_only(Tensor, lambda _: _Input(next(numbers)), arguments)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.model(*_filled(self.args, tensors), **_filled(self.kwargs, tensors))
        return (result,) if isinstance(result, Tensor) else tuple(tensors_in(result))


def cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copies of the tensors, of which those with real values have this dtype."""
    return [x.detach().to(dtype if x.is_floating_point() else x.dtype, copy=True) for x in tensors]


def channels_last(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]


class Workload:
    """Inference in 16 bits casts the model. Training in 16 bits keeps it in float32, and runs under autocast."""

    def __init__(self, example: Example, dtype: str, is_training: bool) -> None:
        self.dtype_name, self.is_training = dtype, is_training
        self.dtype = getattr(torch, dtype)
        self.is_narrow = self.dtype.itemsize == 2
        self.uses_autocast = is_training and self.is_narrow
        stored = torch.float32 if self.uses_autocast else self.dtype
        self.model = Flat(example.model, example.timed).to("cpu", stored).train(is_training)
        self.traced, self.timed = (cast(tensors_in(arguments), stored) for arguments in (example.traced, example.timed))
        args, kwargs = example.timed
        named = [*((f"input {number}", arg) for number, arg in enumerate(args, 1)), *kwargs.items()]
        self._inputs = [{"name": name, "shape": [*x.shape]} for name, arg in named for x in tensors_in(arg)]
        state = torch.get_rng_state()
        results = self._first_results()
        self.has_dropout = is_training and not torch.equal(state, torch.get_rng_state())
        if is_training and not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("--train needs a model with parameters that require gradients, but this one has none")
        wide = torch.promote_types(self.dtype, torch.float32)
        self.targets = [torch.randn(result.shape, dtype=wide) for result in results if is_training]
        self.takes_channels_last = self._takes_channels_last()

    def _first_results(self) -> tuple[Tensor, ...]:
        try:
            with torch.no_grad():
                results = self.model(*map(torch.clone, self.timed))
        except Exception as error:
            shapes = " and ".join(",".join(map(str, x.shape)) for x in self.timed)
            raise ValueError(f"the model fails on inputs of shape {shapes}: {brief(error)}") from error
        if not results:
            raise ValueError("the model must return a tensor, or a tuple, a list or a dict that holds one")
        if any(result.isnan().any() for result in results):
            raise ValueError(f"the model gives NaN on these inputs in {self.dtype_name}, so nothing can be compared")
        return results

    def _takes_channels_last(self) -> bool:
        """Whether the model convolves images, and still runs in that memory format, which a `view` can prevent."""
        convolves = any(isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in self.model.modules())
        if not convolves or all(x.ndim != 4 for x in self.timed):
            return False
        try:
            with torch.no_grad():
                self.copy(lambda model: model.to(memory_format=torch.channels_last))(*channels_last(self.timed))
        except RuntimeError:
            return False
        return True

    def copy(self, convert: Callable[[nn.Module], nn.Module] | None = None) -> nn.Module:
        """A copy of the model. To save memory it shares the parameters, unless they are trained or converted."""
        shared = () if self.is_training or convert else self.model.parameters()
        try:
            made = copy.deepcopy(self.model, {id(parameter): parameter for parameter in shared})
        except Exception as error:
            raise ValueError(f"each contender needs a copy of the model, but deepcopy fails: {brief(error)}") from error
        return convert(made) if convert else made

    def facts(self) -> dict[str, Any]:
        return {
            "class": type(self.model.model).__name__,
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "inputs": self._inputs,
            "dtype": self.dtype_name,
            "mode": "training" if self.is_training else "inference",
        }


def relative_error(got: Sequence[Any], expected: Sequence[Tensor]) -> float:
    """The 2-norm of the difference between two lists of arrays, over that of the second. It is infinite for a NaN."""
    difference = size = 0.0
    for array, exact in itertools.zip_longest(got, expected):
        if array is None or exact is None or tuple(array.shape) != tuple(exact.shape):
            return math.inf
        wide = torch.promote_types(exact.dtype, torch.float64)
        array, exact = torch.as_tensor(array).to(wide), exact.to(wide)
        difference += torch.where(array == exact, 0, array - exact).norm().item() ** 2  # infinities may be equal
        size += torch.where(exact.isinf(), 0, exact).norm().item() ** 2
    error = math.sqrt(difference / (size or 1))
    return math.inf if math.isnan(error) else error
