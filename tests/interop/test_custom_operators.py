"""A user's kernels as operators of PyTorch and of JAX. docs/operators.md and the tutorial have the usual cases."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_close

from hotloop.interop import jax as hj
from hotloop.interop import torch as ht
from hotloop.kernels.primitives import Bools, Int32s, Ints, Item, Ptr, Read, kernel


@kernel
def pick(
    item: Item, x: Read[Ptr], w: Read[Ptr] | None, index: Read[Int32s], y: Ptr, total: Ptr, picked: Ptr, sign: Int32s,
    n: int, m: int, scale: float,
) -> None:  # fmt: skip
    i, running = item.number, 0.0
    for j in range(m):
        value = x[i * n + index[j]]
        picked[i * m + j], sign[i * m + j] = value, value > 0
        y[i * m + j] = scale * value * (1.0 if w is None else w[j])
        running += value * value
    total[i] = running


@kernel
def pick_gradients(
    item: Item, dy: Read[Ptr], dtotal: Read[Ptr], w: Read[Ptr] | None, index: Read[Int32s], picked: Read[Ptr], dx: Ptr,
    dw: Ptr | None, rows: int, n: int, m: int, scale: float,
) -> None:  # fmt: skip
    for i in range(rows):
        for j in range(m):
            value, change = picked[i * m + j], scale * dy[i * m + j]
            dx[i * n + index[j]] += change * (1.0 if w is None else w[j]) + 2 * value * dtotal[i]
            if dw is not None:
                dw[j] += change * value


def picks_forward(x, w, index, y, total, picked, sign, scale=2.0):
    """Some of x's columns, weighted; the sum of their squares; and whether each is positive."""
    pick.launch(len(x), x, w, index, y, total, picked, sign, x.shape[1], len(index), scale)


def picks_backward(dy, dtotal, w, index, picked, scale, dx, dw=None):
    pick_gradients.launch(1, dy, dtotal, w, index, picked, dx, dw, *dx.shape, len(index), scale)


def picks_shapes(x, index):
    return dict.fromkeys(("y", "picked", "sign"), (x.shape[0], index.shape[0])) | {"total": x.shape[0]}


DEFINITION = {"results": ("sign", "y", "total"), "saved": "picked", "shapes": picks_shapes, "dtypes": {"sign": "int32"}}
picks = ht.custom_op(picks_forward, picks_backward, **DEFINITION)


def expected_picks(x, w, index, scale=2.0):
    picked = x[:, index]
    return picked > 0, scale * picked * (1 if w is None else w), (picked * picked).sum(1)


def tensors(rows=3, columns=5):
    generator = torch.Generator().manual_seed(rows)
    x, w = (torch.randn(shape, dtype=torch.float64, generator=generator) for shape in [(columns, rows), (8,)])
    return x.T.requires_grad_(), w[::2].requires_grad_(), torch.tensor([4, 9, 0, 9, 4, 9, 1], dtype=torch.int32)[::2]


def loss_of(function, *args, **options):
    _, y, total = function(*args, **options)
    return (y * y).sum() + (total * total).sum()


def assert_same_gradients(function, *args, **options):
    wanted = [arg for arg in args if arg is not None and arg.requires_grad]
    ours, theirs = function(*args, **options), loss_of(expected_picks, *args, **options)
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, wanted)), (theirs, *torch.autograd.grad(theirs, wanted))
    )


def test_several_results_from_strided_and_integer_operands():
    sign, y, total = picks(*tensors(), scale=np.float32(3))
    torch.testing.assert_close((sign.bool(), y, total), expected_picks(*tensors(), 3))
    assert (sign.dtype, sign.requires_grad) == (torch.int32, False)
    assert (picks.__name__, str(inspect.signature(picks))) == ("picks", "(x, w, index, scale=2.0)")
    assert torch.autograd.gradcheck(lambda *args: picks(*args)[1:], tensors())  # which uses one result at a time
    torch.library.opcheck(picks.op, (*tensors(), 0.5))


def test_absent_operands_unneeded_gradients_and_no_rows():
    x, w, index = tensors()
    for args in (x, None, index), (x.detach(), w, index), (x, w.detach(), index), tensors(0):
        assert_same_gradients(lambda *args: loss_of(picks, *args), *args)


@pytest.mark.parametrize("backend", ["aot_eager", "hotloop"])
def test_one_graph_serves_all_sizes(backend):
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda *args, scale: loss_of(picks, *args, scale), backend=backend, fullgraph=True, dynamic=True
    )
    assert_same_gradients(compiled, *tensors(), scale=0.5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_gradients(compiled, *tensors(6, 7), scale=0.5)
    assert_same_gradients(compiled, *tensors(), scale=1.5)


def test_only_a_second_derivative_is_refused():
    x, w, index = tensors()
    (dx,) = torch.autograd.grad(loss_of(picks, x, w, index), x, create_graph=True)
    torch.testing.assert_close(dx, torch.autograd.grad(loss_of(expected_picks, x, w, index), x)[0])
    with pytest.raises(NotImplementedError, match=r"picks has only the first derivative .* a second derivative"):
        dx.sum().backward()
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: loss_of(picks, x, w, index))(x)


