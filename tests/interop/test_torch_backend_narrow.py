"""The back end takes 16-bit models and autocast, and keeps a frozen float32 model's matrices in fewer bits if asked."""

# ruff: noqa: F811

import pytest
import torch
import torch.nn.functional as F
from compiled_graphs import assert_agrees, guard_graphs, kept_bytes, lowered, stages  # noqa: F401
from torch import nn

from hotloop import kernels
from hotloop.interop import torch as ht
from hotloop.interop.torch import precision

pytestmark = pytest.mark.slow
FREEZING = {"freezing": True}
TOLERANCE = 0.03  # of the largest value: eager PyTorch rounds to the 8 bits of bfloat16 after each of some ten steps


@pytest.fixture(autouse=True)
def without_16_bit_instructions(monkeypatch):
    monkeypatch.setattr(precision, "capabilities", {})


def compiled(function, **options):
    return torch.compile(function, backend="hotloop", fullgraph=True, dynamic=False, options=options)


class Images(nn.Module):
    """Its steps are smooth, so that a different rounding changes no gradient by much."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Linear(8, 4)
        self.groups = nn.GroupNorm(2, 8)
        self.norm.running_mean.normal_()
        self.conv.bias = None  # whose gradient would be nothing but rounding errors

    def forward(self, x):
        y = F.silu(self.norm(self.conv(F.interpolate(x, scale_factor=2))))
        return self.head(self.groups(F.avg_pool2d(y, 2)).mean((2, 3))), y


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.projections, self.head = nn.ModuleList(nn.Linear(16, 16, False) for _ in range(3)), nn.Linear(16, 11)

    def forward(self, tokens):
        x = self.table(tokens)
        q, k, v = (layer(self.norm(x)).unflatten(2, (2, 8)).transpose(1, 2) for layer in self.projections)
        heads = F.scaled_dot_product_attention(q * self.norm.weight[:8], k, v, is_causal=True)
        logits = self.head(x + heads.transpose(1, 2).flatten(2))
        return logits, F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def example(kind, dtype=torch.float32):
    return kind().to(dtype), torch.randn(3, 3, 4, 5, dtype=dtype) if kind is Images else torch.randint(11, (2, 7))


@pytest.mark.parametrize("mode", ["training", "inference", "freezing"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("kind", [Images, Text])
def test_a_model_gives_pytorchs_values_and_dtypes(kind, autocast, mode, lowered):
    model, x = example(kind, torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cpu", enabled=autocast, cache_enabled=False), torch.set_grad_enabled(mode == "training"):
        assert_agrees(model.train(mode == "training"), x, tolerance=TOLERANCE, options={"freezing": mode == "freezing"})
    assert not lowered.left_to_pytorch() - {"_to_copy", "eq", "bitwise_not"}  # of the loss's ignored labels
    assert set(stages()) == {1}


@torch.no_grad()
@torch.autocast("cpu")
def test_pytorchs_encoder_layer_gives_16_bits_under_autocast_as_its_fast_path_does(lowered):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    assert_agrees(layer, torch.randn(2, 7, 16), tolerance=TOLERANCE, options=FREEZING)
    assert lowered.passes()["Attention"] == 1


@torch.no_grad()
def test_a_model_of_float16(lowered):
    model = nn.Sequential(nn.Linear(9, 20), nn.GELU(), nn.Linear(20, 5)).half()
    assert_agrees(model, torch.randn(4, 9).half(), tolerance=TOLERANCE / 8, options=FREEZING)
    assert lowered.passes() == {"Matmul": 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_to_16_bits_rounds(dtype, lowered):
    def function(x, w):
        copied = torch.empty_like(x, dtype=dtype).copy_(x)
        return x - x.to(dtype), x - copied, (x @ w).to(dtype).float() - x, x - torch.full_like(x, 0.1, dtype=dtype)

    x, w = torch.randn(5, 8).index_fill(0, torch.tensor(0), 1e5), torch.eye(8)
    torch.testing.assert_close(compiled(function)(x, w), function(x, w), rtol=0, atol=0)
    assert not lowered.left_to_pytorch()


def test_arithmetic_is_rounded_once_with_scalars_of_float32_but_a_comparison_rounds_its_number(lowered):
    def function(x, factor):
        return x * 1.003 - x * factor, x.masked_fill(x == 0.1, 2)

    x, factor = torch.randn(5, 8).fill_diagonal_(0.1).bfloat16(), torch.tensor(0.999)
    difference, filled = compiled(function)(x, factor)
    assert torch.equal(difference, function(x.float(), factor)[0].bfloat16())
    assert torch.equal(filled, x.clone().fill_diagonal_(2))
    assert lowered.passes()["Map"] == 2


def test_a_mean_of_float16_survives_a_sum_that_would_overflow(lowered):
    def function(x, labels):
        return x.mean(), x.var(), x.sum(), F.cross_entropy(x, labels)

    x, labels = torch.tensor([[300.0, 0]] * 400).half(), torch.ones(400, dtype=torch.int64)
    expected = [result.half() for result in function(x.float(), labels)]
    torch.testing.assert_close(compiled(function)(x, labels), expected, rtol=0, atol=0)


@torch.no_grad()
def test_frozen_batch_norm_is_an_epilogue_and_leaves_16_bit_weights_as_they_are(lowered):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    model[1].running_var.uniform_(0.5, 2)
    x = torch.randn(2, 3, 6, 7).bfloat16()
    y = compiled(model.bfloat16(), freezing=True)(x)
    torch.testing.assert_close(y.double(), model.double()(x.double()), rtol=2**-8, atol=1e-6)  # one rounding
    assert lowered.passes() == {"Conv": 1}


def test_batch_norm_saves_its_statistics_unrounded(lowered):
    """A mean of about 100 would be rounded by up to a quarter of the deviation."""
    x, dy = (torch.randn(3, 8, 4, 5) + 100.25).bfloat16().requires_grad_(), torch.randn(3, 8, 4, 5).bfloat16()
    weight = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)

    def function(x, weight):
        return F.silu(F.batch_norm(x, None, None, weight, training=True))

    found = torch.autograd.grad(compiled(function)(x, weight), (x, weight), dy)
    expected = torch.autograd.grad(function(x.double(), weight.double()), (x, weight), dy.double())
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-4)


def test_our_kernels_read_what_a_norm_on_pytorch_gives_in_another_dtype_than_it_declares(lowered):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.GroupNorm(2, 4, eps=0))
    assert_agrees(model, torch.randn(3, 4, 2, 5).bfloat16().requires_grad_(), tolerance=TOLERANCE)
    assert "group_norm_backward" in lowered.left_to_pytorch()


def test_products_stay_on_pytorch_where_the_cpu_has_amx(lowered, monkeypatch):
    def function(x, w):
        y = F.conv2d(x, w).relu()
        return F.scaled_dot_product_attention(y, y, y), y[0] @ y[1]

    monkeypatch.setattr(precision, "capabilities", {"amx_bf16": True})
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((2, 3, 4, 4), (2, 3, 1, 1))]
    assert_agrees(function, *inputs, tolerance=TOLERANCE, strides=False)
    left = {entry.kind: entry.reason for entry in ht.report() if not entry.moved}
    assert {*left.values()} == {precision.HAS_AMX}
    assert len(left) == 5  # the convolution and attention, each with its backward operator, and bmm


# Narrow weights under float32 activations.


class Products(nn.Module):
    """Its matrix is the b of a product, is its a, and is shared by a batch of them."""

    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.randn(20, 37) * torch.logspace(-2, 2, 37))

    def forward(self, x):
        return x[0] @ self.w, (self.w.T @ x[0].T).T, torch.bmm(x, self.w.expand(2, 20, 37)), x[0, :1] @ self.w


@pytest.mark.parametrize("weights", ["bfloat16", "float16", "int8"])
@torch.no_grad()
def test_narrow_weights_are_those_of_pack(weights, lowered, monkeypatch):
    guard_graphs(monkeypatch)
    model, x = Products(), torch.randn(2, 9, 20)
    y = torch.from_numpy(kernels.matmul(x, kernels.pack(model.w, dtype=weights)))
    found = compiled(model, freezing=True, weights=weights)(x)
    torch.testing.assert_close(found, (y[0], y[0], y, y[0, :1]), rtol=1e-5, atol=1e-4)
    assert not lowered.left_to_pytorch()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 64)

    def forward(self, tokens):
        return F.linear(x := self.table(tokens), self.table.weight), x


@pytest.mark.parametrize(("weights", "size"), [("bfloat16", 2), ("int8", 1)])
@torch.no_grad()
def test_a_snapshot_has_no_float32_copy_of_narrow_weights_and_a_tied_embedding_stays_exact(weights, size, lowered):
    before, model = kept_bytes(), Tied()
    fast = torch.compile(model, backend="hotloop", options=FREEZING | {"weights": weights}, dynamic=True)
    for count in 3, 700, 3:
        (logits, rows), expected = fast(tokens := torch.randint(256, (count,))), model(tokens)
        assert torch.equal(rows, expected[1])
        assert 1e-4 < (logits - expected[0]).norm() / expected[0].norm() < 0.01
        assert kept_bytes() - before < 1.1 * size * model.table.weight.numel()
        model.table.weight.mul_(3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int8"}, 'weights.* needs "freezing": True'),
        ({"freezing": False, "weights": "bfloat16"}, 'weights.* needs "freezing": True'),
        ({"freezing": True, "weights": "int4"}, "weights.* must be one of 'bfloat16', 'float16', 'int8'; got 'int4'"),
    ],
)
def test_a_wrong_choice_of_weights_is_named(options, message, lowered):
    with pytest.raises(Exception, match=message):
        compiled(torch.relu, **options)(torch.ones(2))
