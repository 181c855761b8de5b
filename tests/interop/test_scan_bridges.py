"""The selective scan in PyTorch and in JAX."""

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
import torch
from support import assert_close, leaves, peak_bytes

from hotloop import kernels
from hotloop.interop import jax as hj
from hotloop.interop import torch as ht
from hotloop.interop.torch.scan import operator
from hotloop.kernels import reference


def operands(batch=2, steps=35, channels=3, states=2):
    """x, delta, a, b, c, d and h0."""
    rng = np.random.default_rng(0)
    x, b, c = (rng.standard_normal((batch, steps, size)) for size in (channels, states, states))
    delta, a = rng.uniform(0, 0.5, x.shape), -rng.uniform(0.1, 2, (channels, states))
    return x, delta, a, b, c, rng.standard_normal(channels), rng.standard_normal((batch, channels, states))


def in_pytorch(*tensors):
    return ht.selective_scan(*tensors[:-1], h0=tensors[-1])


def in_jax(*arrays):
    return hj.selective_scan(*arrays[:-1], h0=arrays[-1])


def assert_all_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert_close(np.asarray(a.detach() if torch.is_tensor(a) else a), b, np.float64)


def test_pytorchs_values_and_first_and_second_derivatives():
    *arrays, h0 = operands()
    tensors = leaves(*arrays, h0)
    assert_all_close(in_pytorch(*tensors), reference.selective_scan(*arrays, h0=h0))
    assert_all_close(ht.selective_scan(*map(torch.from_numpy, arrays[:5])), reference.selective_scan(*arrays[:5]))
    assert torch.autograd.gradcheck(in_pytorch, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(in_pytorch, leaves(*operands(steps=3)), fast_mode=True)


@pytest.mark.parametrize("steps", [0, 35])
def test_the_operator_is_well_registered(steps):
    torch.library.opcheck(operator.op, (*leaves(*operands(steps=steps)), True))


def test_pytorch_compiles_it_for_any_length():
    compiled = torch.compile(in_pytorch, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in 5, 100, 130:
        tensors = leaves(*operands(steps=steps))
        ours, theirs = ([*(r := f(*tensors)), *torch.autograd.grad(r, tensors, r)] for f in (compiled, in_pytorch))
        assert all(map(torch.equal, ours, theirs))


def test_it_runs_within_a_graph_of_our_back_end():
    def gated(x, *others):
        return in_pytorch(x.tanh(), *others)[0] * x

    tensors = leaves(*operands())
    functions = torch.compile(gated, backend="hotloop", fullgraph=True), gated
    assert_all_close(*([y := f(*tensors), *torch.autograd.grad(y.sum(), tensors)] for f in functions))


def test_no_pass_holds_the_states_of_all_steps():
    x, *others, _ = operands(1, 640, 64, 64)

    def train():
        y, _, saved = kernels.selective_scan(x, *others)
        kernels.selective_scan_backward(y, x, *others, saved=saved)

    assert peak_bytes(train) < 64 * x.nbytes / 4


def test_jaxs_values_and_derivatives():
    *arrays, h0 = given = operands()
    with jax.enable_x64():
        assert_all_close(jax.jit(in_jax)(*given), reference.selective_scan(*arrays, h0=h0))
        assert_all_close(hj.selective_scan(*arrays[:5]), reference.selective_scan(*arrays[:5]))
        results, vjp = jax.vjp(in_jax, *given)
        dy, dh = map(np.asarray, results)
        assert_all_close(vjp(results), kernels.selective_scan_backward(dy, *arrays, h0=h0, dh=dh))
        jax.test_util.check_grads(jax.jit(in_jax), given, 1, ["fwd"])


@pytest.mark.parametrize("mapped", [0, 2], ids=["inputs", "weights"])
def test_jax_maps_its_gradients(mapped):
    given = operands()

    def gradient(array):
        return jax.grad(lambda array: sum(map(jnp.sum, in_jax(*given[:mapped], array, *given[mapped + 1 :]))))(array)

    with jax.enable_x64():
        entries = jnp.stack([given[mapped], given[mapped] / 2])
        assert_all_close(jax.vmap(gradient)(entries), map(gradient, entries))


@pytest.mark.parametrize(("scan", "convert"), [(in_pytorch, torch.tensor), (in_jax, jnp.asarray)])
def test_mistakes_are_named(scan, convert):
    x, delta, a, b, *rest = (convert(array.astype(np.float32)) for array in operands())
    with pytest.raises(ValueError, match=r"b must have shape \(2, 35, 2\), got \(1, 35, 2\)"):
        scan(x, delta, a, b[:1], *rest)
    with pytest.raises(TypeError, match="delta must be an array, got None"):
        scan(x, None, a, b, *rest)
