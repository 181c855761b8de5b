"""`accelerate`, against the same functions without it."""

import inspect
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, run_python

from hotloop.interop import jax as hj
from hotloop.interop.jax import acceleration, ffi

LAST = "NHWC", "HWIO", "NHWC"


def normal(*shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(sum(shape)).standard_normal(shape), dtype)


def conv(x, w, **options):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=LAST, **options)


def given():
    return normal(2, 8, 8, 16), normal(3, 3, 16, 16) / 12


def counts(function, *args):
    """How many of a function's convolutions are calls of the kernels, and how many are XLA's."""
    text = jax.jit(function).lower(*args).as_text()
    return text.count("custom_call @hotloop"), text.count("stablehlo.convolution")


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for value, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert_close(np.asarray(value), expected, expected.dtype, ulps=256)


def assert_all_move(ours, theirs, *args):
    moved, left = counts(ours, *args)
    assert (moved, left) == (counts(theirs, *args)[1], 0)
    assert moved
    assert_same(jax.jit(ours)(*args), jax.jit(theirs)(*args))


def gradients(function):
    return jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1))


@pytest.fixture
def ran(monkeypatch):
    """The calls of the kernels that are compiled from now on."""
    jax.clear_caches()
    calls, call = [], ffi.call
    monkeypatch.setattr(ffi, "call", lambda *args: calls.append(args[-1]["kind"]) or call(*args))
    return calls


def random_convolution(rng):
    """A convolution with any order of axes and any options, and the shapes of its operands."""
    rank, groups = rng.integers(1, 4), int(rng.integers(1, 4))
    feature_groups, batch_groups = (groups, 1) if rng.random() < 0.8 else (1, groups)
    numbers = lax.ConvDimensionNumbers(*[tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)])
    stride, *dilations = (rng.integers(1, rng.choice([2, 4]), rank).tolist() for _ in range(3))
    padding, (batch, channels, filters) = rng.integers(-2, 5, (rank, 2)).tolist(), rng.integers(1, 4, 3)
    x = np.array([batch * batch_groups, channels * feature_groups, *rng.integers(4, 8, rank)])
    w = np.array([filters * groups, channels, *rng.integers(1, 4, rank)])
    options = stride, padding, *dilations, numbers, feature_groups, batch_groups
    shapes = x[np.argsort(numbers.lhs_spec)], w[np.argsort(numbers.rhs_spec)]
    return lambda x, w: lax.conv_general_dilated(x, w, *options), shapes


