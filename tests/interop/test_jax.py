"""The kernels as JAX's functions, against JAX's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import assert_close, run_python

from hotloop.interop import jax as hj
from hotloop.interop.jax import differentiation, ffi
from hotloop.kernels.ops import records


@pytest.fixture(autouse=True)
def _with_float64():
    with jax.enable_x64():
        yield


def conv(x, w, bias, names):
    y = jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), names, 2)
    return y + (bias if names[0] == "NHWC" else bias[:, None, None])


def scanned(step, x, state):
    def masked(old, given):
        new = step(old, given[0])
        return tuple(jnp.where(given[1], *pair) for pair in zip(new, old, strict=True)), new[0] * given[1]

    last, y = jax.lax.scan(masked, state, (x.swapaxes(0, 1), MASK.T[..., None]), reverse=True)
    return y.swapaxes(0, 1), *last


def lstm(x, w_ih, w_hh, bias, h0, c0):
    def step(state, x):
        i, f, g, o = jnp.split(x @ w_ih.T + state[0] @ w_hh.T + bias, 4, 1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c

    return scanned(step, x, (h0, c0))


def gru(x, w_ih, w_hh, b_ih, b_hh, h0):
    def step(state, x):
        (xr, xu, xn), (hr, hu, hn) = jnp.split(x @ w_ih.T + b_ih, 3, 1), jnp.split(state[0] @ w_hh.T + b_hh, 3, 1)
        u = jax.nn.sigmoid(xu + hu)
        return ((1 - u) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + u * state[0],)

    return scanned(step, x, (h0,))


def huber(a, y, weights):
    error = abs(a - y)
    return (weights * jnp.where(error < 0.5, error**2 / 2, 0.5 * error - 0.125)).sum()


MASK = np.array([[True, False, True], [True, True, False]])
WINDOW, SCAN = {"stride": (2, 1), "padding": "same", "dilation": (1, 2), "groups": 2}, {"mask": MASK, "reverse": True}
CASES = {  # ours, JAX's, and the shapes of the arrays
    "conv": (
        partial(hj.conv, **WINDOW),
        partial(conv, names=("NCHW", "OIHW", "NCHW")),
        [(2, 4, 6, 5), (6, 2, 3, 2), (6,)],
    ),
    "conv, channels last": (
        partial(hj.conv, **WINDOW, channels_last=True),
        partial(conv, names=("NHWC", "HWIO", "NHWC")),
        [(2, 6, 5, 4), (3, 2, 2, 6), (6,)],
    ),
    "lstm": (
        lambda *args: hj.lstm(*args[:4], h0=args[4], c0=args[5], **SCAN),
        lstm,
        [(2, 3, 4), (20, 4), (20, 5), (20,), (2, 5), (2, 5)],
    ),
    "gru": (
        lambda *args: hj.gru(*args[:5], h0=args[5], **SCAN),
        gru,
        [(2, 3, 4), (15, 4), (15, 5), (15,), (15,), (2, 5)],
    ),
    "huber": (partial(hj.huber_loss, delta=0.5, reduction="sum"), huber, [(4, 5), (4, 5), (4, 1)]),
}
each_case = pytest.mark.parametrize("case", CASES)


def arrays(case, dtype="float64"):
    return [
        jnp.asarray(np.random.default_rng(i).standard_normal(shape), dtype) for i, shape in enumerate(CASES[case][2])
    ]


def with_gradients(function):
    def loss(*args):
        return sum(jnp.sin(value).sum() for value in jax.tree.leaves(function(*args)))

    return lambda *args: jax.tree.leaves((function(*args), jax.grad(loss, range(len(args)))(*args)))


def assert_same(ours, theirs, dtype):
    for value, expected in zip(ours, theirs, strict=True):
        assert_close(np.asarray(value), expected, dtype, ulps=256)


@each_case
def test_values_and_gradients_with_and_without_jit(case, dtype):
    (ours, theirs), given = map(with_gradients, CASES[case][:2]), arrays(case, dtype)
    expected = jax.jit(theirs)(*given)
    assert_same(ours(*given), expected, dtype)
    assert_same(jax.jit(ours)(*given), expected, dtype)
    assert "custom_call @hotloop" in jax.jit(ours).lower(*given).as_text()


@each_case
def test_finite_differences(case):
    check_grads(jax.jit(CASES[case][0]), arrays(case), order=1, modes=["rev"], eps=1e-6)


@each_case
@pytest.mark.parametrize("mapped", [0, 1])
def test_vmap(case, mapped):
    given = arrays(case)
    given[mapped] = jnp.stack([given[mapped], -0.5 * given[mapped], given[mapped] + 1], 1)
    axes = [1 if i == mapped else None for i in range(len(given))]
    assert_same(*(jax.jit(jax.vmap(with_gradients(f), axes))(*given) for f in CASES[case][:2]), np.dtype("float64"))


@each_case
def test_mistakes_are_refused_while_tracing(case):
    function, (first, *rest) = jax.jit(CASES[case][0]), arrays(case)
    with pytest.raises(TypeError, match="must be float32 or float64, got float16"):
        function(first.astype("float16"), *rest)
    with pytest.raises(ValueError, match="must"):
        function(first.ravel(), *rest)


def test_the_kernels_refuse_bad_options_while_tracing():
    x, w, bias = arrays("conv")
    with pytest.raises(ValueError, match=r"bias must have shape \(6,\)"):
        jax.eval_shape(partial(hj.conv, groups=np.int64(2)), x, w, bias[:2])
    with pytest.raises(ValueError, match="delta must be positive"):
        jax.eval_shape(partial(hj.huber_loss, delta=0), x, x)


def test_a_record_is_all_that_a_new_function_needs():
    """The backward function of softmax reads the result."""
    ours = with_gradients(lambda x: differentiation.apply(records.softmax, {"x": x}, axis=1))
    x = arrays("huber")[0]
    assert_same(ours(x), with_gradients(jax.nn.softmax)(x), x.dtype)


def test_a_second_derivative_is_refused():
    with pytest.raises((ValueError, TypeError), match=r"differentiated|forward-mode"):
        jax.grad(jax.grad(lambda a: hj.huber_loss(a, 0.0)))(0.3)


def test_a_kernels_error_reaches_the_caller(monkeypatch):
    compiled = jax.jit(hj.huber_loss).lower(jnp.ones(3), jnp.ones(3)).compile()
    monkeypatch.setattr(ffi, "plan_for", lambda *_: 1 / 0)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="hotloop: ZeroDivisionError"):
        compiled(jnp.ones(3), jnp.ones(3)).block_until_ready()


def test_an_unknown_version_takes_callbacks_with_a_warning(monkeypatch):
    (ours, theirs), given = map(with_gradients, CASES["gru"][:2]), arrays("gru")
    monkeypatch.setattr(ffi, "version", lambda: (9, 9))
    monkeypatch.setattr(ffi, "_is_registered", ffi._is_registered.__wrapped__)
    with pytest.warns(UserWarning, match=r"has \(9, 9\): it uses jax\.pure_callback"):
        lowered = jax.jit(ours).lower(*given)
    assert "@hotloop" not in lowered.as_text()
    assert_same(lowered.compile()(*given), theirs(*given), np.dtype("float64"))


def test_python_can_end_while_calls_are_queued():
    code = """
        import jax.numpy as jnp
        from hotloop.interop.jax import conv
        x, w = jnp.ones((8, 64, 4000)), jnp.ones((64, 64, 1)) / 64
        for _ in range(30):
            x = conv(x, w)
        print("queued")
    """
    assert run_python(code).stdout == "queued\n"
