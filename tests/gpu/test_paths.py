"""The paths that the GPU's planners choose at sizes which the CPU's tests do not reach."""

import itertools

import cupy
import numpy as np
import pytest
from narrow import BFLOAT16, exact
from recurrences import KINDS, Problem, random_mask
from support import assert_close, on_any_threads

import hotloop
from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core.plan import plans
from hotloop.kernels.cuda import tuning
from hotloop.kernels.cuda.gemm import tiled

from . import mirror

DTYPES = {"float64": np.float64, "float32": np.float32, "tf32": np.float32, "16 bits": BFLOAT16}
TILES = sorted({(name, tile) for table in tuning.TILES.values() for name in DTYPES for tile in table[name]})


@pytest.fixture(autouse=True)
def _mirrored(monkeypatch):
    mirror.install(monkeypatch)
    plans.clear()  # the tests change what the planners choose
    yield
    plans.clear()


@pytest.fixture(params=TILES, ids=lambda p: f"{p[0]}-{'x'.join(map(str, p[1]))}")
def integers(request, monkeypatch):
    """Forces a tile. Gives arrays of small integers, whose products and sums are exact even in TF32."""
    (precision, tile), rng = request.param, np.random.default_rng(0)
    monkeypatch.setattr(tiled, "_tile", lambda *_: tile)
    hotloop.set_allow_tf32(precision == "tf32")
    return lambda *shape: rng.integers(-9, 10, shape).astype(DTYPES[precision])


def test_each_tile_multiplies(integers):
    for a_order, b_order in itertools.product("CF", "CF"):
        a, b = np.asarray(integers(270, 264), order=a_order), np.asarray(integers(264, 140), order=b_order)
        bias = integers(140)
        (y,) = on_any_threads(lambda a=a, b=b, bias=bias: [kernels.matmul(a, b, bias, activation="relu")])
        np.testing.assert_array_equal(y, (np.matmul(*exact(a, b)) + exact(bias)[0]).clip(0).astype(a.dtype))


def test_each_tile_convolves(integers):
    x, w, dy, options = integers(3, 18, 17, 15), integers(133, 18, 3, 3), integers(3, 133, 17, 15), {"padding": 1}
    ours = on_any_threads(lambda: (kernels.conv(x, w, **options), *kernels.conv_backward(dy, x, w, **options)))
    expected = reference.conv(*exact(x, w), **options), *reference.conv_backward(*exact(dy, x, w), **options)
    for found, sums in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(found, sums.astype(x.dtype))


@pytest.mark.parametrize("precision", ["tf32", "16 bits"])
def test_the_tensor_cores_take_an_address_that_is_not_aligned(precision):
    hotloop.set_allow_tf32(True)
    memory = np.random.default_rng(0).integers(-9, 10, (2, 9, 7, 32)).astype(DTYPES[precision])
    x, w = memory[..., 1:25].transpose(0, 3, 1, 2), memory[0, :, :3, 3:27].transpose(0, 2, 1)[:, :, None]
    expected = reference.conv(*exact(x, w), padding=1)
    np.testing.assert_array_equal(kernels.conv(x, w, padding=1), expected.astype(x.dtype))


@pytest.mark.parametrize("tf32", [False, True])
def test_coordinates_that_need_more_than_32_bits(tf32):
    hotloop.set_allow_tf32(tf32)
    rng, options = np.random.default_rng(0), {"padding": 2**16, "dilation": 2**16}
    x, w = (rng.integers(-9, 10, shape).astype(np.float32) for shape in ((2, 8, 5, 6), (4, 8, 3, 3)))
    np.testing.assert_array_equal(kernels.conv(x, w, **options), reference.conv(x, w[..., 1:2, 1:2]))
    with pytest.raises(ValueError, match="x's coordinates must fit in 63 bits"):
        kernels.conv(x[..., None], w[..., None].repeat(3, -1), padding=2**22, dilation=2**22)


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
