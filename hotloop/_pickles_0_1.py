"""The private names in the pickles of version 0.1, and what stands for each of them now.

This module describes that version alone, and so does not change when the package is rearranged. It is imported only
when a module of hotloop is not found, or when such a pickle is opened.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any, Self

# By package, its modules that defined anything that a pickle can name.
_MODULES = {
    "hotloop.kernels": "activations cells convolution linear losses noise normalization packing pointwise pooling "
    "probabilities recycling resampling row_normalization sequences sparse transposed updates",
    "hotloop.optim": "adam descent dl4j optimizer parameter proximal updater",
    "hotloop.layers": "autoencoders base chain config convolution embedding feedforward formats frozen graph "
    "join_vertices normalization objective output pooling recurrent resizing samediff tape_output time_vertices "
    "topology trainable unary_vertices variable vertex wrappers yolo",
    "hotloop.training": "bookmark history hooks loop pretraining rates saving sources step stopping update writing",
    "hotloop.interop.torch": "functions modules optim patching",
}

# By public class, the private attributes of its instances: the key that each is now stored under, or None to drop it.
_ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "Layer GraphVertex": {"_initial": "initial_values", "_trusted": None},
    "BidirectionalLayer GravesBidirectionalLSTM": {"_directions": "directions"},
    "OutputLayer RnnOutputLayer LossLayer RnnLossLayer CnnLossLayer Cnn3DLossLayer": {"_objectives": None},
    "CenterLossOutputLayer": {"_objectives": None, "_counts": None},
    "OCNNOutputLayer": {"_window": "recent_outputs"},
    "Composable CnnToRnn RnnToCnn": {"_steps": None},
    "MultiLayerNetwork ComputationGraph": {
        "_params": "params", "_gradients": "gradients", "_kept": "parameters", "_rng": "random", "_clock": "clock",
        "_states": "recurrent_states", "_state_rows": "recurrent_rows", "_bookmark": "resume_state",
        **dict.fromkeys(["_formats", "_topology", "_shapes", "_wanted", "_pairs", "_memory"]),
    },
    "Optimizer": dict.fromkeys(["_bindings", "_plans", "_checked"]),
    "History": {"_epochs": "epochs"},
    "EarlyStopping ReduceLROnPlateau": {"_sign": None},
    "LearningRateScheduler": {"_ratios": "ratios", "_set_for": "set_for"},
    "ModelCheckpoint": {"_batches": "batches", **dict.fromkeys(["_sign", "_fields", "_epoch", "_batch"])},
    "CSVLogger": dict.fromkeys(["_columns", "_earlier", "_written"]),
}  # fmt: skip


def private_attributes(kind: type) -> dict[str, str | None]:
    """The private attributes that version 0.1 gave to an instance of this class, which may be a user's subclass."""
    bases = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("hotloop.")}
    tables = [table for classes, table in _ATTRIBUTES.items() if not bases.isdisjoint(classes.split())]
    return {name: key for table in tables for name, key in table.items()}


class _Dropped:
    """Stands for a private class whose instances are only in attributes that are dropped."""

    def __new__(cls, *args: Any) -> Self:
        return super().__new__(cls)


def _attribute(package: Any, name: str) -> Any:
    """What a class or a function of one of the package's former modules has become."""
    match name:
        case "Formats" | "Node" | "Objective" | "Pool" | "Topology":
            return _Dropped
        case "Bookmark":
            return types.SimpleNamespace
        case "Variable":
            return package.tape.Variable
        case "Packed":
            return package.pack
        case "Cell":
            return lambda step, *sizes: package.cell(*sizes)(step)
        case "new_accelerated":
            return lambda kind: package.accelerate(object.__new__(kind))
    if name not in package.__all__:
        raise AttributeError(name)
    return getattr(package, name)


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_attribute, sys.modules[module.__name__.rpartition(".")[0]])


def stand_in(module: str) -> importlib.machinery.ModuleSpec | None:
    """The spec of a module from which `pickle` gets the successors of a former module's names, if it is such a one."""
    package, _, name = module.rpartition(".")
    return importlib.machinery.ModuleSpec(module, _Loader()) if name in _MODULES.get(package, "").split() else None
