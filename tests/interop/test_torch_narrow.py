"""bfloat16, float16 and autocast in PyTorch: what moves, its results and their dtypes, and what is left to PyTorch."""

import contextlib
import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_twins import at_any_size, everywhere, is_ours, strides, twins  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch import precision, products, scope

pytestmark = pytest.mark.usefixtures("at_any_size")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _on_a_cpu_without_instructions_for_16_bits(monkeypatch):
    monkeypatch.setattr(precision, "capabilities", {})


@pytest.fixture
def multiplied(monkeypatch):
    """The two factors of each product that runs on our kernel."""
    seen, run = [], products._run
    monkeypatch.setattr(products, "_run", lambda a, b, *rest: seen.append((a, b)) or run(a, b, *rest))
    return seen


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype).requires_grad_()


def reals(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def with_gradients(function, *inputs, context=contextlib.nullcontext):
    """The results of a call in a context, and then all gradients, for upstream ones that are the same in any dtype."""
    with context():
        results = reals(function(*inputs))
    leaves = [*reals(inputs), *(function.parameters() if isinstance(function, nn.Module) else ())]
    upstream = [(torch.arange(y.numel()) % 7 / 4 - 0.75).view(y.shape).to(y.dtype) for y in results]
    return [*results, *torch.autograd.grad(results, leaves, upstream)]


def in_float64(function, *inputs):
    function = copy.deepcopy(function).double() if isinstance(function, nn.Module) else function
    return with_gradients(function, *[tensor.detach().double().requires_grad_() for tensor in inputs])


def assert_near(found, exact, dtype, roundings=1):
    """One rounding is within a unit in the last place of each element; several, in that of the largest."""
    eps = torch.finfo(dtype).eps
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.dtype is dtype
        floor = 1e-5 if roundings == 1 else roundings * eps / 2
        torch.testing.assert_close(ours.double(), theirs, rtol=eps, atol=floor * theirs.abs().max().item())


# Matrix products.

PRODUCTS = {  # the function, the shapes of its tensors, and how often PyTorch's way rounds a result or a gradient
    "linear": (F.linear, [(2, 5, 19), (7, 19), (7,)], 1),
    "one row": (F.linear, [(19,), (7, 19)], 1),
    "addmm": (torch.addmm, [(7,), (5, 19), (19, 7)], 1),
    "a column as the addend": (torch.addmm, [(5, 1), (5, 19), (19, 7)], 1),
    "factors": (partial(torch.addmm, alpha=0.5, beta=-2), [(5, 7), (5, 19), (19, 7)], 1),
    "transposed": (lambda a, b: a.T @ b.T, [(19, 5), (7, 19)], 1),
    "bmm": (torch.bmm, [(3, 5, 19), (3, 19, 7)], 1),
    "baddbmm": (partial(torch.baddbmm, alpha=0.3), [(1, 5, 7), (3, 5, 19), (3, 19, 7)], 2),
    "broadcast": (torch.matmul, [(2, 1, 5, 19), (3, 19, 7)], 2),
    "einsum": (partial(torch.einsum, "nqd,nkd->nqk"), [(3, 5, 19), (3, 7, 19)], 1),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients_move(name, multiplied):
    function, shapes, roundings = PRODUCTS[name]
    inputs = [normal(*shape) for shape in shapes]
    found, theirs = with_gradients(function, *inputs, context=ht.enabled), with_gradients(function, *inputs)
    assert len(multiplied) == 3
    assert_near(found, in_float64(function, *inputs), BF16, roundings)
    assert [*map(strides, found)] == [*map(strides, theirs)]


def test_enable_moves_products_in_and_out_of_autograd(multiplied):
    inputs = normal(5, 19), normal(7, 19), normal(7)
    with everywhere():
        found = with_gradients(F.linear, *inputs)
        with torch.inference_mode():
            assert torch.equal(F.linear(*inputs), found[0])
    assert len(multiplied) == 4
    assert_near(found, in_float64(F.linear, *inputs), BF16)


def test_a_beta_of_zero_hides_nan_and_out_is_filled(multiplied):
    a, b, out = normal(5, 19).detach(), normal(19, 7).detach(), torch.empty(5, 7, dtype=BF16)
    with ht.enabled():
        assert torch.addmm(torch.full_like(out, torch.nan), a, b, beta=0, out=out) is out
        assert torch.equal(out, a @ b)
        assert torch.mm(a, b, out=torch.empty(0, dtype=BF16)).shape == out.shape
    assert len(multiplied) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda a: torch.mm(a, a),
        lambda a: torch.mm(a, a[0]),
        lambda a: torch.mm(a, a.T.float()),
        lambda a: torch.bmm(a[None], a.T.expand(2, 3, 2)),
        lambda a: torch.addmm(a[0], a, a.T),
        lambda a: torch.addmm(a[0], a, a.T, beta=0),
        lambda a: torch.addmm(a[None, :, :2], a, a.T),
        lambda a: torch.mm(a, a.T, out=torch.empty(2, 2, dtype=BF16)),
    ],
)
def test_a_mistake_in_a_product_gets_pytorchs_error(call):
    with pytest.raises(RuntimeError) as theirs:
        call(normal(2, 3))
    with ht.enabled(), pytest.raises(RuntimeError) as ours:
        call(normal(2, 3))
    assert str(ours.value) == str(theirs.value)