def test_jax_takes_the_same_definition():
    with jax.enable_x64():
        in_jax = hj.custom_op(picks_forward, picks_backward, **DEFINITION)
        x, w, index = (jnp.asarray(tensor.detach().numpy()) for tensor in tensors())
        for ours, theirs in zip(in_jax(x, None, index), expected_picks(x, None, index), strict=True):
            assert_close(np.asarray(ours, float), np.asarray(theirs, float), np.float64)
        found = []
        for function in in_jax, expected_picks:
            loss, xs = lambda x, w, f=function: loss_of(f, x, w, index, scale=0.5), jnp.stack([x, 1 - x])
            each = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))(xs, w)
            found.append([*each, jax.grad(lambda w, f=loss, xs=xs: jax.vmap(f, (0, None))(xs, w).sum())(w)])
        for ours, theirs in zip(*found, strict=True):
            assert_close(np.asarray(ours), np.asarray(theirs), np.float64)
        for transform in jax.jacfwd, jax.hessian:
            with pytest.raises(NotImplementedError, match="forward mode or a second derivative"):
                transform(lambda x: loss_of(in_jax, x, w, index))(x)
        with pytest.raises(TypeError, match=r"scale must be a number.* cannot be traced"):
            jax.jit(in_jax)(x, w, index, 2.0)


def test_the_functions_run_only_for_a_new_plan_and_may_be_defined_again():
    def defined(source):
        def forward(x, out, activation="first", needs: tuple[int, ...] = ()):
            calls.append((activation, needs))
            out[...] = x[source]

        return ht.custom_op(forward, results="out")

    calls, x = [], torch.arange(3.0)
    first, second = defined(0), defined(2)
    assert (first(x).tolist(), second(x).tolist()) == ([0] * 3, [2] * 3)
    calls.clear()
    assert (first(x + 1).tolist(), calls) == ([1] * 3, [])
    torch.compile(first, backend="aot_eager", fullgraph=True)(x, "last", (1, 2))
    assert set(calls) == {("last", (1, 2))}


def test_a_kernel_that_is_defined_again_replaces_the_old_one():
    notebook = {"kernel": kernel, "Item": Item, "Ptr": Ptr}
    exec("def forward(x, y): put.launch(1, y)", notebook)
    in_torch, in_jax = ht.custom_op(notebook["forward"]), jax.jit(hj.custom_op(notebook["forward"]))
    for value in 2, 3:
        exec(f"@kernel\ndef put(item: Item, y: Ptr) -> None: y[0] = {value}", notebook)
        assert (in_torch(torch.ones(1)).item(), in_jax(np.ones(1, np.float32)).item()) == (value, value)


def test_other_shapes_give_another_name_in_the_compilers_caches():
    def digest(shapes):
        return ht.custom_op(copy, shapes=shapes).op.name().split("_")[1]

    def closed_over(size):
        return lambda: size

    variants = [lambda: (3, 4), lambda: (3, 5), closed_over(3), closed_over(4)]
    variants += [eval("lambda: WIDTH", {"WIDTH": width}) for width in (3, 4)]
    assert len({*map(digest, variants)}) == len(variants)
    assert digest(closed_over(3)) == digest(closed_over(3))


@kernel
def add_squares(item: Item, x: Read[Ptr], total: Ptr, n: int) -> None:
    for i in range(n):
        total[i] += x[i] * x[i]


def with_an_array_of_its_own(x, y):
    partial = np.zeros(x.shape, x.dtype)
    add_squares.launch(1, x, partial, x.size)
    y[...] = partial


def with_numpy(x, y):
    y[...] = x**2


@pytest.mark.parametrize("forward", [with_an_array_of_its_own, with_numpy])
def test_a_function_that_cannot_be_planned_runs_in_every_call(forward):
    def backward(dy, x, dx):
        dx += 2 * x * dy

    square, in_jax = ht.custom_op(forward, backward), hj.custom_op(forward, backward)
    for start in 0, 1:
        x = torch.arange(start, start + 6.0).reshape(2, 3).T.requires_grad_()
        (y := square(x)).sum().backward()
        torch.testing.assert_close((y, x.grad), (x * x, 2 * x))
        value, gradient = jax.value_and_grad(lambda x: in_jax(x).sum())(x.detach().numpy())
        assert (value, gradient.tolist()) == (y.sum().item(), x.grad.tolist())
    assert ht.custom_op(lambda x, y: x.sum() and None, zero_results=False)(x).isnan().all()


