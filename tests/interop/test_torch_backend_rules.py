"""Each rule of the back end for `torch.compile` gives what PyTorch's operator does."""

# ruff: noqa: F811

import math

import pytest
import torch
import torch.nn.functional as F
from compiled_graphs import assert_agrees, lowered  # noqa: F401
from torch import nn

aten = torch.ops.aten
EDGES = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 0.5, 25.0, -25.0]

ELEMENTWISE = {
    "piecewise": [
        F.relu, F.relu6, F.hardswish, F.hardsigmoid, lambda x: F.leaky_relu(x, 0.1), lambda x: F.threshold(x, 0.5, 2.0),
    ],
    "smooth": [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.mish, F.sigmoid, F.tanh],
    "exponential": [F.elu, F.selu, lambda x: F.celu(x, 2.0), lambda x: F.softplus(x, 2.0, 10.0)],
}  # fmt: skip
# These have no backward operator of their own, so they are tested without gradients.
ARITHMETIC = [
    lambda a, b: a.abs() - b.sign(),
    lambda a, b: torch.add(a.exp(), b.expm1(), alpha=2),
    lambda a, b: torch.sub(a.log(), b.log1p(), alpha=3),
    lambda a, b: torch.rsub(a.log2(), b.log10(), alpha=2),
    lambda a, b: a.sqrt() * b.rsqrt(),
    lambda a, b: a.sin() - b.cos(),
    lambda a, b: -a.erf() / b.reciprocal(),
    lambda a, b: a**3 + b**-2 + (1 - a) ** 0 + b**-0.5,
    lambda a, b: a.clamp(-1, 3) ** 1.5 + b.clamp(min=a),
    lambda a, b: torch.maximum(a, b).clamp_max(5) - torch.minimum(a, b).clamp_min(-2),
    lambda a, b: torch.addcmul(a, a, b, value=2) + torch.addcdiv(b, a, b),
    lambda a, b: torch.lerp(a.clamp(-9, 9), b.clamp(-9, 9), a.sigmoid()),
    lambda a, b: torch.where((a > b) | (a == 0) & ~b.isnan(), 1.0, 2.0).to(a.dtype),
    lambda a, b: a.masked_fill(torch.logical_and(a <= b, a != 1), 7.0),
    lambda a, b: (a >= b).to(a.dtype) + torch.logical_or(a.logical_not(), b < 0),
]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_activations_at_their_edges(kind, lowered):
    """There are no values beyond whole vectors, where PyTorch has other derivatives at NaN."""
    functions, edges = ELEMENTWISE[kind], EDGES[:1] + EDGES[3:] if kind == "smooth" else EDGES
    values = torch.cat([torch.tensor(edges), torch.randn(64 - len(edges))])
    inputs = [values.clone().requires_grad_() for _ in functions]
    assert_agrees(lambda *xs: [f(x) for f, x in zip(functions, xs, strict=True)], *inputs, tolerance=1e-6)
    assert not lowered.left_to_pytorch()


def test_arithmetic_on_all_pairs_of_edges(lowered):
    values = torch.tensor(EDGES[:-2], dtype=torch.float64)
    assert_agrees(lambda a, b: [f(a, b) for f in ARITHMETIC], *torch.cartesian_prod(values, values).t().contiguous())
    assert lowered.left_to_pytorch() <= {"_to_copy"}  # of constants


def test_operands_broadcast_and_are_promoted(lowered):
    x, matrix = torch.randn(2, 3, 4), torch.randn(4, 3)
    others = [torch.tensor(2.0), torch.ones(1), matrix.t(), matrix[:1, :1].expand(3, 4), torch.randn(2, 1, 8)[..., ::2]]
    others += [torch.tensor(2.0).double(), torch.arange(4), x > 0, x.half(), x.double()]

    def function(x, *others):
        return [x + other for other in others], x + 2, x + True, others[0] + others[0], others[6] + 0.5

    assert_agrees(function, x, *others)
    assert not lowered.left_to_pytorch()


