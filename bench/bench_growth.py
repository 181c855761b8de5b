"""How time grows when one size grows tenfold; and the time of the smallest calls, beside NumPy's smallest matmul."""

import timeit

import numpy as np
import pytest
from growth import GROWING

from hotloop import kernels, optim
from hotloop.bench import timing


@pytest.mark.parametrize("case", GROWING)
def test_growth(case, capsys):
    small, large = timing.best_times({str(scale): GROWING[case](scale) for scale in (1, 10)}, 2).values()
    with capsys.disabled():
        print(f"\n{case}: {large / small:.1f} times as long")


SMALL = [
    "a @ a", "huber_loss(a, a)", "huber_loss_backward(a, a)", "activate(a, 'relu')", "softmax(a)", "matmul(a, a)",
    "matmul(a, packed, out=table)", "conv(x, w)", "conv_backward(y, x, w)",
    "max_pool(x, 2)", "batch_norm(x)", "layer_norm(a)", "embedding(table, rows)", "dropout(a, 0.5, seed=1)",
    "lstm(steps, gates, gates)", "lstm(steps, gates, gates, mask=mask, reverse=True)", "lstm_backward(steps, saved)",
    "conv_backward(y, x, w, out=(dx, dw, None))", "adam.step()",
    "adam_step(table, a, mean, square, 1)", "apply_proximal_gradient_descent(table, 0.1, 0.1, 0.1, a)",
    "sparse_apply_proximal_gradient_descent(table, 0.1, 0.1, 0.1, a, rows)",
]  # fmt: skip


def test_small_calls(capsys):
    shapes = {"x": (1, 4, 4, 4), "w": (4, 4, 3, 3), "y": (1, 4, 2, 2), "a": (4, 4), "table": (4, 4)}
    shapes |= {"steps": (1, 1, 4), "gates": (16, 4), "mean": (4, 4), "square": (4, 4), "mask": (1, 1)}
    shapes |= {"dx": shapes["x"], "dw": shapes["w"]}
    names = vars(kernels) | {name: np.ones(shape, "f4") for name, shape in shapes.items()}
    names |= {"rows": np.arange(4), "adam": optim.Adam([optim.Parameter(np.ones(16, "f4"), np.ones(16, "f4"))])}
    names |= {"packed": kernels.pack(names["a"]), "saved": eval("lstm(steps, gates, gates)", names).saved}
    turns = [[timeit.timeit(call, number=100, globals=names) for call in SMALL] for _ in range(100)]
    with capsys.disabled():
        for call, best in zip(SMALL, np.min(turns, 0), strict=True):
            print(f"\n{best * 1e4:5.1f} µs  {call}", end="")
