"""A user's formulas and row formulas in PyTorch and in JAX, against the same written with their own operations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close

from hotloop.interop import formulas, row_formulas
from hotloop.interop import jax as hj
from hotloop.interop import torch as ht


def gate(scale, x, w):
    return scale * x * x * w


def centre(row, scale, x, w):
    return (x - row.mean(x)) * w * scale, row.max(x * x)


def ours(bridge, kind, x, w, scale=0.5):
    if kind == "elementwise":
        return (bridge.elementwise(gate, scale, x, w),)
    return bridge.rowwise(centre, scale, x, w, axis=-2)


def theirs(library, kind, x, w, scale=0.5):
    if kind == "elementwise":
        return (gate(scale, x, w),)
    return (x - x.mean(axis=-2, keepdims=True)) * w * scale, library.amax(x * x, axis=-2, keepdims=True)


def loss(function, *args):
    return sum((y * y).sum() for y in function(*args))


def tensors(rows=3, columns=4):
    rng = np.random.default_rng(rows)
    return [torch.from_numpy(rng.standard_normal(shape).T).requires_grad_() for shape in [(columns, rows), (1, rows)]]


def with_gradients(value, args):
    return value, *torch.autograd.grad(value, args)


each_kind = pytest.mark.parametrize("kind", ["elementwise", "rowwise"])


@each_kind
def test_pytorchs_values_and_derivatives(kind):
    function, (x, w) = functools.partial(ours, ht, kind), tensors()
    torch.testing.assert_close(function(x, w), theirs(torch, kind, x, w))
    assert torch.autograd.gradcheck(function, (x, w), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, w))
    operands = torch.tensor(0.5, dtype=x.dtype), x, w, *[None] * 9
    if kind == "elementwise":
        torch.library.opcheck(torch.ops.hotloop.elementwise, (*operands, formulas.name_of_elementwise(gate, 3)))
    else:
        torch.library.opcheck(torch.ops.hotloop.rowwise_2, (*operands, row_formulas.name_of(centre, 3)[0], -2))


@pytest.mark.parametrize("backend", ["aot_eager", "hotloop"])
def test_one_graph_serves_all_sizes(backend):
    def both(function, module, x, w, scale):
        return sum(loss(function, module, kind, x, w, scale) for kind in ("elementwise", "rowwise"))

    torch._dynamo.reset()
    compiled = torch.compile(lambda *args: both(ours, ht, *args), backend=backend, fullgraph=True, dynamic=True)
    for args, stance in (tensors(), "default"), (tensors(5, 6), "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled(*args, 1.5), args)
        torch.testing.assert_close(found, with_gradients(both(theirs, torch, *args, 1.5), args))


@pytest.mark.parametrize("backend", ["aot_eager", "hotloop"])
def test_one_graph_serves_all_numbers(backend):
    torch._dynamo.reset()
    args = tensors()
    compiled = torch.compile(lambda scale: ht.elementwise(gate, scale, *args).sum(), backend=backend, fullgraph=True)
    for scale, stance in (0.1, "default"), (0.2, "default"), (0.3, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled(scale), args)
        torch.testing.assert_close(found, with_gradients(gate(scale, *args).sum(), args), rtol=1e-12, atol=0)


SHIFT = 0.0


def test_compiled_code_notices_what_a_formula_reads(monkeypatch):
    def scaled(factor):
        return lambda x: factor * x

    def step(formula, x):
        return ht.linear(ht.elementwise(formula, x), torch.eye(2), activation=lambda z: z + SHIFT)

    torch._dynamo.reset()
    compiled, x = torch.compile(step, backend="eager", fullgraph=True), torch.ones(1, 2)
    assert [compiled(scaled(factor), x)[0, 0] for factor in (2.0, 3.0)] == [2, 3]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(scaled(2.0), x)[0, 0] == 2
    monkeypatch.setitem(globals(), "SHIFT", 1.0)
    assert compiled(scaled(2.0), x)[0, 0] == 3


def test_a_number_beside_16_bits_is_not_rounded():
    x = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    y = ht.elementwise(lambda number, x: (number - x) * 1024, 1 + 2**-10, x)
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (torch.bfloat16, [1] * 3, [-1024] * 3)


@each_kind
def test_jaxs_transformations(kind):
    with jax.enable_x64():
        x, w = (jnp.asarray(tensor.detach().numpy()) for tensor in tensors())
        found = []
        for function in functools.partial(ours, hj, kind), functools.partial(theirs, jnp, kind):
            total = functools.partial(loss, function)
            each = jax.vmap(jax.grad(total, (0, 1, 2)), (0, None, None))
            second = jax.grad(lambda x, f=total: jax.grad(f)(x, w).sum())
            found.append([*function(x, w), *jax.jit(each)(jnp.stack([x, 1 - x]), w, 0.5), jax.jit(second)(x)])
        for a, b in zip(*found, strict=True):
            assert_close(np.asarray(a), np.asarray(b), np.float64)


@pytest.mark.parametrize(
    ("bridge", "x"), [(ht, torch.ones(2, 3)), (hj, np.ones((2, 3), np.float32))], ids=["torch", "jax"]
)
def test_a_mistake_is_named(bridge, x):
    for call, message in [
        (lambda: bridge.elementwise(gate, x, x), "formula must be a function of 2 values"),
        (lambda: bridge.elementwise(gate, 1, x, x.T), r"broadcast together, got shapes \(\), \(2, 3\), \(3, 2\)"),
        (lambda: bridge.elementwise(gate, 1, x, x > 0), r"operands\[2\] must be"),
        (lambda: bridge.elementwise(gate, 1, x, None), "got None"),
        (lambda: bridge.rowwise(gate, 1, x, x), "formula must be a function of a row and 3 values"),
        (lambda: bridge.rowwise(centre, 1, x, x, axis=2), r"must have an axis 2, got shape \(2, 3\)"),
        (lambda: bridge.rowwise(lambda row, x: (x,) * 5, x), "at most 4 values"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
