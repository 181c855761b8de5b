"""A layer's training settings: dropout, noise, penalties and constraints. `updaters` reads its updater."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from hotloop.layers import constraints, noise
from hotloop.layers.base.vertex import Unit

from . import functions, storage
from .entries import Entry, tagged


def _constant(e: Entry, field: str) -> Any:
    if f"{field}Schedule" in e:
        raise ValueError(f"hotloop cannot map the {field}Schedule of {e.name}")
    return e.get(field)


def _rate(keep: float) -> float:
    """The rate of dropping, from Deeplearning4j's probability of keeping, in which 0 means no dropout at all."""
    return 1 - keep if keep else 0.0


_DROPOUTS: dict[str, Callable[[Entry], Any]] = {
    "dropout": lambda e: noise.Dropout(_rate(_constant(e, "p"))),
    "spatialdropout": lambda e: noise.SpatialDropout(_rate(_constant(e, "p"))),
    "alphadropout": lambda e: noise.AlphaDropout(_rate(_constant(e, "p"))),
    "gaussiandropout": lambda e: noise.GaussianDropout(_constant(e, "rate")),
    "gaussiannoise": lambda e: noise.GaussianNoise(_constant(e, "stddev")),
}
_WEIGHT_NOISES: dict[str, Callable[[Entry], Any]] = {
    "dropconnect": lambda e: noise.DropConnect(_rate(_constant(e, "weightRetainProb"))),
    "weightnoise": lambda e: noise.WeightNoise(
        functions.distribution(e.child("distribution")), e.get("additive", True)
    ),
}
_CONSTRAINTS: dict[str, Callable[[Entry, Callable[[], Any]], Any]] = {
    "maxnorm": lambda e, axes: constraints.MaxNorm(e.get("maxNorm"), axes=axes()),
    "minmaxnorm": lambda e, axes: constraints.MinMaxNorm(e.get("min"), e.get("max"), e.get("rate", 1.0), axes=axes()),
    "unitnorm": lambda e, axes: constraints.UnitNorm(axes=axes()),
    "nonnegative": lambda e, axes: constraints.NonNegative(),
}
_PENALTIES = {
    "l1regularization": ("l1", "l1"),
    "l2regularization": ("l2", "l2"),
    "weightdecay": ("weight_decay", "coeff"),
}


def dropout(layer: Entry, conf: Entry) -> Any:
    if "idropout" in layer:
        e = layer.child("idropout")
        return e.find(_DROPOUTS, "dropout")(e)
    return None if conf.get("useDropConnect", False) else _rate(layer.get("dropOut", 0)) or None


def _weight_noise(layer: Entry, conf: Entry, keys: Mapping[str, int]) -> Any:
    if "weightNoise" in layer:
        e = layer.child("weightNoise")
        variant = e.find(_WEIGHT_NOISES, "weight noise")(e)
        to_biases = e.first("applyToBiases", "applyToBias", default=0)
        return {"weights": variant, "biases": variant} if to_biases else variant
    rate = _rate(layer.get("dropOut", 0)) if conf.get("useDropConnect", False) else 0
    return {key: noise.DropConnect(rate) for key in keys if rate and key in ("W", "WF", "WB")} or None


def _penalties(layer: Entry, conf: Entry) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {}
    for role, suffix in ("weights", ""), ("biases", "Bias"):
        for e in map(tagged, layer.get(f"regularization{suffix}", [])):
            name, field = e.find(_PENALTIES, "regularisation")
            found.setdefault(name, {})[role] = functions.schedule(e.get(field))
            if name == "weight_decay":
                found.setdefault("weight_decay_by_lr", {})[role] = e.get("applyLR", True)
        if conf.get("useRegularization", True):  # up to beta3, where l2 came after the updater
            if l1 := layer.get(f"l1{suffix}", 0):
                found.setdefault("l1", {})[role] = l1
            if l2 := layer.get(f"l2{suffix}", 0):
                found.setdefault("weight_decay", {})[role] = l2
                found.setdefault("weight_decay_by_lr", {})[role] = False
    return found


def _constraints(layer: Entry, unit: Unit, keys: Mapping[str, int]) -> Any:
    found: dict[str, list[Any]] = {}
    for e in map(tagged, layer.get("constraints", [])):
        make = e.find(_CONSTRAINTS, "constraint", suffix="constraint")
        for key in (key for key in keys if key in e.get("params", [])):
            axes = e.get("dimensions", [])
            found.setdefault(key, []).append(make(e, lambda k=key, a=axes: storage.our_axes(unit, k, keys[k], a)))  # type: ignore[misc]
    return found or None


def of(layer: Entry, conf: Entry, unit: Unit) -> dict[str, Any]:
    """The settings, by name, of a unit that has been given its slots and has at least one."""
    keys = {key: len(slot.spec.shape) for key, slot in unit._slots.items() if not slot.spec.statistic}
    found = _penalties(layer, conf)
    found |= {"weight_noise": _weight_noise(layer, conf, keys), "constraints": _constraints(layer, unit, keys)}
    if (mode := layer.get("gradientNormalization", "None")) != "None":
        found["gradient_normalization"] = re.sub(r"(?<=.)(?=[A-Z])", "_", mode).lower()
        found["gradient_threshold"] = layer.get("gradientNormalizationThreshold", 1.0)
    return found