def scattered(x):
    y = x.clone()
    y[:, 1:3] = x[:, 2:]
    y[1] = x[0]
    y[..., -1].fill_(2.0)
    y[0, 0].fill_(x[1, 1, 1, 1])
    return y


def with_weight_norm(x):
    return [torch._weight_norm(x, x[:, :1, :1, :1].contiguous(), 0)]


def weights(*shape):
    return torch.linspace(-1, 1, math.prod(shape)).view(shape).sin().requires_grad_()


W = {
    name: weights(*shape)
    for name, shape in {"3x3": (4, 4, 3, 3), "grouped": (4, 2, 2, 3), "c": (4,), "w": (8,)}.items()
}
# Functions of a (2, 4, 6, 8) image.
IMAGES = {
    "views": lambda x: [
        part.relu() for part in
        (x.view(2, 4, 2, 3, 8), x.permute(-1, 0, 2, 1), x[1, -1].t(), x[:, None].squeeze(), x[:, 1:, ::2, -7:-1:3],
         x[:, :1].expand(3, -1, 5, -1, -1), x.split([1, 3], 1)[1], x.split(4, 2)[1], x.unbind(-1)[2], x[0, 0, 0, 0])
    ],
    "moves": lambda x: [
        torch.cat([x, x[:, :1]], 1), torch.stack([x, x], -1), x.flip(1, -1), x.roll((1, -2), (2, 3)), x.roll(5),
        x.repeat(2, 1, 2, 1, 1), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2),
    ],
    "strides": lambda x: [
        F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1).relu(),
        x.permute(3, 1, 0, 2).clone().as_strided((4, 8, 12), (1, 48, 4)).relu(),
    ],
    "writes": scattered,
    "padding": lambda x: [
        F.pad(x, (1, -2, 0, 3, 1, 0), value=1.5), F.pad(x[0], (2, -1), "reflect"),
        *(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x.unsqueeze(2), (1, 1, 1, 1, 1, 0), "replicate"),
    ],
    "reductions": lambda x: [
        x.sum(), x.sum((0, -1)), x.mean((2, 3), keepdim=True), x[:, :1].mean(1), x[0, 0, 0, 0].sum(0), x.var(1),
        x.detach().std((0, 2), correction=0), x.detach().norm(2, 1), x.detach().norm(1, -1), x.detach().amax((1, 3)),
        x.detach().max(), x.detach().max(1, True)[0],
    ],
    "max pooling": lambda x: [
        F.max_pool2d(x.relu(), 3, 2, 1), F.max_pool2d(x, (2, 3), 2, dilation=2, ceil_mode=True), F.max_pool1d(x[0], 2),
        F.max_pool3d(x[:, None], 2), F.adaptive_max_pool2d(x, (3, 1)),
    ],
    "average pooling": lambda x: [
        F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool1d(x[0], 3, 1, 1), F.avg_pool3d(x[:, None], 2),
        F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_avg_pool3d(x[:, None], (3, 6, 5)),
    ],
    "upsampling": lambda x: [
        F.interpolate(x, scale_factor=1.7), F.interpolate(x, (4, 11), mode="nearest-exact"),
        F.interpolate(x, scale_factor=(0.6, 2.3), mode="bilinear", recompute_scale_factor=True),
        F.interpolate(x, 9, mode="bicubic"), F.interpolate(x[0], 13, mode="linear", align_corners=True),
        F.interpolate(x[:, None], scale_factor=2, mode="trilinear"),
    ],
    "convolutions": lambda x: [
        F.conv2d(x, W["3x3"], W["c"], (2, 1), (0, 2), (1, 2)), F.conv2d(x, W["grouped"], padding="same", groups=2),
        F.conv_transpose2d(x, W["grouped"], W["c"], 2, 1, 1, 2), F.conv1d(x[:, :, 0], W["3x3"][:, :, 0]),
        F.conv3d(x[:, :, None], W["3x3"][:, :, None]), F.conv2d(x[0], W["3x3"]),
    ],
    "products": lambda x: [
        F.linear(x, x[0, 0], x[1, 1, :, 0]), x @ x.mT,
        torch.addmm(x[0, 0, :, :1], x[1, 0], x[0, 1].t(), beta=2, alpha=3),
        torch.baddbmm(x[0, :, :, :6] * math.nan, x[0], x[1].mT, beta=0).detach(),
    ],
    "norms": lambda x: [
        F.batch_norm(x, None, None, W["c"], W["c"], True), F.batch_norm(x, W["c"].detach(), W["c"].detach() + 2).relu(),
        F.batch_norm(x[:, :, 0], None, None, training=True), F.group_norm(x, 2, W["c"], W["c"]).relu(),
        F.instance_norm(x), F.layer_norm(x, (8,), W["w"], W["w"]), F.layer_norm(x, (6, 8)), x.softmax(1), x.softmax(-1),
    ],
    "gates": lambda x: [F.glu(x, 1), F.prelu(x, W["c"]), *with_weight_norm(x.contiguous())],
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", IMAGES)
def test_operators_on_images(kind, lowered):
    memory_format = torch.channels_last if [*IMAGES].index(kind) % 2 else torch.contiguous_format
    assert_agrees(IMAGES[kind], leaf(2, 4, 6, 8).detach().contiguous(memory_format=memory_format).requires_grad_())
    assert not lowered.left_to_pytorch()


