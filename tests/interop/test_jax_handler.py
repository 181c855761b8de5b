"""The handler through which XLA calls the kernels."""

import concurrent.futures
import ctypes
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import run_python

import hotloop
from hotloop import kernels
from hotloop.interop import jax as hj
from hotloop.interop.jax import ffi
from hotloop.kernels.cpu.runtime import xla


def images(*shapes):
    return [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]


def test_the_compiled_half_finds_the_functions_where_the_header_has_them():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    words = dict(zip(re.findall(r"  _XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header), range(6, 99), strict=False))
    names = "Error_Create", "Error_Destroy", "ThreadPool_Schedule", "ThreadPool_NumThreads"
    ours = [ffi._Api.create_error.offset // 8, xla._DESTROY_ERROR, xla._SCHEDULE, xla._POOL_SIZE]
    assert [words[name] for name in names] == ours
    assert ffi._Frame.attributes.offset + ctypes.sizeof(ffi._Texts) == 8 * (xla._ATTRIBUTES + 1)


def test_calls_after_the_first_need_no_python(monkeypatch):
    @jax.jit
    def gradients(x, w, w_ih):
        def loss(x, w, w_ih):
            y = hj.gru(hj.conv(x, w, channels_last=True, activation="relu"), w_ih, w_ih, mask=x[:, 2:, 0] > 0)[0]
            return jnp.sin(y).sum()

        return jax.value_and_grad(loss, (0, 1, 2))(x, w, w_ih)

    given = images((8, 90, 16), (3, 16, 32), (96, 32))
    expected = jax.block_until_ready(gradients(*given))
    monkeypatch.setattr(ffi, "_plan", lambda _: 1 / 0)
    jax.tree.map(np.testing.assert_array_equal, gradients(*given), expected)


def test_a_compiled_function_follows_the_settings():
    x, w = images((2, 64, 24, 24), (64, 64, 3, 3))
    compiled, found = jax.jit(partial(hj.conv, padding=1)), set()
    for algorithm, count in ("auto", 2), ("direct", 2), ("direct", 1), ("auto", 5), ("auto", 2):
        hotloop.set_conv_algorithm(algorithm)
        hotloop.set_num_threads(count)
        y = compiled(x, w)
        assert np.array_equal(y, kernels.conv(x, w, padding=1))
        found.add(y.tobytes())
    assert len(found) == 2


def test_many_callers_share_xlas_threads():
    """XLA also runs the independent calls of one program at the same time."""
    compiled = jax.jit(lambda x, w: [hj.conv(x[: 2 * i], w, padding=1) for i in range(1, 4)])
    x, w = images((6, 16, 20, 20), (32, 16, 3, 3))
    expected = [kernels.conv(x[: 2 * i], w, padding=1) for i in range(1, 4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: jax.block_until_ready(compiled(x, w)), range(200)):
            assert all(map(np.array_equal, results, expected))


def test_a_plan_whose_workspace_is_not_kept_runs_from_python(monkeypatch):
    monkeypatch.setattr(xla.scratch, "KEPT_BYTES", 0)
    x, w = images((1, 3, 11), (2, 3, 2))
    assert np.array_equal(hj.conv(x, w), kernels.conv(x, w))
    monkeypatch.setattr(ffi, "_plan", lambda _: 1 / 0)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="ZeroDivisionError"):
        hj.conv(x, w).block_until_ready()


def test_a_kernels_error_reaches_the_caller(monkeypatch):
    compiled = jax.jit(hj.huber_loss).lower(jnp.ones(13), jnp.ones(13)).compile()
    monkeypatch.setattr(ffi, "plan_for", lambda *_: 1 / 0)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="hotloop: ZeroDivisionError"):
        compiled(jnp.ones(13), jnp.ones(13)).block_until_ready()


@pytest.mark.parametrize("version", [(0, 2), (1, 3), None])
def test_an_incompatible_version_takes_callbacks_with_a_warning(monkeypatch, version):
    monkeypatch.setattr(ffi, "version", lambda: version)
    monkeypatch.setattr(ffi, "_register", ffi._register.__wrapped__)
    x, w = images((1, 32, 100 + len(str(version)) + sum(version or ())), (32, 32, 3))
    both = jax.jit(lambda x, w: (hj.conv(x, w), hj.accelerate(jax.lax.conv)(x, w, (1,), "VALID")))
    with pytest.warns(UserWarning, match=rf"has {re.escape(str(version))}: its functions use jax\.pure_callback"):
        lowered = both.lower(x, w)
    assert "@hotloop" not in lowered.as_text()
    assert "stablehlo.convolution" in lowered.as_text()
    assert np.array_equal(lowered.compile()(x, w)[0], kernels.conv(x, w))


def test_a_later_minor_version_is_compatible(monkeypatch):
    monkeypatch.setattr(ffi, "version", lambda: (0, 99))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)
    assert ffi._register.__wrapped__()


@pytest.mark.parametrize("compiled", [True, False])
def test_python_can_end_while_calls_are_queued(compiled):
    """The last call is the first with its shapes, waits behind a slow loop, and has a result that nobody keeps."""
    code = f"""
        import faulthandler, jax, jax.numpy as jnp
        from hotloop.interop.jax import conv
        from hotloop.kernels.cpu.runtime import xla
        xla.IS_SUPPORTED = {compiled}
        faulthandler.dump_traceback_later(300, exit=True)

        def late(m, x, w):
            return conv(x + jax.lax.fori_loop(0, 100, lambda _, m: jnp.tanh(m @ m), m)[0, 0], w)

        m, x, w = jnp.ones((500, 500)), jnp.ones((8, 64, 4000)), jnp.ones((64, 64, 1)) / 64
        arguments = m, x[1:], w
        late = jax.jit(late).lower(*arguments).compile()
        for _ in range(30):
            x = conv(x, w)
        late(*arguments)
        print("queued")
    """
    result = run_python(code)
    assert (result.stdout, "Traceback" in result.stderr) == ("queued\n", False)
