"""Training settings: their checks, and how each finds its parameters.

A setting is one value, or a dict by key or by "weights" and "biases". The innermost that is given holds: a layer's own,
then its wrapper's, then the network's defaults.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hotloop._options import Check, check_type, non_negative, of_type, one_of
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array
from hotloop.kernels.ops import sums
from hotloop.layers import initializers
from hotloop.layers.constraints import Constraint
from hotloop.layers.core.trainable import Slot
from hotloop.layers.noise import DropConnect, WeightNoise
from hotloop.optim import Updater
from hotloop.optim.schedules import Schedule

NORMALIZATIONS = (
    "none",
    "renormalize_l2_per_layer",
    "renormalize_l2_per_param_type",
    "clip_element_wise_absolute_value",
    "clip_l2_per_layer",
    "clip_l2_per_param_type",
)
Clock = tuple[int, int]  # the iteration and the epoch

_PLURALS = {"weight": "weights", "bias": "biases"}
_LEARNED = "weight", "bias", "other"


def _coefficient(name: str, value: Any) -> Any:
    return value if isinstance(value, Schedule) else checks.number(name, value, 0)


def _constraints(name: str, value: Any) -> list[Constraint]:
    entries = value if isinstance(value, list | tuple) else [value]
    return [check_type(name, entry, Constraint, "an object such as constraints.MaxNorm(2)") for entry in entries]


class _Setting(NamedTuple):
    check: Check
    roles: tuple[str, ...] = _LEARNED  # that a single value reaches
    yields_to: str = ""  # it is ignored where this one was set further in


_SETTINGS = {
    "weight_init": _Setting(initializers.checked, ("weight",)),
    "bias_init": _Setting(initializers.checked, ("bias",), "weight_init"),
    "l1": _Setting(_coefficient, ("weight",)),
    "l2": _Setting(_coefficient, ("weight",), "weight_decay"),
    "weight_decay": _Setting(_coefficient, ("weight",), "l2"),
    "weight_decay_by_lr": _Setting(checks.flag),
    "gradient_normalization": _Setting(one_of(*NORMALIZATIONS)),
    "gradient_threshold": _Setting(non_negative),
    "updater": _Setting(of_type(Updater, "an object such as optim.Updater(optim.SGD, lr=0.1)")),
    "lr": _Setting(_coefficient, yields_to="updater"),
    "constraints": _Setting(_constraints, ("weight",)),
    "weight_noise": _Setting(
        of_type(DropConnect | WeightNoise, "an object such as noise.DropConnect(0.5)"), ("weight",)
    ),
}
NAMES = tuple(_SETTINGS)


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not None, checked."""
    result: dict[str, Any] = {}
    for name, value in given.items():
        check = _SETTINGS[name].check
        if isinstance(value, Mapping):
            result[name] = {key: check(f"{name}[{key!r}]", entry) for key, entry in value.items()}
        elif value is not None:
            result[name] = check(name, value)
    return result


def _chosen(name: str, value: Any, key: str, slot: Slot) -> Any:
    if isinstance(value, dict):
        if key in value or slot.key in value:
            return value[key if key in value else slot.key]
        value = value.get(_PLURALS.get(slot.spec.role))
    elif slot.spec.role not in _SETTINGS[name].roles:
        return None
    return None if name.endswith("_init") and slot.spec.init is not None else value  # such as a gain's 1


def distribute(given: Mapping[str, Any], slots: Mapping[str, Slot]) -> None:
    """Give each slot what it has no setting for yet."""
    if not (given := checked(given)):
        return
    learned = {key: slot for key, slot in slots.items() if not slot.spec.statistic}
    known = list(dict.fromkeys([*_PLURALS.values(), *learned, *(slot.key for slot in learned.values())]))
    for name, value in given.items():
        if isinstance(value, dict) and (unknown := [key for key in value if key not in known]):
            raise ValueError(f"the keys of {name} must be among {', '.join(map(repr, known))}; got {unknown[0]!r}")
    for key, slot in learned.items():
        found = {name: _chosen(name, value, key, slot) for name, value in given.items()}
        found = {n: v for n, v in found.items() if v is not None and _SETTINGS[n].yields_to not in slot.settings}
        if found.get("l2") and found.get("weight_decay"):
            raise ValueError(f"{key} must have either l2 or weight_decay, got both")
        for constraint in found.get("constraints", ()):
            constraint.check(slot.spec)
        slot.settings = found | slot.settings


def initialiser(slot: Slot) -> Any:
    choices = slot.settings.get("bias_init"), slot.settings.get("weight_init"), slot.spec.init
    return next((init for init in choices if init is not None), "xavier" if slot.spec.role == "weight" else 0.0)


def optimiser_options(slot: Slot) -> dict[str, Any]:
    updater = slot.settings.get("updater")
    options = {} if updater is None else {"updater": updater.kind, **updater.options}
    return options | ({"lr": slot.settings["lr"]} if "lr" in slot.settings else {})


def is_regularised(slot: Slot) -> bool:
    return any(slot.settings.get(name) for name in ("l1", "l2", "weight_decay"))


def coefficient(slot: Slot, name: str, clock: Clock) -> float:
    value = slot.settings.get(name, 0.0)
    return checks.number(f"the scheduled {name}", value(*clock), 0) if isinstance(value, Schedule) else value


Penalties = list[tuple[float, Array]]


def penalties(slots: Iterable[Slot], clock: Clock) -> Penalties:
    """What regularisation adds to a score: factors, each with a sum."""
    found = []
    for slot in slots:
        if l1 := coefficient(slot, "l1", clock):
            found.append((l1, sums.total_array(slot.flat_data, "magnitudes")))
        if l2 := coefficient(slot, "l2", clock) + coefficient(slot, "weight_decay", clock):
            found.append((l2 / 2, sums.total_array(slot.flat_data, "squares")))
    return found
