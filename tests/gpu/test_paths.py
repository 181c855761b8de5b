"""The paths that the GPU's planners choose at sizes which the CPU's tests do not reach."""

import itertools

import cupy
import numpy as np
import pytest
from recurrences import KINDS, Problem, random_mask
from support import assert_close, on_any_threads

import hotloop
from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda import tuning
from hotloop.kernels.cuda.gemm import microkernel, tiled

from . import mirror

TILES = [(np.dtype(f"f{size}"), tile, False) for size, tiles in microkernel.TILES.items() for tile in tiles]
TILES += [(dtype, tile, True) for dtype, tile, _ in TILES if dtype == np.float32]


@pytest.fixture(autouse=True)
def _mirrored(monkeypatch):
    mirror.install(monkeypatch)
    plans.clear()  # the tests change what the planners choose
    yield
    plans.clear()


@pytest.fixture(params=TILES, ids=lambda p: f"{p[0]}-{p[1].rows}x{p[1].columns}{'-tf32' * p[2]}")
def exact(request, monkeypatch):
    """Forces a tile. Gives arrays of small integers, whose products and sums are exact even in TF32."""
    (dtype, tile, tf32), rng = request.param, np.random.default_rng(0)
    monkeypatch.setattr(tiled, "_tile", lambda *_: tile)
    hotloop.set_allow_tf32(tf32)
    return lambda *shape: rng.integers(-9, 10, shape).astype(dtype)


def test_each_tile_multiplies(exact):
    for a_order, b_order in itertools.product("CF", "CF"):
        a, b, bias = np.asarray(exact(150, 52), order=a_order), np.asarray(exact(52, 140), order=b_order), exact(140)
        (y,) = on_any_threads(lambda a=a, b=b, bias=bias: [kernels.matmul(a, b, bias, activation="relu")])
        np.testing.assert_array_equal(y, (a @ b + bias).clip(0))


def test_each_tile_convolves(exact):
    x, w, dy, options = exact(3, 18, 17, 15), exact(133, 18, 3, 3), exact(3, 133, 17, 15), {"padding": 1}
    ours = on_any_threads(lambda: (kernels.conv(x, w, **options), *kernels.conv_backward(dy, x, w, **options)))
    expected = reference.conv(x, w, **options), *reference.conv_backward(dy, x, w, **options)
    for pair in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(*pair)


def test_tf32_is_opt_in_and_rounds_to_nearest():
    a, one = np.float32([[1 + 2**-11 + 2**-20], [np.nan], [-np.inf]]), np.ones((1, 1), np.float32)
    assert not hotloop.get_allow_tf32()
    np.testing.assert_array_equal(kernels.matmul(a, one), a)
    hotloop.set_allow_tf32(True)
    np.testing.assert_array_equal(kernels.matmul(a, one).ravel(), [1 + 2**-10, np.nan, -np.inf])
    np.testing.assert_array_equal(kernels.matmul(a.astype(float), one.astype(float)), a)


@pytest.mark.parametrize("limit", ["ONE_LAUNCH_BYTES", "FUSED_TERMS"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_launch_for_each_step(kind, limit, monkeypatch):
    monkeypatch.setattr(tuning, limit, 0)
    rng = np.random.default_rng(0)
    problem = Problem(kind, rng, np.dtype(float), 19, 4, 5, 37, mask=random_mask(rng, 19, 4), reverse="F" in limit)
    problem.check(on_any_threads(problem.run))


def test_a_small_cell_takes_one_launch_for_all_steps(emulated):
    problem, emulated.events = Problem("lstm", np.random.default_rng(0), np.float32, 8, 30, 5, 64), []
    problem.run()
    names = [event[0].name for event in emulated.events if event != "download"]
    assert [name for name in names if "cell" in name] == ["recurrent_cell_forward", "recurrent_cell_backward"]


@pytest.mark.parametrize("duplicates", ["sequential", "sum"])
def test_more_indices_than_two_rounds_of_sorting_take(duplicates, dtype):
    rng = np.random.default_rng(0)
    var, indices = rng.standard_normal((900, 3)).astype(dtype), rng.integers(900, size=17_000)
    grad, twin = rng.standard_normal((17_000, 3)).astype(dtype), var.copy()
    kernels.sparse_apply_proximal_gradient_descent(var, 0.1, 0.2, 0.3, grad, indices, duplicates=duplicates)
    kernels.sparse_apply_proximal_gradient_descent.__wrapped__(
        twin, 0.1, 0.2, 0.3, grad, indices, duplicates=duplicates
    )
    np.testing.assert_array_equal(var, twin)  # the CPU's bits


@pytest.mark.parametrize("kind", ["bernoulli", "alpha", "gaussian"])
def test_dropout_draws_the_cpus_numbers(kind, dtype):
    x, options = np.ones((5, 7, 3, 9), dtype).transpose(0, 3, 1, 2), {"seed": 3, "kind": kind, "first_row": 2}
    assert_close(kernels.dropout(x, 0.3, **options), kernels.dropout.__wrapped__(x, 0.3, **options), dtype)


def test_more_axes_than_a_kernel_walks():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 3) * 4), rng.standard_normal((2, 1) * 4)
    assert_close(kernels.elementwise(lambda a, b: a * b, a, b), a * b, float)
    db = kernels.elementwise_backward(a, lambda a, b: a * b, a, b)[1]
    assert_close(db, (a * a).sum((1, 3, 5, 7), keepdims=True), float)
    options = {"seed": 1, "shared_axes": (1, 3, 5, 7)}
    assert_close(kernels.dropout(a, 0.5, **options), kernels.dropout.__wrapped__(a, 0.5, **options), float)


def test_a_boolean_mask_of_attention_may_stay_on_the_host():
    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((2, 3, 40, 5), np.float32), (rng.random((40, 1, 1, 2)) < 0.7).T
    y, _ = kernels.attention.__wrapped__(*[cupy.asarray(x)] * 3, np.broadcast_to(mask, (2, 3, 40, 40)))
    assert_close(y.get(), reference.attention(x, x, x, mask)[0], np.float32)
