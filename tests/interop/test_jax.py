"""The kernels as JAX's functions, against JAX's own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from support import assert_close

from hotloop import kernels
from hotloop.interop import jax as hj
from hotloop.interop.jax.differentiation import Operation, apply
from hotloop.kernels import math as m
from hotloop.kernels.ops import records

F64 = np.dtype("float64")


@pytest.fixture(autouse=True)
def _with_float64():
    with jax.enable_x64():
        yield


def conv(x, w, bias, names):
    y = lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), names, 2)
    return y + (bias if names[0] == "NHWC" else bias[:, None, None])


def conv_transpose(x, w, bias, names):
    """The data gradient of a convolution, whose x is longer than its windows reach."""
    like = jnp.zeros((2, 7, 5, 6) if names[0] == "NHWC" else (2, 6, 7, 5), x.dtype)
    _, backward = jax.vjp(lambda y: lax.conv_general_dilated(y, w, (2, 1), PADS, None, (1, 2), names, 2), like)
    return backward(x)[0] + (bias if names[0] == "NHWC" else bias[:, None, None])


def scanned(step, x, state, carry=True):
    def masked(old, given):
        new = step(old, given[0])
        return tuple(jnp.where(given[1], a, b * carry) for a, b in zip(new, old, strict=True)), new[0] * given[1]

    last, y = lax.scan(masked, state, (x.swapaxes(0, 1), MASK.T[..., None]), reverse=True)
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


def projected_lstm(x, w_ih, w_hh, w_hr, peephole, h0, c0):
    def step(state, x):
        i, f, g, o = jnp.split(x @ w_ih.T + state[0] @ w_hh.T, 4, 1)
        c = jnp.tanh(f + peephole[1] * state[1]) * state[1]
        c += jnp.tanh(i + peephole[0] * state[1]) * jax.nn.sigmoid(g)
        return (jnp.tanh(o + peephole[2] * c) * jax.nn.sigmoid(c)) @ w_hr.T, c

    return scanned(step, x, (h0, c0), carry=False)


def gru_that_resets_first(x, w_ih, w_hh, b_ih, b_hh, h0):
    def step(state, x):
        (xr, xu, xn), (wr, wu, wn) = jnp.split(x @ w_ih.T + b_ih + b_hh, 3, 1), jnp.split(w_hh.T, 3, 1)
        r, u = jax.nn.sigmoid(xr + state[0] @ wr), jax.nn.sigmoid(xu + state[0] @ wu)
        return ((1 - u) * jnp.tanh(xn + (r * state[0]) @ wn) + u * state[0],)

    return scanned(step, x, (h0,))


def normalised_rnn(x, w_ih, w_hh, bias, gain, h0):
    def step(state, x):
        parts = [jax.nn.standardize(v, epsilon=0.1) for v in (x @ w_ih.T, state[0] @ w_hh.T)]
        return (jnp.tanh(gain[0] * parts[0] + gain[1] * parts[1] + bias),)

    return scanned(step, x, (h0,))


@kernels.cell(gates=2, states=1, params=1)
def leaky(x, r, h, state, p):
    keep = m.sigmoid(x[0] + r[0] + p[0] * h)
    c = keep * state[0] + (1 - keep) * (x[1] + r[1])
    return m.tanh(c), (c,)


def leaky_by_jax(x, w_ih, w_hh, b_hh, params, h0, c0):
    def step(state, x):
        gate, new = jnp.split(x @ w_ih.T + state[0] @ w_hh.T + b_hh, 2, 1)
        keep = jax.nn.sigmoid(gate + params[0] * state[0])
        c = keep * state[1] + (1 - keep) * new
        return jnp.tanh(c), c

    y, h, c = scanned(step, x, (h0, c0))
    return y, h, c[None]


def huber(a, y, weights):
    error = abs(a - y)
    return (weights * jnp.where(error < 0.5, error**2 / 2, 0.5 * error - 0.125)).sum()


MASK = np.array([[True, False, True], [True, True, False]])
WINDOW, SCAN = {"stride": (2, 1), "padding": "same", "dilation": (1, 2), "groups": 2}, {"mask": MASK, "reverse": True}
PADS, FIRST, LAST = [(1, 0), (2, 1)], ("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")
TRANSPOSED = WINDOW | {"padding": PADS, "output_padding": (1, 0)}
CASES = {  # ours, JAX's, and the shapes of the arrays
    "conv": (
        partial(hj.conv, **WINDOW),
        partial(conv, names=FIRST),
        [(2, 4, 6, 5), (6, 2, 3, 2), (6,)],
    ),
    "conv, channels last": (
        partial(hj.conv, **WINDOW, channels_last=True),
        partial(conv, names=LAST),
        [(2, 6, 5, 4), (3, 2, 2, 6), (6,)],
    ),
    "conv with an activation": (
        partial(hj.conv, **WINDOW, activation="gelu", algorithm="direct"),
        lambda *args: jax.nn.gelu(conv(*args, FIRST), approximate=False),
        [(2, 4, 6, 5), (6, 2, 3, 2), (6,)],
    ),
    "conv with operands": (
        lambda *args: hj.conv(
            *args[:3],
            **WINDOW,
            channels_last=True,
            activation=lambda z, skip, gate, scale: m.tanh(z + skip) * gate * scale,
            operands=(*args[3:], 0.5),
        ),
        lambda *args: jnp.tanh(conv(*args[:3], LAST) + args[3]) * args[4] * 0.5,
        [(2, 6, 5, 4), (3, 2, 2, 6), (6,), (2, 3, 5, 6), (6,)],
    ),
    "conv_transpose": (
        partial(hj.conv_transpose, **TRANSPOSED),
        partial(conv_transpose, names=FIRST),
        [(2, 4, 3, 6), (4, 3, 3, 2), (6,)],
    ),
    "conv_transpose, channels last": (
        partial(hj.conv_transpose, **TRANSPOSED, channels_last=True, activation="relu"),
        lambda *args: jax.nn.relu(conv_transpose(*args, LAST)),
        [(2, 3, 6, 4), (3, 2, 3, 4), (6,)],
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
    "lstm with all options": (
        lambda x, w_ih, w_hh, w_hr, peephole, h0, c0: hj.lstm(
            x, w_ih, w_hh, h0=h0, c0=c0, peephole=peephole, w_hr=w_hr, activation="sigmoid", gate_activation=m.tanh,
            masked="reset", **SCAN,
        ),
        projected_lstm,
        [(2, 3, 4), (20, 4), (20, 3), (3, 5), (3, 5), (2, 3), (2, 5)],
    ),
    "gru that resets first": (
        lambda *args: hj.gru(*args[:5], h0=args[5], reset_after=False, **SCAN),
        gru_that_resets_first,
        [(2, 3, 4), (15, 4), (15, 5), (15,), (15,), (2, 5)],
    ),
    "rnn": (
        lambda *args: hj.rnn(*args[:4], gain=args[4], h0=args[5], eps=0.1, **SCAN),
        normalised_rnn,
        [(2, 3, 4), (5, 4), (5, 5), (5,), (2, 5), (2, 5)],
    ),
    "recurrent": (
        lambda x, w_ih, w_hh, b_hh, params, h0, c0: hj.recurrent(
            leaky, x, w_ih, w_hh, None, b_hh, params=params, h0=h0, state0=(c0,), **SCAN
        ),
        leaky_by_jax,
        [(2, 3, 4), (10, 4), (10, 5), (10,), (1, 5), (2, 5), (2, 5)],
    ),
    "huber": (partial(hj.huber_loss, delta=0.5, reduction="sum"), huber, [(4, 5), (4, 5), (4, 1)]),
}  # fmt: skip
each_case = pytest.mark.parametrize("case", CASES)
each_kind = pytest.mark.parametrize("case", ["conv with operands", "lstm", "huber"])


def arrays(case, dtype="float64"):
    return [
        jnp.asarray(np.random.default_rng(i).standard_normal(shape), dtype) for i, shape in enumerate(CASES[case][2])
    ]


def loss_of(function):
    return lambda *args: sum(jnp.sin(value).sum() for value in jax.tree.leaves(function(*args)))


def with_gradients(function):
    return lambda *args: (function(*args), jax.grad(loss_of(function), range(len(args)))(*args))


def assert_same(ours, theirs, dtype=F64):
    for value, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_close(np.asarray(value), expected, dtype, ulps=256)


def compared(transform, case, *given):
    """Compare a transformation of our function with that of JAX's. Returns the text of our program."""
    ours, theirs = (jax.jit(transform(function)) for function in CASES[case][:2])
    compiled = ours.lower(*given).compile()
    assert_same(compiled(*given), theirs(*given), given[0].dtype)
    return compiled.as_text()