@pytest.mark.parametrize("seed", range(2))
def test_any_convolution_and_its_gradients(seed):
    rng, functions, args = np.random.default_rng(seed), [], []
    with jax.enable_x64():
        while len(functions) < 8:
            function, shapes = random_convolution(rng)
            if jax.eval_shape(function, *(operands := [rng.standard_normal(shape) for shape in shapes])).size:
                functions.append(gradients(function))
                args.append(operands)

        def each(args):
            return [function(*operands) for function, operands in zip(functions, args, strict=True)]

        def ours(args):
            with acceleration.marked("auto"):  # however small they are
                return each(args)

        assert counts(ours, args)[1] == 0
        assert_same(jax.jit(ours)(args), jax.jit(each)(args))


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"window_strides": (1, 1)}, ["forward", "forward", "weight gradient"]),
        ({"window_strides": (2, 2), "feature_group_count": 2}, ["forward", "transposed", "weight gradient"]),
        ({"window_strides": (1, 1), "lhs_dilation": (2, 2)}, ["forward", "transposed", "weight gradient"]),
    ],
)
@pytest.mark.parametrize("names", [LAST, ("NCHW", "OIHW", "NCHW")])
def test_each_gradient_gets_its_own_pass(options, kinds, names, ran):
    function = partial(lax.conv_general_dilated, padding=[(1, 1), (2, 0)], dimension_numbers=names, **options)
    sizes = {"N": 2, "C": 32, "O": 32, "I": 32 // options.get("feature_group_count", 1)}
    x, w = ([sizes.get(letter, size) for letter in name] for name, size in zip(names, (9, 3), strict=False))
    assert_all_move(hj.accelerate(gradients(function)), gradients(function), normal(*x), normal(*w) / 32)
    assert sorted(ran) == kinds


@jax.custom_vjp
def with_backward_rule(x, w):
    return conv(x, w)


with_backward_rule.defvjp(lambda x, w: (conv(x, w), (x, w)), lambda saved, dy: jax.vjp(conv, *saved)[1](3 * dy))


@jax.custom_jvp
def with_tangent_rule(x, w):
    return conv(x, w)


with_tangent_rule.defjvp(lambda args, tangents: (conv(*args), 3 * conv(tangents[0], args[1])))

WITHIN = {
    "jit": jax.jit(conv),
    "scan": lambda x, w: lax.scan(lambda x, _: (jnp.tanh(conv(x, w)), None), x, None, 3)[0],
    "cond": lambda x, w: lax.cond(x.max() > 0, conv, lambda x, w: x, x, w),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(conv(x, w))),
    "checkpoint that saves": jax.checkpoint(
        lambda x, w: jnp.sin(conv(x, w)), policy=jax.checkpoint_policies.dots_saveable
    ),
    "custom_vjp": with_backward_rule,
    "custom_jvp in jit": jax.jit(with_tangent_rule),
    "vmap over both": lambda x, w: jax.vmap(conv)(x[:, None], jnp.stack([w, -w])),
}


@pytest.mark.parametrize("name", WITHIN)
def test_convolutions_move_from_within_and_so_do_their_gradients(name):
    function = WITHIN[name]
    assert_all_move(gradients(hj.accelerate(function)), gradients(function), *given())
    assert counts(hj.accelerate(gradients(function)), *given())[1] == 0
    assert counts(gradients(jax.jit(hj.accelerate(function))), *given())[1] == 0


def test_a_while_loop_in_forward_mode():
    def function(x, w):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, conv(s[1], w)), (0, x))[1]

    ours, theirs = (lambda *args, f=f: jax.jvp(f, args, args) for f in (hj.accelerate(function), function))
    assert_all_move(ours, theirs, *given())


def test_a_gradient_penalty_and_gradients_for_each_example():
    def both(function):
        penalty = gradients(lambda x, w: gradients(function)(x, w)[1][0])
        return lambda x, w: (penalty(x, w), jax.vmap(gradients(function), (0, None))(x[:, None], w))

    assert_all_move(both(hj.accelerate(conv)), both(conv), *given())


def test_without_jit_the_function_runs_as_python_and_compiles_once(ran, capsys):
    def function(x, *, params, name, key):
        y = conv(x, params["w"]) + jax.random.normal(key, x.shape)
        while abs(y).max() > 1:
            y = y / 2
        jax.debug.print("ran", ordered=True)
        return {"y": y, "name": name, "size": len(y), "none": None}

    x, w = given()
    options = {"params": {"w": w}, "name": object(), "key": jax.random.key(0)}
    expected, fast = function(x, **options), hj.accelerate(function)
    assert not ran
    for _ in range(2):
        result = fast(x, **options)
        assert_same(result["y"], expected["y"])
        assert result | {"y": None} == expected | {"y": None}
        assert_same(gradients(hj.accelerate(conv))(x, w), gradients(conv)(x, w))
        assert sorted(ran) == ["forward", "forward", "weight gradient"]
    jax.effects_barrier()
    assert capsys.readouterr().out == "ran\n" * 3


