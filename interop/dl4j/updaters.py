"""Deeplearning4j's updaters and their state, as one optimiser."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.layers.networks.network import Network
from hotloop.optim import Optimizer
from hotloop.optim.optimizer import KINDS

from .archive import Archive
from .building import Segment
from .entries import Entry
from .functions import schedule
from .releases import Release

_MOMENTS = "exp_avg", "exp_avg_sq"
_MOST_STATES = 3


class _Updater(NamedTuple):
    kind: str
    options: dict[str, Any]
    states: tuple[str, ...] = ()  # in the order of the file
    start: float = 0.0  # the value of those states where the file has none


def _lr(e: Entry, default: float = 1e-3) -> Any:
    return schedule(e.first("learningRateSchedule", "learningRate", default=default))


def _averaging(e: Entry, eps: float = 1e-8) -> dict[str, Any]:
    return {"lr": _lr(e), "betas": (e.get("beta1", 0.9), e.get("beta2", 0.999)), "eps": e.get("epsilon", eps)}


def _nesterovs(e: Entry) -> _Updater:
    if e.first("momentumISchedule", "momentumSchedule", default=None):
        raise ValueError(f"hotloop cannot map the momentum schedule of {e.name}")
    return _Updater("DL4JNesterovs", {"lr": _lr(e, 0.1), "momentum": e.get("momentum", 0.9)}, ("velocity",))


def _adagrad(e: Entry) -> _Updater:
    eps = e.get("epsilon", 1e-6)
    return _Updater("AdaGrad", {"lr": _lr(e, 0.1), "eps": eps, "initial_accumulator_value": eps}, ("sum",), eps)


def _rmsprop(e: Entry) -> _Updater:
    eps = e.get("epsilon", 1e-8)
    return _Updater("RMSProp", {"lr": _lr(e, 0.1), "alpha": e.get("rmsDecay", 0.95), "eps": eps}, ("square_avg",), eps)


_NO_OP = _Updater("SGD", {"lr": 1.0})
_UPDATERS: dict[str, Callable[[Entry], _Updater]] = {
    "sgd": lambda e: _Updater("SGD", {"lr": _lr(e)}),
    **dict.fromkeys(("noop", "none"), lambda e: _NO_OP),
    "nesterovs": _nesterovs,
    "adam": lambda e: _Updater("DL4JAdam", _averaging(e), _MOMENTS),
    "amsgrad": lambda e: _Updater("DL4JAdam", _averaging(e) | {"amsgrad": True}, (*_MOMENTS, "max_exp_avg_sq")),
    "adamax": lambda e: _Updater("AdaMax", _averaging(e) | {"eps": 1e-32}, ("exp_avg", "exp_inf")),
    "nadam": lambda e: _Updater("DL4JNadam", _averaging(e), _MOMENTS),
    "adabelief": lambda e: _Updater("DL4JAdaBelief", _averaging(e, 1e-14), ("exp_avg", "exp_avg_var")),
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
    "adadelta": lambda e: _Updater(
        "AdaDelta", {"rho": e.get("rho", 0.95), "eps": e.get("epsilon", 1e-6)}, ("square_avg", "acc_delta")
    ),
}


def _is_old(segment: Segment) -> bool:
    """Whether the updater is written as up to 0.8: as a name, with its numbers among the layer's fields."""
    return "iupdater" not in segment.origin.layer and "updater" in segment.origin.layer


def _old_entry(layer: Entry, is_bias: bool) -> Entry:
    names = {name: name for name in ("momentum", "momentumSchedule", "rmsDecay", "rho", "epsilon")}
    fields = layer.options(beta1="adamMeanDecay", beta2="adamVarDecay", **names)
    rate = layer.first(*["biasLearningRate"] * is_bias, "learningRate", default=None)
    return Entry(fields | {"learningRate": rate}, layer.get("updater"))


def _updater(segment: Segment) -> _Updater:
    layer, conf = segment.origin[:2]
    if segment.spec.statistic:
        return _NO_OP
    algorithm = conf.get("optimizationAlgo", "STOCHASTIC_GRADIENT_DESCENT")
    if algorithm != "STOCHASTIC_GRADIENT_DESCENT" or not conf.get("minimize", True):
        raise ValueError(f"hotloop cannot map the optimizationAlgo {algorithm}, or one that maximises")
    if (policy := conf.get("learningRatePolicy", "None")) != "None":
        raise ValueError(f"hotloop cannot map the learningRatePolicy {policy}")
    is_bias = segment.spec.role == "bias"
    e = _old_entry(layer, is_bias) if _is_old(segment) else layer.child(*["biasUpdater"] * is_bias, "iupdater")
    if segment.local_key in (rates := conf.get("learningRateByParam", {})):  # up to 0.9
        e = Entry(e.raw | {"learningRate": rates[segment.local_key]}, e.name)
    return e.find(_UPDATERS, "updater")(e)