def kernel_calls(text):
    return text.count('custom_call_target="hotloop"')


@each_case
def test_values_and_gradients_take_only_the_kernels(case):
    text = compared(with_gradients, case, *arrays(case))
    assert kernel_calls(text) in (2, 3)  # the result is computed once more, unless XLA finds it to be the same
    assert " convolution(" not in text
    assert " while(" not in text


@pytest.mark.parametrize("case", ["conv", "conv, channels last", "lstm", "gru", "huber"])
def test_values_and_gradients_with_and_without_jit(case, dtype):
    (ours, theirs), given = map(with_gradients, CASES[case][:2]), arrays(case, dtype)
    expected = jax.jit(theirs)(*given)
    assert_same(ours(*given), expected, dtype)
    assert_same(jax.jit(ours)(*given), expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["conv with operands", "gru", "huber"])
def test_finite_differences_of_the_first_and_the_second_order(case):
    check_grads(jax.jit(CASES[case][0]), arrays(case), order=2, eps=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"conv, channels last", "lstm", "gru"}))
def test_forward_mode_and_a_second_derivative(case):
    def derivatives(function):
        def of(*args):
            gradients = jax.grad(loss_of(function), range(len(args)))
            return jax.jvp(function, args, args), jax.grad(loss_of(gradients), (0, 1))(*args)

        return of

    assert " convolution(" not in compared(derivatives, case, *[array / 2 for array in arrays(case)])


