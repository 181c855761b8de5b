"""The back end takes what transformers are made of: attention in its forms, dropout, embeddings and cross-entropy."""

# ruff: noqa: F811

import math

import pytest
import torch
import torch.nn.functional as F
from compiled_graphs import assert_agrees, lowered, stages  # noqa: F401
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

FREEZING = {"freezing": True}


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def heads(count=4, length=5):
    return leaf(2, length, count, 8).transpose(1, 2).detach().requires_grad_()


def test_fused_attention_with_each_kind_of_mask(lowered):
    def function(q, k, v, bias, lengths, levels):
        attend = F.scaled_dot_product_attention
        padding = (torch.arange(7) < lengths[:, None])[:, None, None]
        masks = bias, padding.expand(2, 4, 5, 7), levels > 0
        return *[attend(q, k, v, mask, enable_gqa=True) for mask in masks], attend(q, q, q, is_causal=True, scale=0.5)

    others = leaf(4, 1, 7), torch.tensor([7, 3]), torch.randn(5, 7).index_fill(0, torch.tensor(1), -1)
    assert_agrees(function, heads(), heads(2, 7), heads(2, 7), *others)
    assert lowered.passes(0)["Attention"] == lowered.passes(1)["AttentionGradient"] == 4
    assert stages() == [1, 1]


def hidden(scores):
    return scores.masked_fill(torch.ones(5, 5, dtype=torch.bool).triu(1), -math.inf)


def with_keys_changed(q, k, v, bias):
    scores = q @ (keys := k.mT.clone())
    return scores.softmax(-1) @ v, keys.mul_(2)


def with_constant_weights(q, k, v, bias):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


WRITTEN_OUT = {  # with whether it can be fused
    "added mask": (lambda q, k, v, bias: (bias + torch.matmul(q, k.mT) * 0.3).softmax(-1).to(v.dtype) @ v, True),
    "filled mask": (lambda q, k, v, _: F.dropout(F.softmax(hidden(q @ k.mT / 3), dim=3), 0.5, False).matmul(v), True),
    "three axes": (lambda q, k, v, _: torch.bmm(torch.softmax(torch.bmm(q[0], k[0].mT), -1), v[0]), True),
    "scaled mask": (lambda q, k, v, bias: ((q @ k.mT + bias) * 2).softmax(-1) @ v, False),
    "other axis": (lambda q, k, v, _: (q @ k.mT).softmax(-2) @ v, False),
    "weights returned": (lambda q, k, v, _: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), False),
    "weights squared": (lambda q, k, v, _: (weights := (q @ k.mT).softmax(-1)) @ weights, False),
    "weights without gradients": (with_constant_weights, False),
    "keys changed": (with_keys_changed, False),
}


@pytest.mark.parametrize("case", WRITTEN_OUT)
def test_attention_that_is_written_out(case, lowered):
    function, is_fused = WRITTEN_OUT[case]
    assert_agrees(function, heads(), heads(), heads(), leaf(2, 1, 1, 5))
    assert lowered.passes(0)["Attention"] == is_fused


def test_dropout_of_written_out_weights_is_fused(lowered):
    fast = torch.compile(lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.25) @ v, backend="hotloop")
    weights = fast(torch.zeros(9, 50, 4), torch.zeros(9, 20, 4), torch.eye(20).expand(9, 20, 20))
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 15]))
    assert lowered.passes()["Attention"] == 1


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.before = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True)
        self.after = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)

    def forward(self, x, padding):
        x = self.after(self.before(x, src_key_padding_mask=padding), torch.ones(5, 5, dtype=torch.bool).triu(1))
        return self.attention(x, x, x, key_padding_mask=padding)[0]


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_own_layers(training, lowered):
    with torch.set_grad_enabled(training):
        assert_agrees(Stock().train(training), torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]]))
    assert lowered.passes(0)["Attention"] == 3


class Projections(nn.ModuleList):
    def forward(self, x):
        return F.scaled_dot_product_attention(
            *[layer(x).unflatten(2, (-1, 8)).transpose(1, 2) for layer in self], enable_gqa=True
        )


