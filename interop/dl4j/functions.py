"""Deeplearning4j's activations, losses, distributions and schedules as ours."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from hotloop.layers import activations, distributions, initializers
from hotloop.optim import schedules

from . import entries
from .entries import Entry, tagged

T = TypeVar("T")


def with_correction(what: str, ours: T) -> T:
    """Warn that a loaded network will not repeat a mistake of Deeplearning4j's, and return `ours`."""
    warnings.warn(
        f"DL4J computes {what} wrongly and hotloop does not, so outputs will differ from DL4J's", stacklevel=2
    )
    return ours


def _relu(e: Entry) -> Any:
    options = e.options(cap="max", threshold="threshold", negative_slope="negativeSlope")
    return activations.ReLU(**options) if "cap" in options or any(options.values()) else "relu"


_ACTIVATIONS: dict[str, Callable[[Entry], Any]] = {
    **{name: lambda e, name=name: name for name in activations.NAMES if name not in ("exp", "gelu_tanh")},
    "relu": _relu,
    "lrelu": lambda e: "leakyrelu" if e.get("alpha", 0.01) == 0.01 else activations.LeakyReLU(e.get("alpha")),
    "elu": lambda e: "elu" if e.get("alpha", 1) == 1 else activations.ELU(e.get("alpha")),
    "thresholdedrelu": lambda e: activations.ThresholdedReLU(e.get("theta", 1.0)),
    "gelu": lambda e: with_correction("the precise GELU", "gelu_tanh") if e.get("precise", False) else "gelu_sigmoid",
    "rrelu": lambda e: with_correction("RReLU at inference", activations.RReLU(**e.options(low="l", high="u"))),
}


def activation(owner: Entry, *fields: str, default: str = "sigmoid") -> Any:
    e = tagged(owner.first(*fields or ("activationFn", "activationFunction", "activation"), default=default))
    return e.find(_ACTIVATIONS, "activation", "activation")(e)


_LOSSES = {  # by class without "Loss", or by the old enum
    **{name: name for name in ("l1", "l2", "mse", "mae", "mape", "msle", "xent", "mcxent", "hinge", "poisson")},
    **{name: name for name in ("wasserstein", "multilabel", "fmeasure", "negativeloglikelihood", "squared_loss")},
    **{name: name for name in ("kl_divergence", "reconstruction_crossentropy")},
    **{spelling: name for name in ("squared_hinge", "cosine_proximity", "sparse_mcxent", "mixture_density")
       for spelling in (name, name.replace("_", ""))},
    "binaryxent": "xent",
    "kld": "kl_divergence",
    "mean_absolute_error": "mae",
    "mean_absolute_percentage_error": "mape",
    "mean_squared_logarithmic_error": "msle",
}  # fmt: skip


def loss(owner: Entry, *fields: str, default: str = "mcxent") -> dict[str, Any]:
    """The options `loss` and `loss_options` for the loss in one of these fields."""
    e = tagged(owner.first(*fields or ("lossFn", "lossFunction"), default=default))
    options = e.options(beta="beta")
    if "weights" in e:
        options["weights"] = entries.array(e.get("weights")).ravel().tolist()
    return {"loss": e.find(_LOSSES, "loss", "loss"), "loss_options": options or None}


def _composite(e: Entry) -> distributions.Composite:
    parts = zip(e.get("distributionSizes"), e.get("reconstructionDistributions"), strict=True)
    return distributions.Composite([(size, reconstruction(tagged(part))) for size, part in parts])


_RECONSTRUCTIONS: dict[str, Callable[[Entry], Any]] = {
    "gaussian": lambda e: distributions.Gaussian(activation(e, default="identity")),
    "bernoulli": lambda e: distributions.Bernoulli(activation(e)),
    "exponential": lambda e: distributions.Exponential(activation(e, default="identity")),
    "composite": _composite,
    **dict.fromkeys(
        ("lossfunctionwrapper", "losswrapper"),
        lambda e: distributions.LossFunctionWrapper(activation=activation(e), **loss(e)),
    ),
}


def reconstruction(e: Entry) -> Any:
    return e.find(_RECONSTRUCTIONS, "reconstruction distribution", suffix="reconstructiondistribution")(e)


_DISTRIBUTIONS: dict[str, tuple[Any, ...]] = {  # a class, and the fields of its arguments
    **dict.fromkeys(("normal", "gaussian"), (initializers.Normal, "mean", "std")),
    "truncatednormal": (initializers.TruncatedNormal, "mean", "std"),
    "lognormal": (initializers.LogNormal, "mean", "std"),
    "uniform": (initializers.Uniform, "lower", "upper"),
    "binomial": (initializers.Binomial, "numberOfTrials", "probabilityOfSuccess"),
    "constant": (initializers.Constant, "value"),
    "orthogonal": (initializers.Orthogonal, "gain"),
}


def distribution(e: Entry) -> Any:
    kind, *fields = e.find(_DISTRIBUTIONS, "distribution", suffix="distribution")
    return kind(*map(e.get, fields))


def as_count(value: Any) -> Any:
    """An integer for a count that has been stored as a real. Any other value is left for its user to refuse."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


_SCHEDULES: dict[str, Callable[..., Any]] = {
    "fixed": lambda e, per: e.get("value"),
    "exponential": lambda e, per: schedules.Exponential(e.get("initialValue"), e.get("gamma"), per=per),
    "inverse": lambda e, per: schedules.Inverse(*map(e.get, ("initialValue", "gamma", "power")), per=per),
    "poly": lambda e, per: schedules.Poly(*map(e.get, ("initialValue", "power", "maxIter")), per=per),
    "sigmoid": lambda e, per: schedules.Sigmoid(*map(e.get, ("initialValue", "gamma", "stepSize")), per=per),
    "step": lambda e, per: schedules.Step(
        e.get("initialValue"), e.get("decayRate"), as_count(e.first("step", "steps")), per=per
    ),
    "map": lambda e, per: schedules.Map({int(i): value for i, value in e.get("values").items()}, per=per),
    "cycle": lambda e, per: schedules.Cycle(
        *map(e.get, ("initialLearningRate", "maxLearningRate", "cycleLength", "annealingLength", "annealingDecay")),
        per=per,
    ),
    "ramp": lambda e, per: schedules.Ramp(schedule(e.get("baseSchedule")), e.get("numIter")),
}


def schedule(value: Any) -> Any:
    """A rate or a coefficient as a number or as one of our schedules."""
    if isinstance(value, int | float):
        return value
    e = tagged(value)
    return e.find(_SCHEDULES, "schedule", suffix="schedule")(e, e.get("scheduleType", "ITERATION").lower())
