"""A network and its optimiser as one safetensors file. docs/saving.md gives the format."""

import dataclasses
import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop._version import __version__
from hotloop.kernels.core import checks, devices
from hotloop.kernels.core.checks import Array
from hotloop.layers.core import config
from hotloop.layers.networks import frames
from hotloop.layers.networks.network import Network, check_network
from hotloop.optim import Optimizer, Parameter, files, storage
from hotloop.optim.optimizer import KINDS

from .resume_state import ResumeState

_HEADER, _CHECKSUM, _VERSION = "hotloop", "hotloop.sha256", 1
_PARAMS, _STATE, _TRAINING = "params.", "optimizer.", "training."  # what the tensors' names start with


def _checksum(header: str, tensors: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _check_described(kind: Any) -> None:
    """Refuse a user's class that could not be made again from its `config`."""
    if isinstance(kind, type) and getattr(getattr(kind, "config", None), "fget", None) is config.config_of:
        fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set[str]()
        named = [p.name for p in inspect.signature(kind).parameters.values() if p.kind != p.VAR_KEYWORD]
        if lost := [name for name in named if name not in fields]:
            raise TypeError(f"{kind.__name__} must be a dataclass to be saved, but its {lost[0]} is no field of one")


def _new_optimizer(kind: Any, defaults: dict[str, Any]) -> Optimizer:
    return kind([Parameter(np.zeros(1))], **defaults)


def _optimizer_header(net: Network, opt: Optimizer) -> tuple[dict[str, Any], dict[str, Array]]:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt must be an optim.Optimizer or None, got {type(opt).__name__}")
    keys = {slot.parameter: key for key, slot in net._slots.items()}
    if foreign := [param for param in opt.parameters() if param not in keys]:
        raise ValueError(f"opt must hold only parameters of net, got also a {foreign[0]}")
    try:
        _new_optimizer(type(opt), opt.defaults)
    except TypeError as error:
        raise TypeError(f"opt's class must take its defaults as keyword arguments to be saved, but: {error}") from None
    header, tensors = storage.separated(opt)
    header |= {"keys": [keys[param] for param in opt.parameters()], "defaults": config.plain(opt.defaults)}
    return header | {"custom": type(opt) not in KINDS.values()}, {_STATE + name: a for name, a in tensors.items()}


def contents(
    net: Network, opt: Optimizer | None, logs: Mapping[str, float] | None = None
) -> tuple[str, dict[str, Array]]:
    """The header and the tensors of a network's file. This raises if the network or the optimiser cannot be saved."""
    with config.custom_names() as named:
        config.check_cost(described := check_network(net).config)
    for custom in named.values():
        _check_described(custom)
    optimizer, tensors = (None, {}) if opt is None else _optimizer_header(net, opt)
    resume_state = ResumeState.revived(net._resume_state)
    training, states = (None, {}) if opt is None or resume_state is None else resume_state.split_arrays()
    tensors |= {
        _PARAMS + key: np.asarray(devices.to_host(value), order="C") for key, value in net.param_table().items()
    }
    header = files.as_json({
        "version": _VERSION, "written_by": __version__, "network": described, "optimizer": optimizer,
        "random": net._rng.bit_generator.state, "clock": net._clock, "training": training, "logs": logs,
        "columns": frames.described(net._known_columns),
    })  # fmt: skip
    return header, tensors | {_TRAINING + name: array for name, array in states.items()}


def save(path: str | os.PathLike[str], net: Network, opt: Optimizer | None = None) -> None:
    """Write a network's configuration, parameters and random state to one file; with its optimiser, also that and the
    place that `fit` has reached.

    An existing file is replaced whole or not at all, and never by parameters that are not finite. Classes and functions
    of your own are saved by name alone.
    """
    write(path, net, opt)


def write(
    path: str | os.PathLike[str], net: Network, opt: Optimizer | None, logs: Mapping[str, float] | None = None
) -> None:
    """`save`, with the current logs in the header, by which a checkpoint can later be compared with another model."""
    header, tensors = contents(net, opt, logs)
    files.check_replaceable(path, _with_prefix(tensors, _PARAMS).values(), _with_prefix(tensors, _STATE).values())
    files.write(path, tensors, {_HEADER: header, _CHECKSUM: _checksum(header, tensors)})


def read_header(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The header of a saved network, without reading its tensors."""
    return files.read(path, _HEADER, _VERSION, "network", with_tensors=False)[0]


def _with_prefix(tensors: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}


def _network(described: Any, params: Mapping[str, Array], custom: Mapping[str, Any], device: str | None) -> Network:
    config.check_cost(described)
    if device is None and described.get("device") == "cuda":
        try:
            devices.cupy()
        except (ImportError, RuntimeError) as error:
            raise ValueError(f"it was saved from a GPU, so give device='cpu' here: {error}") from error
    moved = {} if device is None else {"device": device}
    return check_network(config.from_config(described, custom, params=params, **moved))


def _optimizer(
    header: dict[str, Any], tensors: Mapping[str, Array], net: Network, custom: Mapping[str, Any]
) -> Optimizer:
    kind = config.supplied(header["class"], custom) if header["custom"] else KINDS[header["class"]]
    defaults = config.rebuilt(header["defaults"], custom)
    opt = _new_optimizer(kind, {name: tuple(v) if isinstance(v, list) else v for name, v in defaults.items()})
    params = [net._slots[key].parameter for key in header["keys"]]
    opt.param_groups = [{"params": [params[number] for number in group["params"]]} for group in header["param_groups"]]
    if None in (held := opt.parameters()) or len(set(held)) < len(held):
        raise ValueError("its optimiser must hold only parameters that learn, and each once")
    storage.restore(opt, storage.joined(header, tensors), custom)
    return opt


def load(
    path: str | os.PathLike[str], custom_objects: config.CustomObjects = None, *, device: str | None = None
) -> tuple[Any, Any]:
    """The network and the optimiser, or None, that `save` wrote. Nothing in the file is run or imported.

    `custom_objects` supplies the classes and functions of your own: a list of them, or a dict by name. `device`
    replaces the one that the network was on.
    """
    if device is not None:
        checks.choice("device", device, ("cpu", "cuda"))
    custom = config.by_name(custom_objects)
    header, tensors, metadata = files.read(path, _HEADER, _VERSION, "network")
    with files.blamed(path, files.DAMAGED):
        if metadata[_CHECKSUM] != _checksum(metadata[_HEADER], tensors):
            raise ValueError("its checksum is wrong")
    with files.blamed(path):
        net = _network(header["network"], _with_prefix(tensors, _PARAMS), custom, device)
        net._rng.bit_generator.state = header["random"]
        iteration, epoch = (checks.integer("the clock", count, 0) for count in header["clock"])
        net._clock, saved = (iteration, epoch), header["optimizer"]
        net._known_columns = frames.restored(header.get("columns", {}))
        if header.get("training") is not None:
            net._resume_state = ResumeState.from_split(header["training"], _with_prefix(tensors, _TRAINING))
        return net, None if saved is None else _optimizer(saved, _with_prefix(tensors, _STATE), net, custom)
