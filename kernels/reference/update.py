"""Optimiser steps. They return new arrays, and change nothing in place."""

import numpy as np

from ._arrays import Array, double


def adam_step(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step: int,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    max_exp_avg_sq: Array | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    """The new parameter, moments and running maximum."""
    p, g = double(param), -double(grad) if maximize else double(grad)
    if decoupled_weight_decay:
        p = p * (1 - lr * weight_decay)
    elif weight_decay:
        g = g + weight_decay * p
    m = betas[0] * double(exp_avg) + (1 - betas[0]) * g
    v = betas[1] * double(exp_avg_sq) + (1 - betas[1]) * g * g
    peak = None if max_exp_avg_sq is None else np.maximum(double(max_exp_avg_sq), v)
    deviation = np.sqrt((v if peak is None else peak) / (1 - betas[1] ** step))
    return p - lr * m / (1 - betas[0] ** step) / (deviation + eps), m, v, peak


def apply_proximal_gradient_descent(var: Array, alpha: float, l1: float, l2: float, grad: Array) -> Array:
    u = double(var) - alpha * double(grad)
    if l1 > 0:
        u = np.sign(u) * np.maximum(np.abs(u) - alpha * l1, 0)
    return u / (1 + alpha * l2)
