"""The graph compiler leaves no separate pass for batch norm, activations, padding, concatenation or residual sums."""

# ruff: noqa: F811

import pytest
import torch
import torch.nn.functional as F
from compiled_graphs import assert_agrees, lowered, stages  # noqa: F401
from torch import nn

from hotloop.kernels.core import layout
from hotloop.kernels.graph.nodes import Conv, Map


class Model(nn.ModuleList):
    """`function(x, *layers)`, with batch norms whose weights and statistics are not the trivial ones."""

    def __init__(self, function, *layers):
        super().__init__(layers)
        self.function = function
        for norm in [part for part in self.modules() if isinstance(part, nn.BatchNorm2d)]:
            for vector in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                vector.data.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.function(x, *self)


def conv_and_norm(inputs=8, outputs=8, taps=3, kind=nn.Conv2d, **options):
    return nn.Sequential(kind(inputs, outputs, taps, padding=taps // 2, **options), nn.BatchNorm2d(outputs))


def images():
    return torch.randn(3, 8, 5, 7).contiguous(memory_format=torch.channels_last)


def residual_block():
    return Model(lambda x, first, second: (second(first(x).relu()) + x).relu(), conv_and_norm(), conv_and_norm())


@pytest.fixture
def copies(monkeypatch):
    """The shape of each copy of a batch of `images` that a plan makes, whichever operation asks for it."""
    shapes, copy = [], layout.copy

    def noted(source, target, *args, **options):
        if source.ndim == 4 and source.shape[0] == 3:
            shapes.append(source.shape)
        return copy(source, target, *args, **options)

    monkeypatch.setattr(layout, "copy", noted)
    return shapes


@pytest.mark.parametrize("freezing", [False, True])
@torch.no_grad()
def test_a_residual_block_is_two_convolutions(freezing, lowered, copies):
    assert_agrees(residual_block().eval(), images(), options={"freezing": freezing})
    scalings = {} if freezing else {"Map": 2}  # of the weights, by batch norm
    assert (lowered.passes(), stages(), copies) == ({"Conv": 2} | scalings, [1], [])
    convs = [node for node in lowered[-1].graph.nodes if isinstance(node.op, Conv)]
    assert freezing or all(isinstance(node.inputs[1].op, Map) for node in convs)


@pytest.mark.parametrize("mode", ["inference", "freezing", "training"])
def test_equal_blocks_are_planned_once_and_keep_their_own_weights(mode, lowered, monkeypatch):
    planned, plan = [], Conv.plan
    monkeypatch.setattr(Conv, "plan", lambda op, *args: planned.append(op) or plan(op, *args))
    model = nn.Sequential(*[residual_block() for _ in range(5)]).train(mode == "training")
    with torch.set_grad_enabled(mode == "training"):
        assert_agrees(model, images(), options={"freezing": mode == "freezing"})
    assert len(planned) < sum(lowered.passes(index)["Conv"] for index in range(len(lowered))) / 2


@pytest.mark.parametrize("options", [{}, {"kind": nn.ConvTranspose2d, "groups": 2}], ids=["plain", "transposed"])
@torch.no_grad()
def test_freezing_folds_batch_norm_into_the_weights(options, lowered):
    assert_agrees(
        Model(lambda x, layer: layer(x), conv_and_norm(**options)).eval(), images(), options={"freezing": True}
    )
    (conv,) = [node for node in lowered[-1].graph.nodes if isinstance(node.op, Conv)]
    assert lowered.passes() == {"Conv": 1}
    assert conv.op.epilogue is None
    assert conv.inputs[1].is_packed


def test_in_training_batch_norm_takes_on_the_activation_and_the_sum(lowered):
    assert_agrees(residual_block(), images().requires_grad_())
    assert stages() == [1, 1]
    assert lowered.passes(0) == {"Conv": 2, "BatchNorm": 2}
    assert lowered.passes(1) == {
        "Conv": 2,
        "ConvWeightGradient": 2,
        "Call": 2,
        "Map": 1,
    }  # the sum's two branches share it


def test_padding_and_cropping_go_into_convolutions(lowered):
    def function(x, conv, transposed):
        return transposed(conv(F.pad(x, (2, 0, 0, 1))))[..., 1:, :-2].clone()

    assert_agrees(Model(function, nn.Conv2d(8, 8, 3), nn.ConvTranspose2d(8, 8, 3, 2)), images())
    assert lowered.passes(0) == {"Conv": 2}
    assert not any(getattr(node.op, "fill", None) == 0 for node in lowered[0].graph.nodes)


@torch.no_grad()
def test_producers_write_straight_into_concatenations(lowered, copies):
    def function(x, stem, first, second, head):
        features = [stem(x)]
        for conv in first, second:
            features.append(conv(torch.cat(features, 1)).relu())
        return head(torch.cat([torch.cat(features, 1), F.avg_pool2d(x, 3, 1, 1), F.interpolate(x[..., :3], (5, 7))], 1))

    assert_agrees(Model(function, *(nn.Conv2d(inputs, 8, 1) for inputs in (8, 8, 16, 40))), images())
    assert (lowered.passes(), stages(), copies) == ({"Conv": 4, "Call": 2}, [1], [])


@torch.no_grad()
def test_an_inverted_residual_block_is_one_chain(lowered, copies):
    def function(x, expand, depthwise, project):
        return x + project(depthwise(expand(x).relu()).relu())

    layers = conv_and_norm(8, 16, 1), conv_and_norm(16, 16, groups=16), conv_and_norm(16, 8, 1)
    assert_agrees(Model(function, *layers).eval(), images(), options={"freezing": True})
    assert (lowered.passes(), stages(), copies) == ({"ConvChain": 1}, [1], [])


@torch.no_grad()
def test_formulas_move_past_views_into_the_products(lowered, copies):
    def function(x, norm, first, second):
        return x + second(first(norm(x.permute(0, 2, 3, 1))).relu()).permute(0, 3, 1, 2)

    assert_agrees(Model(function, nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)), images())
    assert (lowered.passes(), stages(), copies) == ({"Norm": 1, "Matmul": 2}, [1], [])


@torch.no_grad()
def test_only_a_node_of_pytorchs_that_lies_between_ours_cuts_a_stage(lowered):
    def function(x, conv):
        y = conv(conv(x).relu() + x.atan())
        return conv(y.cumsum(2)), y.atan()

    assert_agrees(Model(function, nn.Conv2d(8, 8, 1)), images())
    assert stages() == [2]


@pytest.mark.parametrize(
    ("shuffle", "channels"), [(nn.PixelShuffle(2), 2), (nn.PixelUnshuffle(2), 32), (nn.ChannelShuffle(2), 8)]
)
@torch.no_grad()
def test_a_shuffle_leaves_an_image_channels_last(shuffle, channels, lowered, monkeypatch):
    targets, copy = [], layout.copy
    monkeypatch.setattr(layout, "copy", lambda source, target: targets.append(target) or copy(source, target))
    model = nn.Sequential(nn.Conv2d(8, 8, 3), shuffle, nn.Conv2d(channels, 8, 3))
    assert_agrees(model, torch.randn(3, 8, 10, 12).contiguous(memory_format=torch.channels_last))
    assert targets
    assert all(target.strides[-1] > target.itemsize for target in targets)