def test_the_input_of_a_frozen_layer_may_change_in_place():
    layer, leaf = ht.accelerate(nn.Linear(7, 7, dtype=BF16).requires_grad_(False)), normal(5, 7)
    x = leaf * 1
    x += layer(x)
    x.sum().backward()
    assert_near([leaf.grad], [(1 + layer.weight.double().sum(0)).expand(5, 7)], BF16, 2)


def penalty(function, *inputs):
    (slope,) = torch.autograd.grad(function(*inputs).square().sum(), inputs[0], create_graph=True)
    return slope


@pytest.mark.parametrize("name", ["addmm", "transposed", "bmm", "baddbmm"])
def test_a_product_under_pytorchs_tools(name, multiplied):
    function, shapes, _ = PRODUCTS[name]
    inputs = [normal(*shape) for shape in shapes]
    uses = {
        "a checkpoint, which runs it again on PyTorch's kernel": partial(checkpoint, function, use_reentrant=False),
        "a second derivative": partial(penalty, function),
        "torch.func": lambda *args: torch.func.grad(lambda x: function(x, *args[1:]).square().sum())(args[0]),
    }
    for use in uses.values():
        multiplied.clear()
        assert_near(with_gradients(use, *inputs, context=ht.enabled), in_float64(use, *inputs), BF16, 4)
        assert multiplied
    with ht.enabled(), FlopCounterMode(display=False) as counter:
        function(*inputs)
    assert counter.get_total_flops() % (2 * 5 * 19 * 7) == 0 < counter.get_total_flops()


def test_a_layer_that_ends_a_checkpoint_is_reported():
    layer = ht.accelerate(nn.Linear(19, 7, dtype=BF16))
    checkpoint(layer, normal(5, 19), use_reentrant=False).sum().backward()
    assert ht.report(layer)[0].moved


class TiedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 19)

    def forward(self, tokens):
        return self.words(tokens) @ self.words.weight.T


def test_a_model_is_watched_for_products_only_while_it_computes_in_16_bits():
    model, tokens = ht.accelerate(nn.Sequential(TiedHead(), nn.Linear(7, 3))), torch.arange(5)
    watched, moved = [], []
    for module in model:
        module.register_forward_hook(lambda *_: watched.append(scope._is_on(scope.PRODUCTS_KEY)))
    for dtype, autocast in (F32, False), (BF16, False), (F32, False), (F32, True), (F32, False):
        with torch.autocast("cpu", enabled=autocast):
            model.to(dtype)(tokens)
        moved.append(sum(entry.moved for entry in ht.report(model)))
    assert moved == [0, 2, 0, 2, 0]
    assert watched == [bool(count) for count in moved for _ in model]
    assert not scope._is_on(scope.PRODUCTS_KEY)
    assert "as fast" in ht.report(model)[-1].reason


def test_an_excluded_layer_keeps_its_products(multiplied):
    model = ht.accelerate(nn.Sequential(nn.Linear(19, 7), nn.Linear(7, 3)).to(BF16), exclude="1")
    with ht.enabled():
        assert not is_ours(model(normal(5, 19)))
    assert len(multiplied) == 1


def test_a_transformers_fast_path_moves_its_products(multiplied):
    fast, plain = twins(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, dtype=BF16).eval())
    with torch.no_grad():
        assert_near([fast(x := normal(2, 3, 8))], [plain.double()(x.double())], BF16, 8)
    assert len(multiplied) == 6


