"""What each optimiser does to one element.

A formula takes the gradient g, the parameter p, its states, and `f`, whose attributes are the *factors*: the options
and what Python works out from them for each step, in float64. It returns the new parameter and states.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from hotloop.kernels.math import at_least, exp, fma, log, maximum, sign, sqrt, weighted, where

from . import tracing
from .tracing import Real, Value

FACTOR_WORDS = 12  # the float64 values in a rule's packed factors, whether it uses them or not
Formula = Callable[..., Sequence[Real]]


class _Names(dict[str, Value]):
    """A stand-in for `f` that records which factors a formula reads."""

    def __getattr__(self, name: str) -> Value:
        return self.setdefault(name, Value(name))


class Rule:
    """An update rule: a formula, traced when first needed, and the names of the optimiser states that it takes."""

    def __init__(self, formula: Formula, *states: str) -> None:
        self._formula, self.states, self.name = formula, states, formula.__name__.strip("_")

    def plan_key(self) -> "Rule":
        return self

    @functools.cached_property
    def names(self) -> list[str]:
        """The names of the factors that the formula reads."""
        self._formula(*[Value("")] * (2 + len(self.states)), names := _Names())
        return list(names)

    @functools.cached_property
    def _packer(self) -> Callable[..., bytes]:
        return struct.Struct(f"{len(self.names)}d{8 * (FACTOR_WORDS - len(self.names))}x").pack

    def pack(self, factors: Mapping[str, Any]) -> bytes:
        """The factors as a kernel reads them: `FACTOR_WORDS` float64 values, in the order of `names`."""
        return self._packer(*map(factors.__getitem__, self.names))

    @functools.cached_property
    def source(self) -> str:
        """The traced formula, whose inputs are `(g, p, *states, *factors)`."""
        arrays, names = 2 + len(self.states), self.names

        def flat(*args: Value) -> Sequence[Real]:
            return self._formula(*args[:arrays], SimpleNamespace(**dict(zip(names, args[arrays:], strict=True))))

        return tracing.trace(flat, arrays + len(names))


def _rule(*states: str, decays: bool = True) -> Callable[[Formula], Rule]:
    """Decorates a formula as a `Rule`. With `decays`, it gets `maximize` and weight decay: see `decay_factors`."""

    def make(formula: Formula) -> Rule:
        @functools.wraps(formula)
        def decayed(g: Real, p: Real, *rest: Any) -> Sequence[Real]:
            f = rest[-1]
            return formula(fma(g, f.direction, weighted(f.decay, p)), p * f.keep, *rest)

        return Rule(decayed if decays else formula, *states)

    return make


def decay_factors(options: Mapping[str, Any]) -> dict[str, float]:
    """The factors for the gradient's sign, for weight decay added to the gradient, and for decoupled weight decay."""
    decay, apart = options["weight_decay"], options.get("decoupled_weight_decay", False)
    keep = 1.0 - options["lr"] * decay if apart else 1.0
    return {"direction": -1.0 if options["maximize"] else 1.0, "decay": 0.0 if apart else decay, "keep": keep}


def adam_factors(options: Mapping[str, Any], step: int) -> dict[str, float]:
    """The factors of Adam and its variants at the `step`-th step. In float32, `1 - beta` would lose most digits."""
    beta1, beta2 = options["betas"]
    factors = decay_factors(options)
    factors["eps"], factors["beta1"], factors["beta2"] = options["eps"], beta1, beta2
    factors["rest1"], factors["rest2"] = 1 - beta1, 1 - beta2
    factors["rate"], factors["boost"] = options["lr"] / (1 - beta1**step), (1 - beta2**step) ** -0.5
    return factors


def _moments(g: Real, m: Real, v: Real, f: Any) -> tuple[Real, Real]:
    return fma(m, f.beta1, g * f.rest1), fma(v, f.beta2, g * f.rest2 * g)


def _deviation(v: Real, f: Any) -> Real:
    return fma(sqrt(v), f.boost, f.eps)


@_rule("exp_avg", "exp_avg_sq")
def adam(g: Real, p: Real, m: Real, v: Real, f: Any) -> Sequence[Real]:
    m, v = _moments(g, m, v, f)
    return p - f.rate * m / _deviation(v, f), m, v


