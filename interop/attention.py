"""Attention in a form that a framework can hold: the seed is an array, and a score function is named by a string."""

import dataclasses
import functools
import inspect
from typing import Any

from hotloop.kernels.core.views import computed
from hotloop.kernels.formulas.attention import ScoreFunction, takes_head, traced_score
from hotloop.kernels.formulas.captures import remembered
from hotloop.kernels.ops import records
from hotloop.kernels.ops.attention import MixedMask

from . import formulas


@remembered
def score_name(function: ScoreFunction) -> str:
    """The name of a score function. It stands for a formula of the score, the two positions and the head."""
    traced_score(function)  # which refuses anything else
    count = 4 if takes_head(function) else 3
    return formulas.name_of(lambda *values: function(*values[:count]), 3)


@functools.cache
def score_function(name: str | None) -> ScoreFunction | None:
    """The score function that `score_name` gave this name, or None for no name."""
    if name is None:
        return None
    formula = formulas.named(name)
    return lambda score, i, j, head: formula(score, i, j, head)


def kernel_options(seed: Any, score: str | None) -> dict[str, Any]:
    """The options of `kernels.attention` for the view of a seed, which has no axes, and for a score function's name."""
    return {
        "seed": None if seed is None else computed(int, seed),
        "score": score_function(score),
    }


def _with_kernel_options(operation: Any) -> Any:
    mask_at = list(inspect.signature(operation).parameters).index("mask")

    @functools.wraps(operation)  # a record reads the signature
    def call(*args: Any, seed: Any, score: str | None, **options: Any) -> Any:
        operands = [MixedMask(arg) if place == mask_at else arg for place, arg in enumerate(args)]
        return operation(*operands, **kernel_options(seed, score), **options)

    return call


RECORD = dataclasses.replace(
    records.attention,
    forward=_with_kernel_options(records.attention.forward),
    backward=_with_kernel_options(records.attention.backward),
)