# Modules.


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(*x, is_causal=True)


MODULES = {  # how to make it, the shape of its input, and how often a value is rounded
    "linear": (partial(nn.Linear, 19, 7), (5, 19), 1),
    "conv": (partial(nn.Conv2d, 4, 6, 3, 2, 1), (2, 4, 7, 6), 1),
    "transposed conv": (partial(nn.ConvTranspose1d, 4, 6, 3, 2), (2, 4, 7), 1),
    "attention": (Attention, (3, 2, 2, 9, 8), 2),
    "gru": (partial(nn.GRU, 4, 6), (5, 2, 4), 1),
    "stacked lstm": (partial(nn.LSTM, 4, 6, 2, batch_first=True, bidirectional=True), (2, 5, 4), 3),
    "gru cell": (partial(nn.GRUCell, 4, 6), (2, 4), 1),
    "bilinear": (partial(nn.Bilinear, 4, 4, 3), (5, 4), 4),
}


@pytest.mark.parametrize(("name", "dtype"), [*itertools.product(MODULES, [BF16]), ("linear", F16)], ids=str)
def test_a_module_moves(name, dtype):
    make, shape, roundings = MODULES[name]
    (fast, plain), inputs = (
        twins(make().to(dtype)),
        [normal(*shape, dtype=dtype) for _ in range(1 + (name == "bilinear"))],
    )
    found = with_gradients(fast, *inputs)
    assert ht.report(fast)[0].moved
    assert_near(found, in_float64(plain, *inputs), dtype, roundings)
    assert [*map(strides, reals(fast(*inputs)))] == [*map(strides, reals(plain(*inputs)))]


def test_tensors_need_no_ml_dtypes():
    run_python("""
    import sys
    sys.modules["ml_dtypes"] = None
    import torch
    from hotloop.interop import torch as ht

    x, w = (torch.randn(n, 19).bfloat16().requires_grad_() for n in (5, 7))
    for given in x, torch._neg_view(x):  # the second is read through DLPack
        y = ht.linear(given, w)
        torch.testing.assert_close(y, torch.nn.functional.linear(given, w))
        y.sum().backward()
    assert w.grad.dtype is torch.bfloat16
    """)


# Autocast.


def assert_same_under_autocast(module, *inputs, dtype=BF16):
    """Returns whether the module moved."""
    fast, context = ht.accelerate(copy.deepcopy(module)), partial(torch.autocast, "cpu", dtype)
    found, theirs = (with_gradients(twin, *inputs, context=context) for twin in (fast, module))
    torch.testing.assert_close(fast.state_dict(), module.state_dict())
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in theirs]
    for ours, expected in zip(found, theirs, strict=True):  # PyTorch rounds after each of its operators
        torch.testing.assert_close(
            ours, expected, rtol=0, atol=8 * torch.finfo(dtype).eps * expected.abs().max().item()
        )
    return ht.report(fast)[0].moved