def test_a_convolution_has_derivatives_of_any_order_on_the_kernels():
    def third(function):
        for _ in range(3):
            function = jax.grad(loss_of(function), (0, 1))
        return function

    assert " convolution(" not in compared(third, "conv", *[array / 8 for array in arrays("conv")])


@each_kind
@pytest.mark.parametrize("mapped", [0, 1])
def test_vmap(case, mapped):
    given = arrays(case)
    given[mapped] = jnp.stack([given[mapped], -0.5 * given[mapped], given[mapped] + 1], 1)
    axes = [1 if i == mapped else None for i in range(len(given))]
    compared(lambda function: jax.vmap(with_gradients(function), axes), case, *given)


@each_kind
def test_vmap_over_a_batch_is_one_call(case):
    first, *rest = arrays(case)
    over = partial(jax.vmap, in_axes=(0, *[None] * len(rest)))
    given = jnp.stack([first, -first, first + 1]), *rest
    text = compared(over, case, *given)
    assert (kernel_calls(text), " while(" in text) == (1, False)
    assert " while(" not in compared(lambda function: with_gradients(over(function)), case, *given)
    assert " while(" not in compared(lambda function: over(jax.grad(loss_of(function))), case, *given)


@each_kind
def test_jacobians_transposes_and_checkpoints(case):
    def everything(function):
        def of(first, *rest):
            y, backward = jax.vjp(lambda first: function(first, *rest), first)
            again = jax.linear_transpose(backward, y)((first,))
            checkpointed = jax.grad(loss_of(jax.checkpoint(function)))(first, *rest)
            return again, checkpointed, jax.jacfwd(function)(first, *rest), jax.jacrev(function, (0, 1))(first, *rest)

        return of

    compared(everything, case, *arrays(case))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "mean_by_weight", "mean_by_nonzero_weight_count"])
def test_hubers_definition_agrees_with_its_kernels(reduction):
    """Forward mode and `vmap` take the definition. In it too, a zero weight hides a NaN, and a zero divisor gives 0."""
    predictions, labels, weights = arrays("huber")
    labels, weights = labels.at[1, 2].set(np.nan), weights.at[1].set(0)
    loss, both = partial(hj.huber_loss, reduction=reduction), jnp.stack([weights, 0 * weights])
    mapped = jax.jit(jax.vmap(with_gradients(loss), (None, None, 0)))(predictions, labels, both)
    for index in range(2):
        expected = jax.jit(with_gradients(loss))(predictions, labels, both[index])
        assert_same([value[index] for value in jax.tree.leaves(mapped)], expected)