def test_nothing_leaks_through_jits_caches_in_either_direction(ran):
    traces = []
    inner = jax.jit(lambda x, w: traces.append(None) or with_backward_rule(x, w))
    for _ in range(2):
        for function, expected in (inner, (0, 3)), (hj.accelerate(inner), (3, 0)), (inner, (0, 3)):
            assert counts(gradients(function), *given()) == expected
    assert len(traces) == 2
    assert counts(lambda x, w: conv(hj.accelerate(conv)(conv(x, w), w), w), *given()) == (1, 2)
    ran.clear()
    inner(*given())
    assert not ran
    hj.accelerate(inner)(*given())
    assert ran == ["forward"]


def test_the_scope_ends_with_an_error_and_belongs_to_one_thread():
    with pytest.raises(ZeroDivisionError):
        hj.accelerate(lambda: 1 / 0)()
    found = [counts(conv, *given())]
    with hj.enabled():
        (thread := threading.Thread(target=lambda: found.append(counts(conv, *given())))).start()
        thread.join()
        hj.accelerate(hj.accelerate(int))()
        found.append(counts(conv, *given()))
    assert found == [(0, 1), (0, 1), (1, 0)]


def test_the_scope_ends_after_a_decorated_function_has_called_itself():
    @hj.enabled()
    def function(depth):
        return function(depth - 1) if depth else counts(conv, *given())

    assert function(1) == (1, 0)
    assert counts(conv, *given()) == (0, 1)


def test_the_result_stands_in_for_the_function():
    class Layer:
        @hj.accelerate
        def __call__(self, x, w, *, times=1):
            """A docstring."""
            return sum(conv(x, w) for _ in range(times))

    assert (Layer.__call__.__name__, Layer.__call__.__doc__) == ("__call__", "A docstring.")
    assert [*inspect.signature(Layer().__call__).parameters] == ["x", "w", "times"]
    assert "@hotloop" in jax.jit(Layer(), static_argnames="times").lower(*given(), times=2).as_text()
    assert "@hotloop" in hj.accelerate(jax.jit(conv)).lower(*given()).as_text()
    with pytest.raises(TypeError, match="function must be callable, got int"):
        hj.accelerate(3)


@pytest.mark.parametrize(
    ("function", "x_shape", "w_shape", "kind", "reason"),
    [
        (conv, (2, 8, 8, 16), (3, 3, 16, 16), "int32", "one dtype"),
        (partial(conv, preferred_element_type="float32"), (1, 9, 9, 16), (3, 3, 16, 32), "float16", "one dtype"),
        (conv, (0, 8, 8, 16), (3, 3, 16, 16), "float32", "empty"),
        (conv, (1, 2, 2, 2), (1, 1, 2, 2), "float32", "as fast"),
        (conv, (2, 1, 1, 256), (1, 1, 256, 256), "float32", "as fast"),
        (conv, (2, 64, 64, 1), (1, 1, 1, 8), "float32", "as fast"),
        (conv, (2, 64, 64, 3), (1, 1, 3, 3), "float32", "as fast"),
        (partial(lax.conv, window_strides=(), padding="VALID"), (64, 64), (64, 64), "float32", "1 to 3 spatial"),
        (partial(lax.conv, window_strides=(1,) * 4, padding="VALID"), (2,) * 6, (2,) * 6, "float32", "1 to 3 spatial"),
    ],
)
def test_what_stays_xlas_is_reported_with_the_reason(function, x_shape, w_shape, kind, reason):
    x, w = normal(*x_shape, dtype=kind), normal(*w_shape, dtype=kind)
    before = hj.report()
    assert np.array_equal(hj.accelerate(function)(x, w), function(x, w))
    (verdict,) = [verdict for name, verdict in hj.report().items() if name not in before]
    assert verdict.startswith("XLA: ")
    assert reason in verdict


