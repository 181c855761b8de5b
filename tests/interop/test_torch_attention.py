"""Attention as a function of PyTorch's tensors, and under `accelerate`. test_torch_samples.py has PyTorch's samples."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from torch_twins import assert_same, at_any_size, everywhere, normal, run, strides  # noqa: F401

from hotloop.interop import torch as ht
from hotloop.interop.torch import attention
from hotloop.kernels import math as m

ours, theirs = ht.scaled_dot_product_attention, F.scaled_dot_product_attention
double = partial(normal, dtype=torch.float64)


def qkv(q=(2, 4, 5, 3), k=(2, 4, 6, 3), v=None):
    return double(*q), double(*k), double(*v or k)


def with_gradients(function, *tensors, **options):
    torch.manual_seed(0)
    y = function(*tensors, **options)
    return y, *torch.autograd.grad(y.sin().sum(), [tensor for tensor in tensors if tensor.requires_grad])


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


def some(*shape):
    """A boolean mask, in which the second query sees no key."""
    mask = torch.rand(shape) < 0.7
    mask[..., 1:2, :] = False
    return mask


def heads_inside(batch, heads, steps, features):
    return double(batch, steps, heads, features).transpose(1, 2)


def views():
    return heads_inside(2, 4, 5, 3), heads_inside(2, 4, 6, 3), heads_inside(2, 4, 6, 3)


GROUPED = {"enable_gqa": True}
CASES = {  # what makes the tensors, and the options
    "plain": (qkv, {}),
    "causal, with a scale": (qkv, {"is_causal": True, "scale": 0.3}),
    "two axes": (lambda: (*qkv((5, 3), (6, 3)), some(5, 6)), {}),
    "three axes": (lambda: (*(view[0] for view in views()), double(4, 1, 6)), {}),
    "five axes": (lambda: (*qkv((2, 3, 2, 5, 3), (2, 1, 2, 6, 3)), double(3, 1, 5, 6)), {}),
    "five axes and one mask": (lambda: (*qkv((2, 3, 2, 5, 3), (2, 3, 2, 6, 3)), some(1, 1, 1, 5, 6)), {}),
    "one query for all": (lambda: qkv((5, 3)), {}),
    "one key for all": (lambda: qkv(k=(6, 3), v=(2, 1, 6, 7)), {}),
    "one batch of keys": (lambda: (heads_inside(2, 4, 5, 3), *qkv(k=(1, 4, 6, 3))[1:]), {}),
    "grouped": (lambda: (heads_inside(2, 4, 5, 3), *qkv(k=(2, 2, 6, 3))[1:]), GROUPED),
    "grouped unevenly": (lambda: qkv((2, 6, 5, 3), (2, 2, 6, 3), (2, 3, 6, 3)), GROUPED),
    "views": (lambda: (*views(), some(2, 1, 5, 6)), {}),
    "views and a mask that learns": (lambda: (*views(), double(5, 6)), {}),
    "views and a mask of three axes": (lambda: (*views(), some(4, 5, 6)), {}),
    "views of one array": (lambda: double(2, 5, 3, 4, 3).permute(2, 0, 3, 1, 4).unbind(), {}),
    "strided features": (lambda: (double(2, 4, 3, 5).mT, *qkv()[1:]), {}),
    "a float32 mask": (lambda: (*qkv(), normal(2, 1, 1, 6)), {}),
    "everything dropped": (qkv, {"dropout_p": 1.0}),
    "no examples": (lambda: qkv((0, 4, 5, 3), (0, 4, 6, 3)), {}),
    "no queries": (lambda: qkv((2, 4, 0, 3)), {}),
    "no keys": (lambda: qkv(k=(2, 4, 0, 3)), {}),
}


@pytest.mark.parametrize(("make", "options"), CASES.values(), ids=CASES)
def test_values_gradients_and_strides_are_pytorchs(make, options):
    tensors = make()
    found, expected = (with_gradients(function, *tensors, **options) for function in (ours, theirs))
    assert_equal(found, expected)
    assert strides(found[0]) == strides(expected[0]) or not found[0].numel()
    assert attention.why_not(*tensors, **options) is None
    assert_equal(torch.func.vjp(lambda q: ours(q, *tensors[1:], **options), tensors[0])[0], expected[0])


def test_a_causal_bias_is_read_as_the_mask_that_it_stands_for():
    tensors = *qkv(), causal_lower_right(5, 6)
    assert_equal(ours(*tensors), theirs(*tensors))


def window(score, i, j, head):
    return m.where(abs(i - j) < 3, 2 * m.tanh(score) - (head + 1) * (i - j) / 4, -math.inf)


def test_a_score_function_gets_the_positions_and_the_head():
    def written_out(q, k, v):
        distance = torch.arange(5)[:, None] - torch.arange(6)
        scores = 2 * (q @ k.mT / 3**0.5).tanh() - torch.arange(1, 5)[:, None, None] * distance / 4
        return scores.masked_fill(distance.abs() >= 3, -math.inf).softmax(-1) @ v

    tensors = qkv()
    assert_equal(with_gradients(ours, *tensors, score_mod=window), with_gradients(written_out, *tensors))
    assert_equal(ours(*tensors, score_mod=lambda score, i, j: 2 * score), theirs(*tensors, scale=2 / 3**0.5))


ALL_OPTIONS = {"dropout_p": 0.4, "is_causal": True, "enable_gqa": True, "score_mod": window}


def seeded(*tensors):
    torch.manual_seed(0)
    return ours(*tensors, **ALL_OPTIONS)


def test_all_derivatives_agree_with_finite_differences_under_one_dropout():
    tensors = *qkv(k=(2, 2, 6, 3)), double(5, 6)
    assert torch.autograd.gradcheck(seeded, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(seeded, tensors, fast_mode=True)
    assert_equal(
        torch.func.grad(lambda *args: seeded(*args).sin().sum())(*tensors), with_gradients(seeded, *tensors)[1]
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_heeds_its_randomness():
    q, k, v = qkv()
    for randomness in "same", "different":
        y = torch.vmap(lambda q: ours(q, k, v, dropout_p=0.5), randomness=randomness)(q.expand(2, *q.shape))
        assert torch.equal(*y) == (randomness == "same")


def test_dropout_follows_the_generator_and_is_drawn_again_by_a_checkpoint():
    tensors, dropping = qkv(), partial(ours, dropout_p=0.5)
    expected = with_gradients(dropping, *tensors)
    assert not torch.equal(dropping(*tensors), expected[0])
    assert_equal(with_gradients(dropping, *tensors), expected)
    assert_equal(with_gradients(partial(checkpoint, dropping, use_reentrant=False), *tensors), expected)


def test_the_operators_pass_opcheck():
    for mask, seed, dropout in (some(1, 1, 5, 6), None, 0.0), (double(2, 1, 5, 6), torch.tensor(7), 0.3):
        tensors = [view.detach().requires_grad_() for view in views()]
        torch.library.opcheck(torch.ops.hotloop.attention, (*tensors, mask, seed, True, None, dropout, None))


def test_it_compiles_to_one_graph_for_all_lengths():
    compiled = torch.compile(partial(ours, **ALL_OPTIONS), backend="aot_eager", fullgraph=True, dynamic=True)
    for keys in 7, 9:
        tensors = *qkv((8, 4, 5, 3), (8, 2, keys, 3)), some(5, keys)
        with torch.compiler.set_stance("default" if keys == 7 else "fail_on_recompile"):
            assert_equal(with_gradients(compiled, *tensors), with_gradients(seeded, *tensors))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("query must be a tensor", {"query": None}),
        ("query must be .*float32 or float64", dict.fromkeys(("query", "key", "value"), torch.ones(2, 2).int())),
        ("key must be torch.float64", {"key": torch.ones(6, 3)}),
        (r"value must be \(..., positions, features\)", {"value": double(3)}),
        ("key must have the 3 features", {"key": double(6, 4)}),
        ("value must have the 6 positions", {"value": double(5, 3)}),
        ("must broadcast along all but", {"key": double(2, 6, 3), "value": double(2, 6, 3)}),
        ("with enable_gqa", {"key": double(3, 6, 3), **GROUPED}),
        ("attn_mask must be a tensor of bool", {"attn_mask": torch.ones(5, 6).long()}),
        ("attn_mask must broadcast", {"attn_mask": some(6, 5)}),
        (r"dropout_p must be in \[0, 1\]", {"dropout_p": 1.5}),
    ],
)
def test_mistakes_are_named(message, changes):
    arguments = dict(zip(("query", "key", "value"), qkv(), strict=True)) | changes
    with pytest.raises((TypeError, ValueError), match=message) as error:
        ours(**arguments)
    assert attention.why_not(**arguments) == str(error.value)


@pytest.mark.usefixtures("at_any_size")
class TestTakingOver:
    @pytest.mark.parametrize("scope", [ht.enabled, everywhere])
    def test_keyword_arguments_arrive(self, scope):
        tensors, options = qkv(k=(2, 2, 6, 3)), {"scale": 0.2, **GROUPED}
        empty = [tensor[:0] for tensor in tensors]  # which are handed back
        expected = with_gradients(theirs, *tensors, **options), theirs(*empty, **options)
        with scope():
            found = with_gradients(theirs, *tensors, **options), theirs(*empty, **options)
            with torch.inference_mode():
                assert torch.equal(theirs(*tensors, **options), found[0][0])
            assert_equal(torch.func.vjp(partial(theirs, **options), *tensors)[0], expected[0][0])
            with sdpa_kernel(SDPBackend.MATH):
                assert "Hotloop" not in theirs(*tensors, **options).grad_fn.name()
            with pytest.raises(RuntimeError, match="must match the size"):
                theirs(*tensors)
        assert "Hotloop" in found[0][0].grad_fn.name()
        assert_equal(found, expected)

    def test_multihead_attention_moves_unless_it_returns_its_weights(self):
        module, x = nn.MultiheadAttention(8, 2, batch_first=True).double(), double(2, 5, 8)
        padding = torch.arange(5) >= torch.tensor([[5], [3]])
        assert_same(module, x, x, x, key_padding_mask=padding, need_weights=False)
        assert_same(module, x, x, x, moved=False)

    def test_the_report_names_the_attention_of_a_stock_transformer(self):
        layer = ht.accelerate(nn.TransformerDecoderLayer(8, 2, 8).double())
        run(layer, double(5, 2, 8), double(6, 2, 8))
        assert [entry.name for entry in ht.report(layer) if entry.moved] == ["self_attn", "multihead_attn"]

    def test_a_reentrant_checkpoint_gets_one_dropout_although_its_backward_pass_is_outside(self):
        tensors, dropping = qkv(), partial(theirs, dropout_p=0.5)
        for forward, backward in (ht.enabled, contextlib.nullcontext), (contextlib.nullcontext, ht.enabled):
            expected = with_gradients(dropping, *tensors)
            torch.manual_seed(0)
            with forward():
                y = checkpoint(dropping, *tensors, use_reentrant=True)
            tensors[0].grad = None
            with backward():
                y.sin().sum().backward()
            assert_equal((y, tensors[0].grad), expected[:2])

    @pytest.mark.parametrize("dropout", [0.0, 1e-30])
    def test_what_pytorch_does_not_save_may_change_in_place(self, dropout):
        def changing(q, k, v):
            q, mask = q + 0, torch.arange(6).expand(5, 6) < 4
            y = theirs(q, k, v, mask, dropout)
            mask.fill_(True)
            return y.mul_(2) + q.mul_(2) if dropout else y

        tensors = qkv()
        assert_equal(with_gradients(ht.enabled()(changing), *tensors), with_gradients(changing, *tensors))


def test_only_large_calls_move_also_after_a_small_one_with_the_same_queries():
    module, queries = ht.accelerate(nn.MultiheadAttention(64, 4).double()), double(128, 1, 64)
    for steps, moves in (4, False), (4, False), (4096, True):
        module(queries, *[double(steps, 1, 64)] * 2, need_weights=False)
        assert ht.report(module)[0].moved == moves