def _states(segments: Sequence[Segment], updaters: Sequence[_Updater], flat: Array) -> dict[str, dict[str, Array]]:
    """The states in the flat array, by key and name.

    Neighbouring parameters with equal updaters form a block, which has all of one state and then all of the next.
    """

    def block_of(pair: tuple[Segment, _Updater]) -> Any:
        segment, updater = pair
        return updater, segment.spec.pretrain_only and segment.node, _is_old(segment) and segment.key

    states: dict[str, dict[str, Array]] = {segment.key: {} for segment in segments}
    start = 0
    for (updater, *_), block in itertools.groupby(zip(segments, updaters, strict=True), block_of):
        for name, (segment, _) in itertools.product(updater.states, list(block)):
            states[segment.key][name] = segment.unpack(flat[start : start + segment.spec.size], segment.spec.shape)
            start += segment.spec.size
    return states


def _saved_states(
    archive: Archive, segments: Sequence[Segment], updaters: list[_Updater]
) -> dict[str, dict[str, Array]]:
    if "updaterState.bin" not in archive:
        return {}
    for (segment, first), (other, second) in itertools.pairwise(zip(segments, updaters, strict=True)):
        shifted = segment.origin is other.origin and segment.origin.layer.kind.startswith(("depthwise", "separable"))
        if shifted and first != second and (first.states or second.states):
            raise ValueError(f"hotloop cannot map the state of a biasUpdater of {segment.origin.layer.name}")
    flat = archive.vector("updaterState.bin", _MOST_STATES * sum(segment.spec.size for segment in segments))
    frozen = [_NO_OP if segment.skipped else updater for segment, updater in zip(segments, updaters, strict=True)]
    sizes = [
        sum(len(u.states) * p.spec.size for p, u in zip(segments, given, strict=True)) for given in (frozen, updaters)
    ]
    if flat.size not in sizes:  # early versions keep a state for frozen layers
        raise ValueError(f"updaterState.bin must have the {sizes[0]} values of its updaters, got {flat.size}")
    return _states(segments, frozen if flat.size == sizes[0] else updaters, flat)


def optimizer(archive: Archive, release: Release, net: Network, segments: Sequence[Segment]) -> Optimizer:
    """One optimiser with a group for each distinct updater, and with the saved state if the file has one."""
    updaters = [_updater(segment) for segment in segments]
    saved, groups = _saved_states(archive, segments, updaters), list[tuple[_Updater, list[Any]]]()
    states: dict[Any, dict[str, Any]] = {}
    for segment, updater in zip(segments, updaters, strict=True):
        if (param := net._slots[segment.key].parameter) is None:
            continue
        members = next((members for other, members in groups if other == updater), None)
        if members is None:
            groups.append((updater, members := []))
        members.append(param)
        states[param] = {"step": net._clock[0] if saved else 0}
        for name in updater.states:
            states[param][name] = array = np.empty_like(param.data)
            array[...] = saved.get(segment.key, {}).get(name, updater.start)
    if not groups:
        raise ValueError("it has no parameters to train")
    early = release.up_to_beta2 or any("l1ByParam" in segment.origin.conf for segment in segments)
    linear = not saved and all(updater.kind in ("SGD", "DL4JNesterovs") for updater in updaters)
    if release.configuration.get("legacyBatchScaledL2", early) and (net._regularised or not linear):
        warnings.warn(
            "up to 1.0.0-beta2, DL4J divided by the batch size after its updater and its penalties. hotloop does so "
            "before them, as later versions do, so the learning rate, l1 and l2 may need to be lowered",
            stacklevel=3,
        )
    kind = groups[0][0].kind
    opt = KINDS[kind]([
        {"params": members, **updater.options} | ({} if updater.kind == kind else {"updater": updater.kind})
        for updater, members in groups
    ])  # fmt: skip
    opt.state, (opt.iteration, opt.epoch) = states, net._clock
    return opt
