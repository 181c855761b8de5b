"""The model that a function in a user's file returns, and its inputs."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hotloop.kernels.core.checks import Shape

from . import hub
from .errors import brief
from .workload import Arguments, Example, tensors_in


def is_meant(name: str) -> bool:
    """Whether a model's name has the form `file.py:function`, or is a try at it. No name on the hub has a colon."""
    return (":" in name or name.endswith(".py")) and not Path(name).is_dir()


def _failure(path: Path, error: BaseException) -> ValueError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
    return ValueError(f"{path}{f', line {frames[-1].lineno}' if frames else ''}: {brief(error)}")


def _returned(name: str) -> Any:
    """What the function returns. Its file is imported as a module, and can import the files beside it."""
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function:
        raise ValueError(f"a model from a file must be named as file.py:function, got {name}")
    if not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"there is no file {path}")
    module_name = "benchmarked_" + re.sub(r"\W", "_", path.stem)
    spec: Any = importlib.util.spec_from_file_location(module_name, path.resolve())
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        spec.loader.exec_module(module)
        found = getattr(module, function, None)
        if callable(found):
            return found if isinstance(found, nn.Module) else found()
    except (Exception, SystemExit) as error:
        raise _failure(path, error) from error
    defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
    raise ValueError(f"{path} has no function {function}; it defines {', '.join(defined) or 'none'}")


def _drawn(model: nn.Module, shapes: Sequence[Shape]) -> Arguments:
    """Normal values, but token numbers for the first input of a model whose first layer is an embedding."""
    first = next(part for part in model.modules() if not any(True for _ in part.children()))
    inputs = [torch.randn(shape) for shape in shapes]
    if isinstance(first, nn.Embedding | nn.EmbeddingBag):
        inputs[0] = torch.randint(first.num_embeddings, shapes[0])
    return tuple(inputs), {}


def _resized(arguments: Arguments, shapes: Sequence[Shape]) -> Arguments:
    """The arguments with these shapes for their first tensors, whose values are drawn from the examples' own."""
    if len(shapes) > (count := len(tensors_in(arguments))):
        raise ValueError(f"--shape is given {len(shapes)} times, but the example inputs have {count} tensors")
    remaining = iter(shapes)

    def resized(x: Tensor) -> Tensor:
        return x if (shape := next(remaining, None)) is None else x.flatten()[torch.randint(x.numel(), shape)]

    return pytree.tree_map_only(Tensor, resized, arguments)


def _rolled(x: Tensor) -> Tensor:
    """Other values from the same range, so that an exporter which takes an input for a constant is caught."""
    return torch.empty_like(x).copy_(x.roll(1)) if x.is_floating_point() else x


def example(name: str, shapes: Sequence[Shape]) -> Example:
    returned = _returned(name)
    model, inputs = returned if isinstance(returned, tuple | list) and len(returned) == 2 else (returned, None)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, or one and its inputs; got {type(model).__name__}")
    if inputs is None and hasattr(model, "main_input_name"):
        return hub.with_inputs(model, shapes)
    if inputs is None:
        if not shapes:
            raise ValueError(f"{name} returns no example inputs, so give --shape, such as --shape 1,3,224,224")
        return Example(model, _drawn(model, shapes), _drawn(model, shapes))
    if hasattr(inputs, "keys"):
        arguments: Arguments = (), dict(inputs)
    else:
        arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    if not tensors_in(arguments):
        raise ValueError(f"the example inputs of {name} must hold a tensor, got {type(inputs).__name__} without one")
    arguments = _resized(arguments, shapes)
    return Example(model, pytree.tree_map_only(Tensor, _rolled, arguments), arguments)
