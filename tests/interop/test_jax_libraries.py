"""`accelerate` under Flax, and under Keras on its JAX back end, against the same models without it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, run_python

from hotloop.interop import jax as hj

pytestmark = pytest.mark.slow
IMAGES = np.random.default_rng(0).standard_normal((4, 16, 16, 8), np.float32)


def assert_same(ours, theirs):
    for value, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_close(np.asarray(value), expected, np.float32, ulps=256)


def convolutions(lowered):
    """How many convolutions of a lowered function are calls of the kernels, and how many are XLA's."""
    text = lowered.as_text()
    return text.count("custom_call @hotloop"), text.count("stablehlo.convolution")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Conv(16, (3, 3), padding="CIRCULAR", kernel_dilation=2)(x)), None


class Autoencoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.BatchNorm(use_running_average=False)(nn.Conv(16, (3, 3), 2, use_bias=False)(x)))
        x, _ = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()(x, None)
        x = nn.Dropout(0.1, deterministic=False)(nn.Conv(16, (3, 3), feature_group_count=16)(x))
        return nn.ConvTranspose(8, (4, 4), (2, 2))(x)


def test_a_linen_model_with_state_and_lifted_transformations():
    model, key = Autoencoder(), jax.random.key(0)
    shapes = jax.eval_shape(model.init, key, IMAGES)
    rng = np.random.default_rng(1)
    variables = jax.tree.map(lambda like: rng.standard_normal(like.shape, np.float32) / 8, shapes)

    def gradients(apply):
        def loss(params):
            y, state = apply(variables | {"params": params}, IMAGES, mutable=["batch_stats"], rngs={"dropout": key})
            return jnp.square(y - IMAGES).mean(), state

        return jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(variables["params"])

    ours, theirs = gradients(hj.accelerate(model.apply)), gradients(model.apply)
    assert convolutions(ours) == convolutions(theirs)[::-1] == (12, 0)
    assert_same(*(lowered.compile()(variables["params"]) for lowered in (ours, theirs)))


def test_an_nnx_step_that_updates_its_model_in_place():
    @nnx.jit
    def step(model, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x) - x).mean())(model)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(model, nnx.Param), gradients))
        return loss

    options = {"kernel_init": lambda _, shape, dtype: np.resize(IMAGES, shape) / 8, "rngs": nnx.Rngs(0)}
    layers = nnx.Conv(8, 16, (3, 3), 2, **options), nnx.tanh, nnx.ConvTranspose(16, 8, (3, 3), (2, 2), **options)
    ours, fast = nnx.Sequential(*layers), hj.accelerate(step)
    theirs = nnx.clone(ours)
    losses = [(fast(ours, IMAGES), step(theirs, IMAGES)) for _ in range(3)]
    assert losses[-1][0] < losses[0][0]
    assert_same(*zip(*losses, strict=True))
    assert_same(nnx.state(ours), nnx.state(theirs))
    assert convolutions(fast.lower(ours, IMAGES)) == (5, 0)


def test_keras_trains_and_predicts(tmp_path):
    """Keras chooses its back end when it is imported, and so needs a process of its own."""
    code = """
        import keras, numpy as np
        from keras import layers
        from hotloop.interop import jax as hj

        x = np.random.default_rng(0).standard_normal((8, 16, 16, 8), np.float32)
        start = lambda shape, dtype: np.resize(x, shape) / 8
        model = keras.Sequential([
            keras.Input(x.shape[1:]),
            layers.Conv2D(16, 3, 2, "same", activation="tanh", kernel_initializer=start),
            layers.DepthwiseConv2D(3, padding="same", depthwise_initializer=start),
            layers.Conv2DTranspose(8, 3, 2, "same", kernel_initializer=start),
        ])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        weights, options = model.get_weights(), {"batch_size": 4, "verbose": 0}

        def train(wrap):
            model.set_weights(weights)
            losses = wrap(model.fit)(x, x, epochs=2, shuffle=False, **options).history["loss"]
            return losses, wrap(model.predict)(x, **options), *model.get_weights()

        expected = train(lambda function: function)  # which Keras has then compiled already
        assert not hj.report()
        for found, wanted in zip(train(hj.accelerate), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
        assert [*hj.report().values()] == ["hotloop"] * 8, hj.report()
    """
    run_python(code, env={"KERAS_BACKEND": "jax", "KERAS_HOME": tmp_path})
