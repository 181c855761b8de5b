"""Moving a model onto our kernels, and back. Each module stays the same object, and gets a subclass of its class."""

import functools
import weakref
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from hotloop import _pickling

from .forwards import FORWARDS, is_faster
from .registration import REALS, is_transformed

M = TypeVar("M", bound=nn.Module)
_OPTIONS = "proj_size", "return_indices", "divisor_override"
_NO_GAIN = "PyTorch's kernel is as fast"
_METHODS = "forward", "_conv_forward"
# Why each module's last call went to PyTorch, if it did.
_handed_back: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()


def _why_not_options(module: nn.Module) -> str | None:
    for name in _OPTIONS:
        if vars(module).get(name):
            return f"{name} is not supported"
    return None


def _why_not_tensor(tensor: Tensor) -> str | None:
    if tensor.dtype not in REALS:
        return f"{tensor.dtype} is not supported"
    return None if tensor.is_cpu else f"it is on {tensor.device.type}, not the CPU"


def _why_not_call(module: nn.Module, x: Any) -> str | None:
    if isinstance(x, Tensor) and not is_faster(module, x):
        return _NO_GAIN
    x = x.data if isinstance(x, PackedSequence) else x
    plain = type(x) in (Tensor, nn.Parameter) or (torch.compiler.is_compiling() and isinstance(x, Tensor))
    if not plain or x.layout != torch.strided or x.is_nested:
        return "its input is no plain tensor"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if is_transformed() or torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "it is being traced, exported or transformed"
    if not x.numel():
        return "its input is empty"
    return _why_not_tensor(x) or _why_not_options(module)


def _forward(self: Any, input: Any, *args: Any, **options: Any) -> Any:
    result, eager = None, not torch.compiler.is_compiling()
    if (reason := _why_not_call(self, input)) is None:
        try:
            result = self._hotloop_forward(input, *args, **options)
        except (TypeError, ValueError) as error:
            reason = str(error) if eager else "refused"
    if eager and _handed_back.get(self) != reason:
        _handed_back[self] = reason
    return result if reason is None else self._hotloop_original.forward(self, input, *args, **options)


def _reduced(self: Any, protocol: int) -> tuple[Any, ...]:
    """A pickle has a blank module of the original class, which is accelerated and then given its state."""
    return accelerate, (_pickling.Call(object.__new__, self._hotloop_original),), self.__getstate__()


def _copied(self: Any) -> Any:
    twin = object.__new__(type(self))
    twin.__setstate__(self.__getstate__())
    return twin


def _known_class(kind: type) -> Any:
    return next((base for base in kind.__mro__ if base in FORWARDS), None)


@functools.lru_cache(maxsize=1024)
def _subclass(kind: type) -> type:
    """Its name and module are those of the original, which `repr` and `torch.fx` go by."""
    members = {
        "_hotloop_original": kind, "_hotloop_forward": FORWARDS[_known_class(kind)], "forward": _forward,
        "__module__": kind.__module__, "__reduce_ex__": _reduced, "__copy__": getattr(kind, "__copy__", _copied),
    }  # fmt: skip
    return type(kind.__name__, (kind,), members)


def _class_of(module: nn.Module) -> Any:
    return parametrize.type_before_parametrizations(module)


def _set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):  # which gave it a class of its own, on top
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind


def _is_accelerated(module: nn.Module) -> bool:
    return "_hotloop_original" in vars(_class_of(module))


def _why_not_class(module: nn.Module) -> str | None:
    kind = _class_of(module)
    if (known := _known_class(kind)) is None:
        return _NO_GAIN if isinstance(module, nn.Linear) else "hotloop has no kernel for it"
    kind = kind._hotloop_original if _is_accelerated(module) else kind
    if any(name in vars(module) or getattr(kind, name, None) is not getattr(known, name, None) for name in _METHODS):
        return "it has a forward of its own"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: call the model once, and accelerate it again"
    return None


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules()) if vars(model) else [("", model)]  # it is blank while it is unpickled


def accelerate(module: M) -> M:
    """Move all that can be moved onto our kernels, in place. `report` tells what was, and `restore` undoes it.

    Parameters, buffers and hooks stay as they are. A call that our kernels cannot take runs on PyTorch's.
    """
    for _, part in _modules(module):
        if not _is_accelerated(part) and _why_not_class(part) is None:
            _set_class(part, _subclass(_class_of(part)))
    return module


def restore(module: M) -> M:
    """Undo `accelerate`, in place."""
    for _, part in _modules(module):
        if _is_accelerated(part):
            _set_class(part, _class_of(part)._hotloop_original)
            _handed_back.pop(part, None)
    return module


class Entry(NamedTuple):
    name: str
    kind: str
    moved: bool
    reason: str | None  # why not


class Report(tuple[Entry, ...]):
    """An entry for each module that has no children, or that we have a kernel for. It prints as a table."""

    def __repr__(self) -> str:
        rows = [(e.name or "(model)", e.kind, "hotloop" if e.moved else f"PyTorch: {e.reason}") for e in self]
        first, second = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        total = f"{sum(entry.moved for entry in self)} of {len(self)} modules run on hotloop's kernels"
        return "\n".join([*(f"{name:{first}}  {kind:{second}}  {where}" for name, kind, where in rows), total])


def _why_not(module: nn.Module) -> str | None:
    if type(module).__module__ == __package__:
        return None
    if reason := _why_not_class(module) or (None if _is_accelerated(module) else "it has not been accelerated"):
        return reason
    tensors = filter(None, map(_why_not_tensor, module.parameters()))
    last = _handed_back.get(module)
    return _why_not_options(module) or next(tensors, None) or (last and f"in its last call, {last}")


def report(module: nn.Module) -> Report:
    """Which modules run on our kernels, which do not, and why. After a call, it also knows of the inputs."""
    listed = [
        (name, part) for name, part in _modules(module) if _known_class(type(part)) or not any(map(id, part.children()))
    ]
    return Report(Entry(name, type(part).__name__, not (reason := _why_not(part)), reason) for name, part in listed)