@kernel
def mark(item: Item, y: Ptr, kept: Ptr, index: Int32s, count: Ints, flag: Bools) -> None:
    i = item.number
    y[i], kept[i], index[i], count[i], flag[i] = 7, 7, 7, 7, True


@pytest.mark.parametrize("is_planned", [True, False])
@pytest.mark.parametrize("bridge", [ht, hj], ids=["torch", "jax"])
def test_what_a_kernel_leaves_out_of_a_result_is_zero(bridge, is_planned):
    def forward(x, y, kept, index, count, flag, n):
        calls.append(n if is_planned else x.sum())
        mark.launch(n, y, kept, index, count, flag)

    def backward(dy, kept, dx):
        dx[...] = kept

    def results_and_gradient(n):
        if bridge is ht:
            made = operator(x := torch.ones(301, requires_grad=True), n)
            return [part.tolist() for part in (*made, *torch.autograd.grad(made[0].sum(), x))]
        made = operator(x := jnp.ones(301, "float32"), n)
        return [part.tolist() for part in (*made, jax.grad(lambda x: operator(x, n)[0].sum())(x))]

    calls, dtypes = [], {"index": "int32", "count": "int64", "flag": "bool"}
    with jax.enable_x64():
        operator = bridge.custom_op(forward, backward, results=("y", *dtypes), saved="kept", dtypes=dtypes)
        for _ in range(3):
            calls.clear()
            for n in 301, 2:  # the second call's results are likely to get the first one's memory
                expected = [[value] * n + [0] * (301 - n) for value in (7, 7, 7, 1, 7)]
                assert results_and_gradient(n) == expected
    assert bool(calls) != is_planned


@kernel
def overwrite(item: Item, x: Ptr) -> None:
    x[0] = 0


def copy(x, w, y, eps=0.0):
    y[...] = x


@pytest.mark.parametrize(
    ("forward", "backward", "options", "message"),
    [
        (overwrite, None, {}, "calls a kernel's .launch, got the kernel itself"),
        (lambda x, out: None, None, {}, r"results must name .* \(x, out\), got 'y'"),
        (lambda y, x: None, None, {}, "operands before its results"),
        (lambda *args: None, None, {}, "by name, got `\\*args`"),
        (copy, lambda grad, dx: None, {}, r"\(x, w, y, eps, dy, dx, dw\), got 'grad'"),
        (lambda x, w, y, mean: None, lambda dy: None, {"results": ("y", "mean")}, "must take dmean.* name it in saved"),
        (lambda t, dt, y: None, lambda dy: None, {}, "must rename dt"),
        (copy, None, {"shapes": lambda a: a.shape}, "shapes must take operands and options"),
        (copy, None, {"shapes": lambda x: {"z": ()}}, "shapes must return the shapes of results"),
        (copy, None, {"shapes": lambda x: (x.shape[0] / 2,)}, "shapes must give y a tuple of integers"),
        (copy, None, {"dtypes": {"y": "complex64"}}, r"dtypes\['y'\] must be"),
        (lambda x, w, y: None, None, {}, "must write y, but passes it to no kernel"),
        (lambda x, w, y: x.numel(), None, {}, "'numpy.ndarray' object has no attribute 'numel'"),
        (lambda x, w, y: x + w, None, {}, "returns another value"),
        (lambda x, w, y: overwrite.launch(1, x), None, {}, r"x must be writeable.*Read\[Ptr\]"),
        (lambda x, w, y: x[1:].fill(0), None, {}, "is read-only"),
        (copy, lambda dy, dx, dw: dy.fill(0), {}, "is read-only"),
        (copy, None, {}, "gradient of x is needed from copy, but it has no backward function"),
        (copy, lambda dy, dx: dx.fill(1), {}, "gradient of w is needed .* does not take dw"),
        (copy, lambda dy, dx, dw: dx.fill(1), {}, "backward function of copy must write dw"),
    ],
)
def test_a_mistake_in_the_definition_is_named(forward, backward, options, message):
    x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        ht.custom_op(forward, backward, **options)(x, w).sum().backward()


@pytest.mark.parametrize(("bridge", "x"), [(ht, torch.ones(2)), (hj, np.ones(2, np.float32))], ids=["torch", "jax"])
def test_a_mistake_in_a_call_is_named(bridge, x):
    operator = bridge.custom_op(copy)
    for args, message in [
        ((x,), "missing 1 required positional argument: 'w'"),
        ((x, 1.0), "w must be an? (tensor|array).* An option goes after y"),
        ((x, x, x), "eps must be a number.* An array goes before y"),
        ((x, x, "small"), "eps must be a number.* needs an annotation"),
        ((x > 0, x), "x must be .*float32"),
    ]:
        with pytest.raises(TypeError, match=message):
            operator(*args)