@pytest.mark.parametrize("given", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", ["linear", "conv", "transposed conv", "attention"])
def test_under_autocast_a_product_moves(name, given):
    make, shape, _ = MODULES[name]
    assert assert_same_under_autocast(make(), normal(*shape, dtype=given))


def test_autocast_to_float16_and_float64_within_it():
    assert assert_same_under_autocast(nn.Linear(19, 7), normal(5, 19, dtype=F32), dtype=F16)
    assert assert_same_under_autocast(nn.GRU(4, 6), normal(5, 2, 4, dtype=F32), dtype=F16)
    assert assert_same_under_autocast(nn.GRU(4, 6).double(), normal(5, 2, 4, dtype=torch.float64))


@pytest.mark.parametrize("given", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (nn.BatchNorm1d(4), [(3, 4, 5)]),
        (nn.GroupNorm(2, 4), [(3, 4, 5)]),
        (nn.MaxPool2d(2), [(2, 3, 4, 4)]),
        (nn.AvgPool2d(2), [(2, 3, 4, 4)]),
        (nn.MaxPool3d(2), [(2, 3, 4, 4, 4)]),
        (nn.AvgPool3d(2), [(2, 3, 4, 4, 4)]),
        (nn.HuberLoss(), [(3, 4), (3, 4)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_under_autocast_the_other_operators_give_pytorchs_dtypes(module, shapes, given):
    assert assert_same_under_autocast(module, *[normal(*shape, dtype=given) for shape in shapes])


class Packing(nn.LSTM):
    def forward(self, x, hx):
        return super().forward(pack_padded_sequence(x, self.lengths), hx)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "kind", ["GRU", "RNN", "LSTM", "projected", "even", "uneven", "GRUCell", "RNNCell", "LSTMCell"]
)
def test_under_autocast_a_recurrent_layer_gives_pytorchs_dtypes(kind):
    make = {"projected": partial(nn.LSTM, proj_size=3), "even": Packing, "uneven": Packing}.get(kind)
    module, leading = (make or getattr(nn, kind))(4, 6), [] if "Cell" in kind else [1]
    module.lengths = [5, 5 if kind == "even" else 3]
    for x_dtype, state_dtype in itertools.product([F32, BF16], repeat=2):
        x = normal(*[5] * len(leading), 2, 4, dtype=x_dtype)
        h, c = (normal(*leading, 2, n, dtype=state_dtype) for n in (3 if kind == "projected" else 6, 6))
        hx = (h, c) if isinstance(module, nn.LSTM | nn.LSTMCell) else h
        if kind in ("LSTM", "even") and x_dtype is F32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            with torch.autocast("cpu"):  # PyTorch casts all for oneDNN, which then fails on this CPU
                assert {y.dtype for y in reals(ht.accelerate(copy.deepcopy(module))(x, hx))} == {BF16}
        else:
            assert assert_same_under_autocast(module, x, hx)


def test_autocast_casts_a_weight_once(multiplied):
    layer, x = ht.accelerate(nn.Linear(19, 7)), normal(5, 19)
    with torch.autocast("cpu"):
        layer(x), layer(x)
    (_, first), (_, second) = multiplied
    assert first.data_ptr() == second.data_ptr()


# CPUs with instructions for 16 bits.


@pytest.mark.parametrize("name", ["linear", "conv", "attention", "gru", "gru cell"])
def test_with_amx_products_are_left_to_pytorch(name, monkeypatch):
    monkeypatch.setattr(precision, "capabilities", {"amx_bf16": True})
    make, shape, _ = MODULES[name]
    for dtype in BF16, F32:
        (fast, plain), x = twins(make().to(dtype)), normal(*shape, dtype=dtype)
        assert ("AMX" in str(ht.report(fast))) == (dtype is BF16 and name != "attention")
        for _ in range(2):
            with torch.autocast("cpu", enabled=dtype is F32):
                torch.testing.assert_close(fast(x), plain(x), rtol=0, atol=0)
            assert ht.report(fast)[0][2:] == (False, precision.HAS_AMX)
    assert precision.why_pytorch_multiplies(F16) is precision.why_pytorch_multiplies(F32) is None


@pytest.mark.parametrize("capability", ["avx512_bf16", "bf16"])
def test_with_dot_products_only_large_products_are_left_to_pytorch(capability, monkeypatch):
    monkeypatch.setattr(precision, "capabilities", {capability: True})
    for module, shape, moves in [
        (nn.Linear(32, 32), (32, 32), False),
        (nn.Linear(32, 32), (2, 32), True),
        (nn.Conv2d(8, 32, 3), (2, 8, 6, 6), False),
        (nn.Conv2d(4, 6, 3, 2, 1), (2, 4, 7, 6), True),
        (Attention(), (3, 1, 1, 32, 32), False),
        (nn.GRU(32, 32), (5, 32, 32), True),
    ]:
        ht.accelerate(module.to(BF16))(normal(*shape))
        assert ht.report(module)[0][2:] == (moves, None if moves else precision.HAS_INSTRUCTIONS)


# Our own functions.


def scaled(z, skip, scale):
    return z * scale + skip


FUNCTIONS = {  # the function, the shapes of its tensors, how often it rounds, and whether autocast lowers it
    "linear": (ht.linear, [(5, 19), (7, 19), (7,)], 1, True),
    "a number as an operand": (
        lambda x, w, skip: ht.linear(x, w, activation=scaled, operands=(skip, 1.003)),
        *([(5, 19), (7, 19), (5, 7)], 1, True),
    ),
    "conv": (partial(ht.conv, stride=2, padding=1), [(2, 4, 7, 6), (6, 4, 3, 3), (6,)], 1, True),
    "attention": (partial(ht.scaled_dot_product_attention, is_causal=True), [(1, 1, 300, 8)] * 3, 2, True),
    "gru": (ht.gru, [(2, 5, 4), (18, 4), (18, 6), (18,), (18,)], 1, False),
    "huber": (ht.huber_loss, [(3, 4), (3, 4)], 1, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_16_bits(name):
    function, shapes, roundings, _ = FUNCTIONS[name]
    inputs = [normal(*shape) for shape in shapes]
    exact = with_gradients(function, *[tensor.detach().float().requires_grad_() for tensor in inputs])
    exact = [tensor.double() for tensor in exact]
    assert_near(with_gradients(function, *inputs), exact, BF16, roundings)
    by_pytorchs_operators = reals(torch.func.vjp(function, *inputs)[0])
    assert_near(by_pytorchs_operators, exact[: -len(inputs)], BF16)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_under_autocast(name):
    function, shapes, _, is_lowered = FUNCTIONS[name]
    inputs = [normal(*shape, dtype=F32 if place else BF16) for place, shape in enumerate(shapes)]
    with pytest.raises(TypeError, match=r"must be torch\.bfloat16 like"):
        function(*inputs)
    found = with_gradients(function, *inputs, context=partial(torch.autocast, "cpu"))
    expected = reals(function(*[tensor.to(BF16 if is_lowered else F32) for tensor in inputs]))
    torch.testing.assert_close(found[: len(expected)], expected, rtol=0, atol=0)
    assert [gradient.dtype for gradient in found[len(expected) :]] == [tensor.dtype for tensor in inputs]


@pytest.mark.parametrize("vectors", [BF16, F32], ids=str)
def test_batch_norm_has_float32_statistics_and_may_have_such_vectors(vectors):
    inputs = normal(3, 4, 5), normal(4, dtype=vectors), normal(4, dtype=vectors)
    (y, *statistics), exact = ht.batch_norm(*inputs), ht.batch_norm(*[tensor.float() for tensor in inputs])
    assert_near([y], [exact[0].double()], BF16)
    torch.testing.assert_close(statistics, exact[1:])
    torch.testing.assert_close(torch.func.vjp(ht.batch_norm, *inputs)[0], (y, *statistics))
    gradients = torch.autograd.grad(y.square().sum(), inputs)
    assert [gradient.dtype for gradient in gradients] == [tensor.dtype for tensor in inputs]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_float32_mask_beside_16_bits_is_not_rounded_and_widens_nothing(is_compiled):
    inputs = *[normal(1, 2, 19, 8) for _ in range(3)], (torch.randn(19, 19) + 100).requires_grad_()
    attend = ht.scaled_dot_product_attention
    attend = torch.compile(attend, backend="hotloop", fullgraph=True) if is_compiled else attend
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        attend(*inputs)
    assert {tensor.dtype for tensor in saved if tensor.shape == inputs[0].shape} == {BF16}
    found, exact = with_gradients(attend, *inputs), in_float64(F.scaled_dot_product_attention, *inputs)
    assert_near(found[:4], exact[:4], BF16)
    torch.testing.assert_close(found[4], exact[4].float(), rtol=0, atol=1e-4)


def test_our_recurrent_modules_take_16_bits_and_autocast():
    module, x = ht.PeepholeLSTM(4, 6), normal(5, 2, 4)
    with torch.autocast("cpu"):
        found = module(x)
    torch.testing.assert_close(found, module(x.float()), rtol=0, atol=0)
    found = with_gradients(module.to(BF16), x)
    assert_near(found, [y.double() for y in with_gradients(module.float(), x.float())], BF16, 2)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("attention", [(1, 2, 9, 8)] * 3, (None, None, True, None, 0.0, None)),
        ("batch_norm", [(3, 4, 5), (4,), (4,)], (None, None, 1e-5, "identity")),
        ("recurrent", [(2, 5, 4), (18, 4), (18, 6), (6, 6)], (*[None] * 4, "gru", False, "carry", None, True, False)),
    ],
)
def test_the_fake_kernels_have_the_dtypes_of_statistics(name, shapes, options):
    arguments = *[normal(*shape) for shape in shapes], *options
    torch.library.opcheck(getattr(torch.ops.hotloop, name).default, arguments, test_utils="test_faketensor")