@pytest.mark.parametrize("bias", [False, True])
@torch.no_grad()
def test_frozen_projections_of_one_input_are_one_product(bias, lowered):
    assert_agrees(Projections(nn.Linear(12, n, bias) for n in (32, 16, 16)), torch.randn(2, 5, 12), options=FREEZING)
    assert lowered.passes() == {"Matmul": 1, "Attention": 1}


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_follows_the_seed_and_draws_alike_in_both_passes(is_checkpointed, lowered):
    def block(x, skip):
        return F.dropout(x, 0.25) + skip

    function = (lambda *args: checkpoint(block, *args, use_reentrant=False)) if is_checkpointed else block
    fast, x, skip = torch.compile(function, backend="hotloop"), leaf(4, 50, 64), torch.randn(4, 50, 64)
    torch.manual_seed(0)
    y, later = fast(x, skip), fast(x, skip)
    (factors,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(y, x * factors + skip)
    torch.testing.assert_close(factors.unique(), torch.tensor([0, 4 / 3]))
    assert abs((factors == 0).float().mean() - 0.25) < 0.02  # five standard deviations
    torch.manual_seed(0)
    assert torch.equal(fast(x, skip), y)
    assert not torch.equal(later, y)
    assert lowered.passes(0) == {"Dropout": 1}


def test_dropout_in_place(lowered):
    y = torch.compile(lambda x: F.dropout(x, 0.5, inplace=True), backend="hotloop")(x := torch.ones(9, 20))
    assert y.data_ptr() == x.data_ptr()
    assert x.unique().tolist() == [0, 2]


def test_embeddings(lowered):
    def function(table, tokens):
        return F.embedding(tokens, table, padding_idx=1) + F.embedding(tokens[:1, :1].expand(3, 4), table).tanh()

    fast = assert_agrees(function, table := leaf(6, 9), tokens := torch.randint(6, (4, 3)).fill_diagonal_(1).T)
    assert not lowered.left_to_pytorch()
    for wrong in -1, 6:
        with pytest.raises(IndexError):
            fast(table, tokens.clone().fill_diagonal_(wrong))


def test_cross_entropy(lowered):
    def function(logits, labels, weight):
        rows, numbers = logits.transpose(1, 2).flatten(0, 1), labels.flatten()
        return (
            F.cross_entropy(rows, numbers),
            F.cross_entropy(rows, numbers, weight),
            F.cross_entropy(logits, labels, weight, reduction="none"),
            F.cross_entropy(logits, labels.abs() % 7, ignore_index=2, reduction="sum"),
        )

    labels = torch.randint(7, (3, 5)).fill_diagonal_(-100)
    fast = assert_agrees(function, logits := leaf(3, 7, 5), labels, weight := torch.rand(7))
    assert lowered.passes(0)["CrossEntropy"] == 2  # the others' results are vectors
    assert not lowered.left_to_pytorch() & {"cross_entropy", "cross_entropy_backward", "_log_softmax"}
    with pytest.raises(IndexError):
        fast(logits, labels + 7, weight)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_keeps_its_tangents(lowered):
    def function(x, tangent, labels):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, tangent)
            results = (x @ x.mT).softmax(-1) @ x, F.cross_entropy(x[0], labels)
            tangents = [forward_ad.unpack_dual(y).tangent for y in results]
        return *tangents, F.cross_entropy(tangent[0], labels)

    assert_agrees(function, *torch.randn(2, 2, 5, 8), torch.arange(5))
    assert "cross_entropy" in {placement.operator for placement in lowered[0].placements}


def test_a_formula_that_is_written_out_saves_only_its_input(lowered):
    def gelu(x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))

    assert_agrees(gelu, leaf(5, 9))
    assert lowered.passes(0) == lowered.passes(1) == {"Map": 1}


def test_a_tensor_that_eager_pytorch_does_not_save_may_change_before_the_backward_pass(lowered):
    x, shift = leaf(5, 9), torch.randn(9)
    y = torch.compile(lambda x, shift: x * (x + shift).tanh(), backend="hotloop")(x, shift)
    expected = torch.autograd.grad((x * (x + shift).tanh()).sum(), x)
    shift.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)