@_rule("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
def amsgrad(g: Real, p: Real, m: Real, v: Real, peak: Real, f: Any) -> Sequence[Real]:
    m, v = _moments(g, m, v, f)
    peak = maximum(v, peak)
    return p - f.rate * m / _deviation(peak, f), m, v, peak


@_rule("exp_avg", "exp_inf")
def adamax(g: Real, p: Real, m: Real, peak: Real, f: Any) -> Sequence[Real]:
    m, peak = fma(m, f.beta1, g * f.rest1), maximum(peak * f.beta2, abs(g) + f.eps)
    return p - f.rate * m / peak, m, peak


@_rule("exp_avg", "exp_avg_sq")
def nadam(g: Real, p: Real, m: Real, v: Real, f: Any) -> Sequence[Real]:
    m, v = _moments(g, m, v, f)
    return p - fma(g, f.rate_now, m * f.rate_ahead) / _deviation(v, f), m, v


@_rule("exp_avg", "exp_avg_var")
def adabelief(g: Real, p: Real, m: Real, s: Real, f: Any) -> Sequence[Real]:
    m = fma(m, f.beta1, g * f.rest1)
    s = fma(s, f.beta2, (g - m) * f.rest2 * (g - m)) + f.eps
    return p - f.rate * m / _deviation(s, f), m, s


@_rule()
def sgd(g: Real, p: Real, f: Any) -> Sequence[Real]:
    return (fma(-f.lr, g, p),)


@_rule("momentum_buffer")
def momentum(g: Real, p: Real, v: Real, f: Any) -> Sequence[Real]:
    v = fma(v, f.momentum, g * f.share)
    return fma(-f.lr, where(f.nesterov, fma(v, f.momentum, g), v), p), v


@_rule("velocity", decays=False)
def velocity(g: Real, p: Real, v: Real, f: Any) -> Sequence[Real]:
    v = fma(v, f.momentum, -f.lr * g)
    return p + fma(v, f.momentum, -f.lr * g), v


@_rule("sum")
def adagrad(g: Real, p: Real, total: Real, f: Any) -> Sequence[Real]:
    total = fma(g, g, total)
    return p - f.rate * g / (sqrt(total) + f.eps), total


@functools.cache
def rmsprop(centered: bool, with_momentum: bool) -> Rule:
    @_rule("square_avg", *["grad_avg"] * centered, *["momentum_buffer"] * with_momentum)
    def rmsprop(g: Real, p: Real, square: Real, *rest: Any) -> Sequence[Real]:
        *more, f = rest
        variance = square = fma(square, f.alpha, g * f.rest * g)
        if centered:
            more[0] = fma(more[0], f.alpha, g * f.rest)
            variance = at_least(square - more[0] ** 2, 0)  # rounding can take it below 0
        move = g / (sqrt(variance) + f.eps)
        if with_momentum:
            move = more[-1] = fma(more[-1], f.momentum, move)
        return fma(-f.lr, move, p), square, *more

    return rmsprop


@_rule("square_avg", "acc_delta")
def adadelta(g: Real, p: Real, square: Real, moved: Real, f: Any) -> Sequence[Real]:
    square = fma(square, f.rho, g * f.rest * g)
    move = g * sqrt((moved + f.eps) / (square + f.eps))
    return fma(-f.lr, move, p), square, fma(moved, f.rho, move * f.rest * move)


def _shrunk(g: Real, p: Real, rate: Real, f: Any) -> Real:
    """A gradient step, a soft threshold and a decay, rounded as TensorFlow rounds them."""
    u = p - rate * g
    return sign(u) * at_least(abs(u) - where(f.l1 > 0, rate * f.l1, 0), 0) / (1 + rate * f.l2)


@_rule(decays=False)
def proximal(g: Real, p: Real, f: Any) -> Sequence[Real]:
    return (_shrunk(g, p, f.lr, f),)


@_rule("accumulator", decays=False)
def proximal_adagrad(g: Real, p: Real, total: Real, f: Any) -> Sequence[Real]:
    total = fma(g, g, total)
    return _shrunk(g, p, f.lr / sqrt(total), f), total


@functools.cache
def ftrl(square_root: bool) -> Rule:
    @_rule("accumulator", "linear", decays=False)
    def ftrl(g: Real, p: Real, old: Real, z: Real, f: Any) -> Sequence[Real]:
        total = fma(g, g, old)
        before, after = (sqrt(a) if square_root else exp(weighted(-f.lr_power, log(a))) for a in (old, total))
        z = z + g + 2 * f.l2_shrinkage * p - (after - before) / f.lr * p
        return where(abs(z) <= f.l1, 0, (f.l1 * sign(z) - z) / (after / f.lr + 2 * f.l2)), total, z

    return ftrl


@_rule(decays=False)
def add(g: Real, p: Real, f: Any) -> Sequence[Real]:
    return (p + g,)
