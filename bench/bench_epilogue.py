"""What fusing an epilogue saves: one call, against the product followed by an element-wise pass in place."""

import functools

import numpy as np
import pytest

from hotloop import kernels
from hotloop.bench import comparing, timing
from hotloop.kernels import math as m
from hotloop.kernels.ops import mapping

FORMULAS = {"residual": lambda z, skip: m.relu(z + skip), "gate": lambda z, gate: z * m.sigmoid(gate)}
CASES = {  # the operation, its formula, and the shapes of its two arrays
    "1 x 1": (kernels.conv, "residual", (16, 64, 56, 56), (256, 64, 1, 1)),
    "3 x 3": (functools.partial(kernels.conv, padding=1), "residual", (16, 64, 56, 56), (64, 64, 3, 3)),
    "depthwise": (functools.partial(kernels.conv, padding=1, groups=96), "residual", (16, 96, 56, 56), (96, 1, 3, 3)),
    "matmul": (kernels.matmul, "gate", (4096, 128), (128, 1024)),
}


def channels_last(rng, shape):
    return np.moveaxis(rng.standard_normal((shape[0], *shape[2:], shape[1]), "f4"), -1, 1)


@pytest.mark.parametrize("name", CASES)
def test_fused_against_separate(name, capsys):
    rng, (operation, kind, *shapes) = np.random.default_rng(0), CASES[name]
    x, w = (channels_last(rng, shape) for shape in shapes)
    y, formula = operation(x, w), FORMULAS[kind]
    operand = channels_last(rng, y.shape)
    contenders = {
        "fused": lambda: operation(x, w, activation=formula, operands=(operand,), out=y),
        "separate": lambda: mapping.evaluate(formula, operation(x, w, out=y), operand, out=y),
    }
    comparing.compare(contenders, zero=0)
    times = timing.best_times(contenders | {"without the formula": lambda: operation(x, w, out=y)}, 1)
    with capsys.disabled():
        print(
            f"\n{name}, {kind}:", ", ".join(f"{how} {seconds * 1e3:.2f} ms" for how, seconds in times.items()), end=""
        )