def test_results_have_the_strides_of_pytorchs_real_kernels_where_its_fake_ones_differ(lowered):
    def function(x):
        rows = x[:, :, 0]
        normalised = F.batch_norm(rows, None, None, training=True)
        return normalised, F.max_pool1d(rows, 2), x.roll(1, 2), F.channel_shuffle(x, 2)

    assert_agrees(function, torch.randn(2, 4, 6, 8).contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("shape", [(1, 4, 6, 8), (3, 1, 6, 8), (2, 4, 1, 1), (2, 4, 6, 1)])
def test_an_axis_of_length_1_leads_to_the_memory_format_that_it_does_in_pytorch(shape, lowered):
    def function(x):
        n, c, h, w = x.shape
        made = [
            x.reshape(n, c, w, h),
            x.relu(),
            F.interpolate(x, (2, 3)),
            F.batch_norm(x, x[0, :, 0, 0], x.new_ones(c)),
        ]
        return [F.interpolate(torch.cat([y, y], 1), (4, 5)) for y in made]

    assert_agrees(function, torch.randn(shape[:1] + shape[2:] + shape[1:2]).permute(0, 3, 1, 2))


def test_nan_and_infinity_pass_through_pools_and_reductions(lowered):
    x = torch.randn(2, 4, 6, 8)
    x[0, 0, 0, 0], x[0, 1, 2, 3], x[1, 2] = math.nan, math.inf, -math.inf
    assert_agrees(
        lambda x: [F.max_pool2d(x, 2), F.avg_pool2d(x, 2), x.amax(1), x.sum(2), aten._safe_softmax(x[1], -1)], x
    )
    assert not lowered.left_to_pytorch()


def test_running_averages_follow_pytorchs(lowered):
    model = nn.Sequential(nn.BatchNorm1d(3, momentum=0.3), nn.InstanceNorm1d(3, track_running_stats=True))
    assert_agrees(model, leaf(4, 3, 5))


REFUSED = {
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (4, 3)),
    "avg_pool2d": lambda x: F.avg_pool2d(x[0], 2),
    "native_group_norm": lambda x: F.group_norm(x, 2, eps=0.0),
    "native_layer_norm": lambda x: aten.native_layer_norm(x, [8], None, None, 1e-5)[1].detach(),
    "linalg_vector_norm": lambda x: x.detach().norm(3, 1),
    "slice_scatter": lambda x: x.slice_scatter(x[..., :4], 3, step=2),
    "pow": lambda x: x.detach().sigmoid() ** 100,
}


def test_what_a_rule_refuses_runs_on_pytorch(lowered):
    assert_agrees(lambda x: [function(x) for function in REFUSED.values()], leaf(2, 4, 6, 8))
    assert lowered.left_to_pytorch() >= REFUSED.keys()
