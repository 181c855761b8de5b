"""Each family of kernels and one compiled graph, against the reference. It needs no PyTorch, and so runs under qemu."""

import inspect

import numpy as np
import pytest
from support import assert_close, guard_memory, normal, on_any_threads, place

from hotloop import kernels
from hotloop import layers as L
from hotloop.kernels import reference
from hotloop.kernels.core import plan
from hotloop.kernels.graph import recording

FLOAT32 = np.dtype(np.float32)
IMAGE, SEQUENCES, ROWS = {"x": (2, 10, 7, 9)}, (7, 5, 11), (9, 37)


def cell(gates):
    return {"x": SEQUENCES, "w_ih": (gates * 18, 11), "w_hh": (gates * 18, 18), "h0": (7, 18)}


def filters(*shape):
    return {"w": shape, "bias": shape[:1]}


# Each case has an operation, the shapes of the arrays that have gradients, and its other arguments. The sizes leave
# partial tiles and partial vectors.
CASES = {
    "matmul": ("matmul", {"a": (53, 43), "b": (43, 70), "bias": (70,)}, {}),
    "matmul of one row": ("matmul", {"a": (1, 43), "b": (43, 70)}, {"activation": "tanh"}),
    "direct": ("conv", IMAGE | filters(19, 10, 3, 3), {"padding": 1, "algorithm": "direct"}),
    "strided 1-D": ("conv", {"x": (2, 3, 40)} | filters(17, 3, 5), {"stride": 2, "activation": "tanh"}),
    "winograd": ("conv", {"x": (1, 18, 12, 13)} | filters(17, 18, 3, 3), {"padding": 1, "algorithm": "winograd"}),
    "depthwise": ("conv", IMAGE | filters(10, 1, 3, 3), {"padding": 1, "groups": 10}),
    "depthwise with a multiplier": ("conv", IMAGE | filters(30, 1, 3, 3), {"padding": 1, "groups": 10}),
    "transposed": ("conv_transpose", IMAGE | {"w": (10, 5, 3, 3)}, {"stride": 2}),
    "attention": ("attention", {"q": (1, 2, 21, 10), "k": (1, 2, 35, 10), "v": (1, 2, 35, 9)}, {"causal": True}),
    "attention of one query": ("attention", {"q": (1, 2, 1, 10), "k": (1, 2, 35, 10), "v": (1, 2, 35, 9)}, {}),
    "lstm": ("lstm", cell(4), {}),
    "gru": ("gru", cell(3), {"reverse": True}),
    "scan": ("selective_scan", {"x": SEQUENCES, "b": (7, 5, 3), "c": (7, 5, 3), "d": (11,)},
             {"delta": np.full(SEQUENCES, 0.25, FLOAT32), "a": -np.arange(33, dtype=FLOAT32).reshape(11, 3) / 8}),
    "max pool": ("max_pool", IMAGE, {"kernel_size": 3, "stride": 2}),
    "average pool": ("avg_pool", IMAGE, {"kernel_size": 2, "padding": 1}),
    "upsample": ("upsample", IMAGE, {"scale_factor": 2}),
    "batch norm": ("batch_norm", IMAGE | {"weight": (10,), "bias": (10,)}, {}),
    "layer norm": ("layer_norm", {"x": ROWS, "weight": (37,), "bias": (37,)}, {}),
    "response norm": ("local_response_norm", IMAGE, {"size": 3, "alpha": 0.5}),
    "softmax": ("softmax", {"x": ROWS}, {}),
    "cross-entropy": ("softmax_cross_entropy", {"logits": ROWS}, {"labels": np.arange(9) * 4}),
    "huber": ("huber_loss", {"predictions": ROWS, "labels": ROWS}, {"delta": 0.5}),
    "activation": ("activate", {"x": ROWS}, {"activation": "gelu"}),
    "embedding": ("embedding", {"table": ROWS}, {"indices": np.array([8, 0, 3, 8])}),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _guarded_memory(monkeypatch):
    guard_memory(monkeypatch)
    yield
    plan.plans.clear()


def first(result):
    return np.asarray(result[0] if isinstance(result, tuple) else result)


def gradients_of(name, dy, arguments, result):
    """The backward pass, which is given whatever it takes of the forward pass's arguments and results."""
    backward = getattr(kernels, f"{name}_backward")
    known = arguments | {"dy": dy, "dloss": dy} | getattr(result, "_asdict", lambda: {"y": result})()
    return backward(**{key: known[key] for key in inspect.signature(backward).parameters if key in known})


@pytest.mark.parametrize("case", CASES)
def test_both_passes(case):
    (name, shapes, options), rng = CASES[case], np.random.default_rng(0)
    arrays = {key: normal(rng, FLOAT32, *shape, layout="channels-last", scale=0.5) for key, shape in shapes.items()}

    def expected(**changed):
        given = arrays | options | changed
        return first(getattr(reference, name)(**{key: given[key] for key in given if key != "algorithm"}))

    result = getattr(kernels, name)(**arrays, **options)
    assert_close(first(result), expected(), FLOAT32, ulps=256 if case == "winograd" else 32)  # which loses 1e-5
    dy = rng.standard_normal(first(result).shape).astype(FLOAT32)
    gradients = gradients_of(name, dy, arrays | options, result)
    for key, array in arrays.items():
        gradient = getattr(gradients, "dpredictions" if key == "logits" else f"d{key}")
        gradient = gradient.to_dense() if isinstance(gradient, kernels.RowSparse) else gradient
        direction = rng.standard_normal(array.shape)
        above, below = (np.sum(dy * expected(**{key: array + step * direction})) for step in (1e-6, -1e-6))
        # Independent errors of 1e-5 in the elements add up to that part of the gradient's norm, as a deviation.
        assert abs(np.sum(gradient * direction) - (above - below) / 2e-6) < 4e-5 * np.linalg.norm(gradient), key


def test_a_matmul_has_the_same_bits_on_any_threads(dtype):
    rng = np.random.default_rng(0)
    a, b = normal(rng, dtype, 53, 43), normal(rng, dtype, 43, 70)
    (y,) = on_any_threads(lambda: (kernels.matmul(a, b),))
    assert_close(y, reference.matmul(a, b), dtype)


@pytest.mark.parametrize("stored", ["bfloat16", "int8"])
def test_narrow_weights(stored):
    rng = np.random.default_rng(0)
    a, b = normal(rng, FLOAT32, 11, 43), rng.integers(-127, 128, (43, 70)).astype(FLOAT32)
    b[0] = 127  # so that int8's scales are 1, and both dtypes hold the weights exactly
    assert_close(kernels.matmul(a, kernels.pack(b, stored)), reference.matmul(a, b), FLOAT32)


def test_adam():
    rng = np.random.default_rng(0)
    param, grad, mean, squares = (place(rng.uniform(0.5, 2, ROWS).astype(FLOAT32), rng) for _ in range(4))
    expected = reference.adam_step(param, grad, mean, squares, 3, lr=0.1)
    kernels.adam_step(param, grad, mean, squares, 3, lr=0.1)
    for actual, value in zip((param, mean, squares), expected, strict=False):
        assert_close(actual, value, FLOAT32, ulps=4)


def test_the_sparse_proximal_update():
    rng = np.random.default_rng(0)
    var = normal(rng, FLOAT32, *ROWS)
    arguments = 0.3, 0.8, 0.5, normal(rng, FLOAT32, 3, 37), np.array([8, 0, 8])
    expected = reference.sparse_apply_proximal_gradient_descent(var, *arguments)
    assert_close(kernels.sparse_apply_proximal_gradient_descent(var, *arguments), expected, FLOAT32, ulps=8)


def test_dropout_keeps_its_share():
    kept = kernels.dropout(np.ones(10_001, FLOAT32), 0.75, seed=1)
    assert set(kept.tolist()) == {0, 4}
    assert kept.mean() == pytest.approx(1, abs=4 * 3**0.5 / 100)  # four standard deviations


def test_subnormals_count_as_zero_only_within_a_kernel():
    tiny = place(np.full(9, 1e-40, FLOAT32), np.random.default_rng(0))
    assert not kernels.elementwise(lambda x: x * 2.0**30, tiny).any()
    assert (tiny * 2.0**30).all()


def test_a_compiled_graph(monkeypatch):
    graphs, fuse = [], recording.fuse
    monkeypatch.setattr(recording, "fuse", lambda graph: graphs.append(graph) or fuse(graph))
    vertices = {
        "stem": (L.ConvolutionLayer(18, 3, padding=1, activation="relu"), "x"),
        "branch": (L.ConvolutionLayer(18, 3, padding=1), "stem"),
        "sum": (L.ElementWiseVertex(), "branch", "stem"),
        "relu": (L.ActivationLayer("relu"), "sum"),
    }
    net = L.ComputationGraph(vertices, inputs={"x": (3, 7, 9)}, outputs="relu", seed=0, dtype="float32")
    x, p = normal(np.random.default_rng(0), FLOAT32, 2, 3, 7, 9, layout="row-major"), net.param_table()
    p["stem_b"][...] = p["branch_b"][...] = np.linspace(-1, 1, 18)
    stem = reference.conv(x, p["stem_W"], p["stem_b"], padding=1, activation="relu")
    branch = reference.conv(stem, p["branch_W"], p["branch_b"], padding=1)
    assert_close(net.output(x), np.maximum(branch + stem, 0), FLOAT32)
    assert len(graphs) == 1
