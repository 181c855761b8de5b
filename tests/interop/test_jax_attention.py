"""Attention as a function of JAX's arrays, against JAX's and Flax's own."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.test_util import check_grads
from support import assert_close

from hotloop.interop.jax import dot_product_attention
from hotloop.kernels import math as m


@pytest.fixture(autouse=True)
def _with_float64():
    with jax.enable_x64():
        yield


def arrays(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def with_gradients(function, *operands):
    def both(*operands):
        y, backward = jax.vjp(function, *operands)
        return y, *backward(jnp.cos(y))

    return jax.jit(both)(*operands)


SHAPES = (2, 5, 4, 3), (2, 6, 2, 3), (2, 6, 2, 3)
MASK = (np.random.default_rng(1).random((2, 1, 5, 6)) < 0.7) | (np.arange(6) == 0)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([shape[1:] for shape in SHAPES], {"is_causal": True, "scale": 0.3}),
        (SHAPES, {"mask": MASK}),
        ([*SHAPES, (4, 5, 6)], {"mask": MASK[0]}),
    ],
)
def test_values_and_gradients_are_those_of_jax(shapes, options):
    operands = arrays(*shapes, dtype=np.float32)  # JAX takes the softmax in float32
    found, expected = (
        with_gradients(partial(function, **options), *operands)
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(np.asarray(ours), np.asarray(theirs), np.float32)


def window(score, i, j, head):
    return m.where(abs(i - j - 3) < 3, 2 * m.tanh(score) - (head + 1) * (i - j) / 4, -math.inf)  # query 0 sees no key


def test_all_derivatives_agree_with_finite_differences_under_one_dropout():
    def function(*operands, seed=0):
        noise = {"dropout_rate": 0.4, "dropout_rng": jax.random.key(seed)}
        return dot_product_attention(*operands, is_causal=True, score_mod=window, **noise)

    operands = arrays(*SHAPES, (5, 6))
    check_grads(jax.jit(function), operands, 1)
    check_grads(jax.jit(jax.grad(lambda q: jnp.sin(function(q, *operands[1:])).sum())), operands[:1], 1, ["fwd"])
    assert not np.allclose(function(*operands), function(*operands, seed=1))


@pytest.mark.parametrize(
    "options", [{"mask": MASK}, {"mask": MASK[0]}, {"dropout_rate": 0.5}], ids=["each", "shared", "dropout"]
)
def test_vmap_gives_what_a_loop_does(options):
    queries, k, v = arrays((3, *SHAPES[0]), *SHAPES[1:])

    @jax.jit
    @jax.value_and_grad
    def function(q):
        return jnp.sin(dot_product_attention(q, k, v, dropout_rng=jax.random.key(0), **options)).sum()

    for found, expected in zip(jax.vmap(function)(queries), zip(*map(function, queries), strict=True), strict=True):
        assert_close(np.asarray(found), np.stack(expected), np.float64)


def test_it_serves_as_the_attention_function_of_flax():
    (x,) = arrays((2, 5, 8))
    options = {"mask": linen.make_causal_mask(x[..., 0]), "deterministic": True}
    stock = linen.MultiHeadDotProductAttention(2, dropout_rate=0.1)
    params = jax.jit(partial(stock.init, **options))(jax.random.key(0), x)
    found, expected = (
        jax.jit(partial(module.apply, **options))(params, x)
        for module in (stock.clone(attention_fn=dot_product_attention), stock)
    )
    assert_close(np.asarray(found), np.asarray(expected), np.float64)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"key must be \(N, positions, heads, features\)", {"key": np.ones((6, 2, 3))}),
        ("value must be float64", {"value": np.ones(SHAPES[2], np.float32)}),
        ("heads that divides", {"query": np.ones((2, 5, 3, 3))}),
        ("bias must broadcast", {"bias": np.ones((6, 5))}),
        ("dropout_rng must be a key", {"dropout_rate": 0.1}),
        ("score must be a function", {"score_mod": lambda score: score}),
    ],
)
def test_mistakes_are_refused_while_tracing(message, changes):
    arguments = dict(zip(("query", "key", "value"), arrays(*SHAPES), strict=True)) | changes
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: dot_product_attention(**arguments))