@pytest.mark.parametrize(("delta", "last"), [(2, np.inf), (np.inf, 5)])
def test_hubers_forward_mode_takes_infinities(delta, last):
    errors, ones = jnp.array([0, 1, -3, np.nan, last, -last]), jnp.ones(6)
    loss = partial(hj.huber_loss, labels=jnp.zeros(6), delta=delta, reduction="none")
    np.testing.assert_array_equal(jax.jvp(loss, (errors,), (ones,))[1], np.clip(errors, -delta, delta))


def test_a_mask_needs_no_promotion_of_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(CASES["gru"][0], *arrays("gru"))[0].shape == (2, 3, 5)


def test_winograds_algorithm_can_be_chosen_for_all_derivatives():
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(1, 4, 9, 9), (4, 4, 3, 3)])
    for algorithm in "direct", "winograd":
        y, change = jax.jvp(partial(hj.conv, w=w, padding=1, algorithm=algorithm), (x,), (x,))
        assert np.array_equal(y, kernels.conv(x, w, padding=1, algorithm=algorithm))
        assert np.array_equal(change, y)


@pytest.mark.parametrize("case", ["conv", "gru", "huber"])
def test_bfloat16_is_the_float32_result_rounded(case):
    given = arrays(case, "bfloat16")

    def results(*args):
        y, backward = jax.vjp(CASES[case][0], *args)
        return y, backward(jax.tree.map(jnp.ones_like, y)), jax.jvp(CASES[case][0], args, args)[1]

    exact = jax.jit(results)(*[array.astype("float32") for array in given])
    for value, expected in zip(jax.tree.leaves(jax.jit(results)(*given)), jax.tree.leaves(exact), strict=True):
        assert value.dtype == jnp.bfloat16
        np.testing.assert_allclose(value.astype("float32"), expected, rtol=2**-7, atol=1e-5 * abs(expected).max())


@each_case
def test_mistakes_are_refused_while_tracing(case):
    function, (first, *rest) = jax.jit(CASES[case][0]), arrays(case)
    with pytest.raises(TypeError, match=r"must be .*float32 or float64, got int32"):
        function(first.astype("int32"), *rest)
    with pytest.raises(ValueError, match="must"):
        function(first.ravel(), *rest)


def test_the_kernels_refuse_bad_options_while_tracing():
    x, w, bias = arrays("conv")
    for options, error, message in [
        ({"bias": bias[:2], "groups": np.int64(2)}, ValueError, r"bias must have shape \(6,\)"),
        ({"groups": 2.0}, TypeError, "groups must be an integer"),
        ({"groups": 2, "algorithm": "fft"}, ValueError, "algorithm must be"),
        ({"groups": 2, "activation": "rely"}, ValueError, "activation must be"),
        ({"groups": 2, "activation": m.maximum, "operands": x}, TypeError, "operands must be a tuple"),
        ({"groups": 2, "activation": m.maximum, "operands": [x]}, ValueError, r"operands\[0\] must broadcast"),
        ({"groups": 2, "activation": m.maximum, "operands": [x[None]]}, ValueError, r"operands\[0\] must broadcast"),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(partial(hj.conv, **options), x, w)
    for function, name in (hj.conv, "w"), (hj.huber_loss, "labels"), (partial(hj.gru, w_hh=w), "w_ih"):
        with pytest.raises(TypeError, match=f"{name} must be an array, got None"):
            function(x, None)
    with pytest.raises(ValueError, match="delta must be positive"):
        jax.eval_shape(partial(hj.huber_loss, delta=0), x, x)
    with pytest.raises(TypeError, match="params must be given"):
        hj.recurrent(leaky, *arrays("recurrent")[:3])


def test_a_record_and_a_definition_are_all_that_a_new_function_needs():
    """The backward function of softmax reads the result."""
    operation = Operation("softmax", records.softmax, lambda x, axis: [jax.nn.softmax(x, axis)])
    x = arrays("huber")[0]
    for transform in with_gradients, lambda function: jax.hessian(loss_of(function)):
        ours = transform(lambda x: apply(operation, {"x": x}, axis=1)[0])
        assert_same(jax.jit(ours)(x), jax.jit(transform(jax.nn.softmax))(x))