def test_a_bfloat16_convolution_and_its_gradients_move():
    def results(x, w):
        y, backward = jax.vjp(conv, x, w)
        return y, *backward(x)

    narrow = [array.astype("bfloat16") for array in given()]
    assert counts(hj.accelerate(results), *narrow) == (3, 0)
    exact = results(*[array.astype("float32") for array in narrow])
    for value, expected in zip(jax.jit(hj.accelerate(results))(*narrow), exact, strict=True):
        assert value.dtype == jnp.bfloat16
        np.testing.assert_allclose(value.astype("float32"), expected, rtol=2**-7, atol=1e-5 * abs(expected).max())


def test_a_complex_convolution_moves_as_the_real_ones_that_jax_makes_of_it():
    x, w = (array + 1j * array[::-1] for array in given())
    assert_all_move(hj.accelerate(conv), conv, x, w)


def test_the_weight_gradient_of_one_signal_and_one_filter_stays_xlas():
    function = gradients(partial(lax.conv, window_strides=(1,), padding="SAME"))
    assert counts(hj.accelerate(function), normal(2, 1, 4000), normal(1, 1, 9)) == (2, 1)


def test_the_report_names_what_moved():
    hj.accelerate(lax.conv)(normal(2, 16, 50), normal(24, 16, 3), (2,), "SAME")
    name = "forward: float32[2, 16, 50] * float32[24, 16, 3] -> float32[2, 24, 25], stride=(2,)"
    assert hj.report()[name] == "hotloop"


def test_the_highest_precision_takes_the_direct_algorithm():
    x, w = normal(2, 24, 24, 64), normal(3, 3, 64, 64)
    direct = hj.conv(x, w, padding="same", channels_last=True, algorithm="direct")
    assert np.array_equal(hj.accelerate(conv)(x, w, precision="highest"), direct)
    usual = hj.accelerate(conv)(x, w)
    assert not np.array_equal(usual, direct)
    with jax.default_matmul_precision("F32_F32_F32"):  # the name of an algorithm, which only matrix products follow
        assert np.array_equal(hj.accelerate(conv)(x, w), usual)


def test_exports_and_other_platforms_keep_xlas_convolution():
    (x, w), fast = given(), jax.jit(hj.accelerate(conv))
    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape[1:]), x.dtype)
    assert np.array_equal(jax.export.export(fast)(any_batch, w).call(x, w), conv(x, w))
    assert "@hotloop" not in fast.trace(x, w).lower(lowering_platforms=("tpu",)).as_text()
    assert "@hotloop" in fast.lower(x, w).as_text()


def test_meshes():
    """On one device a convolution moves, and on several it stays XLA's. Our own function works in a shard_map."""
    run_python("""
        import jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        from jax.sharding import AxisType
        from hotloop.interop import jax as hj

        x, w = (np.random.default_rng(0).standard_normal(s, np.float32) for s in [(4, 16, 40), (16, 16, 3)])
        conv = lambda x, w: jax.lax.conv(x, w, (1,), "VALID")
        loss = lambda f: jax.jit(jax.value_and_grad(lambda x, w: (f(x, w) ** 2).mean(), 1))
        expected = loss(conv)(x, w)
        for count, kind in (1, AxisType.Auto), (1, AxisType.Explicit), (2, AxisType.Auto):
            mesh = jax.make_mesh((count,), ("i",), (kind,), devices=jax.devices()[:count])
            manual = lambda f: jax.shard_map(f, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
            with jax.set_mesh(mesh):
                args = jax.device_put(x, jax.P("i")), jax.device_put(w, jax.P())
                functions = {manual(hj.accelerate(conv)): count == 1, manual(hj.conv): True}
                if kind == AxisType.Auto:
                    functions[hj.accelerate(conv)] = count == 1
                for function, moves in functions.items():
                    assert ("@hotloop" in loss(function).lower(*args).as_text()) == moves
                    for found, wanted in zip(loss(function)(*args), expected):
                        np.testing.assert_allclose(found, wanted, atol=1e-4)
                assert ("@hotloop" in jax.jit(hj.accelerate(conv)).lower(*args).as_text()) == (count == 1)
    """)
