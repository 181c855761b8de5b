"""Every layer and vertex, each with an oracle in PyTorch, and a graph to try it in.

An oracle takes the parameters `p`, the inputs with zeros where they are masked, and their masks, and gives the outputs;
an output layer's also takes the labels and their weights, and gives the summed loss too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from layer_oracles import (
    PRIORS,
    along_time,
    backwards,
    batch_norm,
    both,
    boxes,
    centre_loss,
    classes,
    dense,
    depthwise,
    group_norm,
    highway,
    last,
    layer_norm,
    lstm,
    mean_squares,
    normed_rnn,
    one_class,
    own_cell,
    rational,
    reals,
    reversed_steps,
    rms_norm,
    robust,
    scan,
    selective_scan,
    self_attention,
    shrunk,
    simple,
    softmax_loss,
    space_to_batch,
    space_to_depth,
    unit_norm,
    yolo,
    zeroed,
)
from own_layers import Bilinear, Dot, Highway, N, Offset, Robust, gate, halves
from recurrences import odd_cell

from hotloop import layers as L
from hotloop.layers import activations, distributions, noise
from hotloop.layers import preprocessors as P

VECTOR, SEQUENCE, IMAGE, VOLUME = (5,), (6, 3), (4, 6, 5), (2, 4, 3, 4)


class Case(NamedTuple):
    make: Callable[[], Any]
    shapes: list
    oracle: Callable[..., Any]
    masked: bool = False
    random: bool = False  # in training, where the oracle then does not hold
    labels: Callable[..., Any] | None = None  # (rng, shape of the outputs), for an output layer
    indices: bool = False


def case(make, shape, oracle, **options):
    return Case(make, shape if isinstance(shape, list) else [shape], oracle, **options)


def plain(make, shape, function, **options):
    """For what depends on the inputs alone."""
    count = len(shape) if isinstance(shape, list) else 1
    return case(make, shape, lambda p, *given: function(*given[:count]), **options)


def activation(name, function, **options):
    return plain(lambda: L.ActivationLayer(name), VECTOR, function, **options)


MASKED, RANDOM = {"masked": True}, {"random": True}
CASES = {
    # Feed-forward and normalisation.
    "dense": case(
        lambda: L.DenseLayer(7, activation="tanh"), VECTOR, lambda p, x, m: zeroed(dense(p, x).tanh(), m), **MASKED
    ),
    "dense on images": case(
        lambda: L.DenseLayer(3, activation="softmax", has_bias=False), IMAGE, lambda p, x, m: dense(p, x).softmax(1)
    ),
    "dense on sequences": case(
        lambda: L.DenseLayer(4, activation="swish"), SEQUENCE, lambda p, x, m: zeroed(F.silu(dense(p, x)), m), **MASKED
    ),
    "dense with layer norm": case(
        lambda: L.DenseLayer(7, activation="tanh", has_layer_norm=True),
        VECTOR,
        lambda p, x, m: (unit_norm(x @ p["W"].T) * p["g"] + p["b"]).tanh(),
    ),
    "dense with noise": case(
        lambda: L.DenseLayer(7, dropout=0.3, weight_noise=noise.DropConnect(0.4)),
        VECTOR,
        lambda p, x, m: dense(p, x),
        **RANDOM,
    ),
    "softmax over channels": plain(lambda: L.ActivationLayer("softmax"), IMAGE, lambda x: x.softmax(1)),
    "softmax over features": plain(lambda: L.ActivationLayer("softmax"), SEQUENCE, lambda x: x.softmax(2)),
    "cube": activation("cube", lambda x: x**3),
    "hardsigmoid": activation("hardsigmoid", lambda x: (0.2 * x + 0.5).clamp(0, 1)),
    "rationaltanh": activation("rationaltanh", rational),
    "rectifiedtanh": activation("rectifiedtanh", lambda x: x.tanh().relu()),
    "thresholdedrelu": activation("thresholdedrelu", lambda x: F.threshold(x, 1, 0)),
    "gelu_sigmoid": activation("gelu_sigmoid", lambda x: x * (1.702 * x).sigmoid()),
    "rrelu": activation("rrelu", F.rrelu, **RANDOM),
    "capped relu": activation(
        activations.ReLU(0.9, 0.2, 0.1), lambda x: torch.where(x > 0.2, x, 0.1 * (x - 0.2)).clamp(max=0.9)
    ),
    "leaky relu": activation(activations.LeakyReLU(0.3), lambda x: F.leaky_relu(x, 0.3)),
    "elu": activation(activations.ELU(0.5), lambda x: F.elu(x, 0.5)),
    **{
        f"dropout {variant}": plain(lambda variant=variant: L.DropoutLayer(variant), IMAGE, torch.clone, **RANDOM)
        for variant in (
            0.4,
            noise.SpatialDropout(),
            noise.AlphaDropout(0.2),
            noise.GaussianDropout(),
            noise.GaussianNoise(0.3),
        )
    },
    "multiplication": case(
        lambda: L.ElementWiseMultiplicationLayer(activation="tanh"),
        VECTOR,
        lambda p, x, m: zeroed((x * p["W"] + p["b"]).tanh(), m),
        **MASKED,
    ),
    "self-attention": case(
        lambda: L.SelfAttentionLayer(4, 2), SEQUENCE, lambda p, x, m: self_attention(p, x, m, 2), **MASKED
    ),
    "causal self-attention": case(
        lambda: L.SelfAttentionLayer(6, 3, causal=True, has_bias=False),
        SEQUENCE,
        lambda p, x, m: self_attention(p, x, m, 3, causal=True),
    ),
    "self-attention with dropout": case(
        lambda: L.SelfAttentionLayer(4, attention_dropout=0.3),
        SEQUENCE,
        lambda p, x, m: self_attention(p, x, m, 1),
        **RANDOM,
    ),
    "positions": case(
        lambda: L.PositionEmbeddingLayer(7), SEQUENCE, lambda p, x, m: zeroed(x + p["W"][:6], m), **MASKED
    ),
    "embedding": case(
        lambda: L.EmbeddingLayer(9, 4, has_bias=True, activation="tanh"),
        (1,),
        lambda p, x, m: (F.embedding(x[:, 0], p["W"]) + p["b"]).tanh(),
        indices=True,
    ),
    "embedding of sequences": case(
        lambda: L.EmbeddingSequenceLayer(9, 4),
        (6,),
        lambda p, x, m: zeroed(F.embedding(x, p["W"]), m),
        indices=True,
        **MASKED,
    ),
    "prelu": case(lambda: L.PReLU(), VECTOR, lambda p, x, m: F.prelu(x, p["W"])),
    "prelu, shared": case(lambda: L.PReLU((2, 3)), IMAGE, lambda p, x, m: F.prelu(x, p["W"].flatten())),
    "repeat": plain(lambda: L.RepeatVector(3), VECTOR, lambda x: x[:, None].repeat(1, 3, 1), **MASKED),
    **{
        f"mask {shape}": case(L.MaskLayer, shape, lambda p, x, m: zeroed(x, m), **MASKED)
        for shape in (VECTOR, SEQUENCE, IMAGE)
    },
    **{
        f"batch norm {shape}": case(
            L.BatchNormalization, shape, lambda p, x, m, training=False: batch_norm(p, x, training)
        )
        for shape in (VECTOR, SEQUENCE, IMAGE, VOLUME)
    },
    "batch norm, locked": case(
        lambda: L.BatchNormalization(lock_gamma_beta=True, gamma=2, use_log_std=True),
        IMAGE,
        lambda p, x, m, training=False: batch_norm(p, x, training, 2),
    ),
    **{
        f"{name} norm {shape}": case(make, shape, oracle, **MASKED)
        for name, (make, oracle, shapes) in {
            "layer": (lambda: L.LayerNormalization(activation="tanh"), layer_norm, (VECTOR, SEQUENCE, IMAGE)),
            "RMS": (lambda: L.RMSNormalization(eps=0.1), rms_norm, (SEQUENCE, IMAGE)),
            "group": (lambda: L.GroupNormalization(2, activation="swish"), group_norm, ((6,), (6, 4), IMAGE)),
        }.items()
        for shape in shapes
    },
    "response norm": plain(
        lambda: L.LocalResponseNormalization(n=2, alpha=0.3), IMAGE, lambda x: F.local_response_norm(x, 3, 0.9, k=2)
    ),
    # Convolution, pooling and resizing.
    "convolution": case(
        lambda: L.ConvolutionLayer(6, (3, 2), stride=(2, 1), padding="same", groups=2, activation="tanh"),
        IMAGE,
        lambda p, x, m: F.conv2d(F.pad(x, (0, 1, 0, 1)), p["W"], p["b"], (2, 1), groups=2).tanh(),
        **MASKED,
    ),
    "convolution 1-D": case(
        lambda: L.Convolution1DLayer(4, 3, stride=2, padding="causal"),
        SEQUENCE,
        lambda p, x, m: zeroed(F.conv1d(F.pad(x.mT, (2, 0)), p["W"], p["b"], 2).mT, shrunk(m, 2, 2, (1, 0))),
        **MASKED,
    ),
    "convolution 3-D": case(
        lambda: L.Convolution3DLayer(3, dilation=(2, 1, 1)),
        VOLUME,
        lambda p, x, m: F.conv3d(x, p["W"], p["b"], dilation=(2, 1, 1)),
    ),
    "deconvolution": case(
        lambda: L.Deconvolution2DLayer(3, 3, stride=2, padding=1, output_padding=1),
        IMAGE,
        lambda p, x, m: F.conv_transpose2d(x, p["W"], p["b"], 2, 1, 1),
        **MASKED,
    ),
    "deconvolution 3-D": case(
        lambda: L.Deconvolution3DLayer(3, stride=2, has_bias=False),
        VOLUME,
        lambda p, x, m: F.conv_transpose3d(x, p["W"], None, 2),
    ),
    "depthwise": case(
        lambda: L.DepthwiseConvolution2DLayer(3, depth_multiplier=2, padding=1),
        IMAGE,
        lambda p, x, m: depthwise(p, x, p["b"]),
    ),
    "separable": case(
        lambda: L.SeparableConvolution2DLayer(5, 3, depth_multiplier=2, padding=1, activation="tanh"),
        IMAGE,
        lambda p, x, m: F.conv2d(depthwise(p, x, None), p["pW"], p["b"]).tanh(),
    ),
    "max pooling": case(
        lambda: L.SubsamplingLayer("max", 3, stride=2, padding=1),
        IMAGE,
        lambda p, x, m: torch.where(F.max_pool2d(F.pad(m, (0, 1)), 2) > 0, F.max_pool2d(x - 99 * (1 - m), 3, 2, 1), 0),
        **MASKED,
    ),
    "average pooling": plain(
        lambda: L.SubsamplingLayer("avg", 3, stride=2, padding=1),
        IMAGE,
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ),
    "p-norm pooling": plain(lambda: L.SubsamplingLayer("pnorm", pnorm=3), IMAGE, lambda x: F.lp_pool2d(x.abs(), 3, 2)),
    "pooling 1-D": case(
        lambda: L.Subsampling1DLayer("avg"),
        SEQUENCE,
        lambda p, x, m: F.avg_pool1d(x.mT, 2).mT / F.avg_pool1d(m, 2).clamp(min=0.5)[..., None],
        **MASKED,
    ),
    "pooling 3-D": plain(
        lambda: L.Subsampling3DLayer(ceil_mode=True), VOLUME, lambda x: F.max_pool3d(x, 2, ceil_mode=True)
    ),
    "global max": case(
        L.GlobalPoolingLayer, SEQUENCE, lambda p, x, m: x.masked_fill(m[..., None] == 0, -math.inf).amax(1), **MASKED
    ),
    "global average": case(
        lambda: L.GlobalPoolingLayer("avg"), IMAGE, lambda p, x, m: (x * m).sum((2, 3)) / m.sum((2, 3)), **MASKED
    ),
    "global sum": plain(
        lambda: L.GlobalPoolingLayer("sum", axes=(2, 4), keepdims=True), VOLUME, lambda x: x.sum((2, 4), keepdim=True)
    ),
    "global p-norm": case(
        lambda: L.GlobalPoolingLayer("pnorm"), SEQUENCE, lambda p, x, m: zeroed(x, m).norm(dim=1), **MASKED
    ),
    "upsampling 1-D": plain(lambda: L.Upsampling1D(3), SEQUENCE, lambda x: x.repeat_interleave(3, 1), **MASKED),
    "upsampling 2-D": plain(
        lambda: L.Upsampling2D((2, 3)), IMAGE, lambda x: F.interpolate(x, scale_factor=(2, 3)), **MASKED
    ),
    "upsampling 3-D": plain(L.Upsampling3D, VOLUME, lambda x: F.interpolate(x, scale_factor=2)),
    "padding 1-D": plain(
        lambda: L.ZeroPadding1DLayer((1, 2)), SEQUENCE, along_time(lambda x: F.pad(x, (1, 2))), **MASKED
    ),
    "padding 2-D": plain(lambda: L.ZeroPaddingLayer((1, 2, 0, 3)), IMAGE, lambda x: F.pad(x, (0, 3, 1, 2)), **MASKED),
    "padding 3-D": plain(lambda: L.ZeroPadding3DLayer((1, (0, 2), 0)), VOLUME, lambda x: F.pad(x, (0, 0, 0, 2, 1, 1))),
    "cropping 1-D": plain(lambda: L.Cropping1DLayer((1, 2)), SEQUENCE, lambda x: x[:, 1:4], **MASKED),
    "cropping 2-D": plain(lambda: L.Cropping2DLayer((1, 2, 0, 3)), IMAGE, lambda x: x[:, :, 1:4, :2], **MASKED),
    "cropping 3-D": plain(L.Cropping3DLayer, VOLUME, lambda x: x[:, :, 1:-1, 1:-1, 1:-1]),
    "space to depth": plain(L.SpaceToDepth, (3, 4, 6), space_to_depth, **MASKED),
    "space to batch": plain(lambda: L.SpaceToBatch((2, 3), [[0, 0], [1, 0]]), IMAGE, space_to_batch, **MASKED),
    # Recurrent.
    "lstm": case(lambda: L.LSTM(4), SEQUENCE, lstm, **MASKED),
    "lstm that resets": case(
        lambda: L.LSTM(4, masked="reset"), SEQUENCE, lambda p, x, m: lstm(p, x, m, reset=True), **MASKED
    ),
    "graves lstm": case(lambda: L.GravesLSTM(4), SEQUENCE, lstm, **MASKED),
    "graves bidirectional": case(
        lambda: L.GravesBidirectionalLSTM(4),
        SEQUENCE,
        lambda p, x, m: lstm(p, x, m, "{}F") + backwards(lambda x, m: lstm(p, x, m, "{}B"), x, m),
        **MASKED,
    ),
    "gru": case(
        lambda: L.GRU(4),
        SEQUENCE,
        lambda p, x, m: scan(lambda x, h: [torch.gru_cell(x, h, p["W"], p["RW"], p["b"], p["Rb"])], x, m, 4),
        **MASKED,
    ),
    "simple rnn": case(lambda: L.SimpleRnn(4), SEQUENCE, simple),
    "simple rnn with layer norm": case(lambda: L.SimpleRnn(4, has_layer_norm=True, eps=0.1), SEQUENCE, normed_rnn),
    "cell": case(lambda: L.CellLayer(4, odd_cell), SEQUENCE, own_cell, **MASKED),
    "selective scan": case(lambda: L.SelectiveScanLayer(4, n_states=3, rank=2), SEQUENCE, selective_scan, **MASKED),
    **{
        f"bidirectional {mode}": case(
            lambda mode=mode: L.BidirectionalLayer(L.SimpleRnn(4), mode),
            SEQUENCE,
            lambda p, x, m, join=join: join(*both(p, x, m)),
            **MASKED,
        )
        for mode, join in {
            "concat": lambda a, b: torch.cat([a, b], 2),
            "add": torch.add,
            "mul": torch.mul,
            "average": lambda a, b: (a + b) / 2,
        }.items()
    },
    "bidirectional last steps": case(
        lambda: L.BidirectionalLayer(L.LastTimeStepLayer(L.SimpleRnn(4))),
        SEQUENCE,
        lambda p, x, m: torch.cat([last(both(p, x, m)[0], m), last(both(p, x, m)[1].flip(1), m.flip(1))], 1),
        **MASKED,
    ),
    "last step": case(lambda: L.LastTimeStepLayer(L.LSTM(4)), SEQUENCE, lambda p, x, m: last(lstm(p, x, m), m)),
    "mask zero": case(
        lambda: L.MaskZeroLayer(L.EmbeddingSequenceLayer(9, 4), 2),
        (6,),
        lambda p, x, m: zeroed(F.embedding(x, p["W"]), x != 2),
        indices=True,
    ),
    "time distributed": case(
        lambda: L.TimeDistributedLayer(L.DenseLayer(4, activation="sigmoid")),
        SEQUENCE,
        lambda p, x, m: zeroed(dense(p, x).sigmoid(), m),
        **MASKED,
    ),
    # Outputs. Where they are masked, so are the labels.
    "output": case(
        lambda: L.OutputLayer(3),
        VECTOR,
        lambda p, x, m, y, w: softmax_loss(dense(p, x), y, w),
        labels=classes,
        **MASKED,
    ),
    "loss": case(
        lambda: L.LossLayer(loss="mse", activation="tanh"),
        VECTOR,
        lambda p, x, m, y, w: mean_squares(x.tanh(), y, w),
        labels=reals,
        **MASKED,
    ),
    "rnn output": case(
        lambda: L.RnnOutputLayer(4),
        SEQUENCE,
        lambda p, x, m, y, w: softmax_loss(dense(p, x), y, w),
        labels=classes,
        **MASKED,
    ),
    "rnn loss": case(
        lambda: L.RnnLossLayer(loss="mse"),
        SEQUENCE,
        lambda p, x, m, y, w: mean_squares(x, y, w),
        labels=reals,
        **MASKED,
    ),
    "cnn loss": case(
        lambda: L.CnnLossLayer(activation="softmax"),
        IMAGE,
        lambda p, x, m, y, w: softmax_loss(x, y, w),
        labels=classes,
        **MASKED,
    ),
    "cnn 3-D loss": case(
        lambda: L.Cnn3DLossLayer(loss="mse"), VOLUME, lambda p, x, m, y, w: mean_squares(x, y, w), labels=reals
    ),
    "centre loss": case(
        lambda: L.CenterLossOutputLayer(3, lambda_=0.3, gradient_check=True),
        VECTOR,
        centre_loss,
        labels=classes,
        **MASKED,
    ),
    "one class": case(
        lambda: L.OCNNOutputLayer(3, activation="tanh", nu=0.3), VECTOR, one_class, labels=lambda rng, shape: None
    ),
    "yolo": case(lambda: L.Yolo2OutputLayer(PRIORS), (16, 2, 3), yolo, labels=boxes),
    # Pretrainable, frozen and user-defined.
    "autoencoder": case(
        lambda: L.AutoEncoder(3, activation="sigmoid"),
        VECTOR,
        lambda p, x, m: zeroed(dense(p, x).sigmoid(), m),
        **MASKED,
    ),
    "variational": case(
        lambda: L.VariationalAutoencoder(
            2,
            encoder_sizes=(4, 3),
            decoder_sizes=(4,),
            activation="tanh",
            distribution=distributions.Composite([(2, distributions.Bernoulli()), (3, distributions.Gaussian())]),
        ),
        VECTOR,
        lambda p, x, m: dense(p, dense(p, dense(p, x, "e0").tanh(), "e1").tanh(), "pZXMean"),
    ),
    "frozen": case(lambda: L.FrozenLayer(L.DenseLayer(3, dropout=0.5)), VECTOR, lambda p, x, m: dense(p, x).detach()),
    "frozen with backprop": case(
        lambda: L.FrozenLayerWithBackprop(L.BatchNormalization()),
        IMAGE,
        lambda p, x, m: batch_norm({key: v.detach() for key, v in p.items()}, x, False),
    ),
    "frozen output": case(
        lambda: L.FrozenLayerWithBackprop(L.OutputLayer(3)),
        VECTOR,
        lambda p, x, m, y, w: softmax_loss(dense({key: v.detach() for key, v in p.items()}, x), y, w),
        labels=classes,
    ),
    "samediff": case(lambda: Highway(2.0), SEQUENCE, highway),
    "samediff lambda": plain(lambda: L.SameDiffLambdaLayer(halves), VECTOR, torch.diff),
    "samediff output": case(Robust, VECTOR, robust, labels=reals, **MASKED),
    "samediff vertex": case(Bilinear, [VECTOR, (3,)], lambda p, a, b, *_: (a @ p["W"]) * b),
    "samediff lambda vertex": plain(lambda: L.SameDiffLambdaVertex(gate), [VECTOR] * 2, lambda a, b: a * b.sigmoid()),
    # Vertices and preprocessors.
    "layer vertex": case(
        lambda: L.LayerVertex(L.DenseLayer(3), P.CnnToFeedForward(channels_last=True)),
        IMAGE,
        lambda p, x, m: dense(p, x.permute(0, 2, 3, 1)),
    ),
    "frozen vertex": case(
        lambda: L.FrozenVertex(Bilinear()), [VECTOR, (3,)], lambda p, a, b, *_: ((a @ p["W"]) * b).detach()
    ),
    "merge channels": plain(L.MergeVertex, [IMAGE, (1, 6, 5), IMAGE], lambda *x: torch.cat(x, 1), **MASKED),
    "merge features": plain(L.MergeVertex, [SEQUENCE, (6, 2)], lambda *x: torch.cat(x, 2), **MASKED),
    "merge steps": plain(lambda: L.MergeVertex(1), [SEQUENCE, (2, 3)], lambda *x: torch.cat(x, 1), **MASKED),
    "add": plain(L.ElementWiseVertex, [IMAGE, (4, 1, 1), IMAGE], lambda a, b, c: a + b + c),
    "add one": plain(L.ElementWiseVertex, VECTOR, torch.clone),
    "subtract": plain(lambda: L.ElementWiseVertex("subtract"), [SEQUENCE] * 2, torch.sub, **MASKED),
    "product": plain(lambda: L.ElementWiseVertex("product"), [VECTOR, (1,), VECTOR], lambda a, b, c: a * b * c),
    "average": plain(lambda: L.ElementWiseVertex("average"), [VECTOR] * 3, lambda *x: sum(x) / 3),
    "max": plain(lambda: L.ElementWiseVertex("max"), [VECTOR] * 3, lambda *x: torch.stack(x).amax(0)),
    "subset of channels": plain(lambda: L.SubsetVertex(1, 2), IMAGE, lambda x: x[:, 1:3], **MASKED),
    "subset of features": plain(lambda: L.SubsetVertex(0, 1), SEQUENCE, lambda x: x[..., :2], **MASKED),
    "stack": plain(L.StackVertex, [(4, 3), SEQUENCE], lambda a, b: torch.cat([F.pad(a, (0, 0, 0, 2)), b]), **MASKED),
    "unstack": plain(lambda: L.UnstackVertex(1, 2), IMAGE, lambda x: x[2:], **MASKED),
    "scale": plain(lambda: L.ScaleVertex(-2), VECTOR, lambda x: -2 * x),
    "shift": plain(lambda: L.ShiftVertex(0.5), VECTOR, lambda x: x + 0.5),
    "reshape": plain(lambda: L.ReshapeVertex((-1, 8, 15)), IMAGE, lambda x: x.reshape(-1, 8, 15), **MASKED),
    "reshape by columns": plain(lambda: L.ReshapeVertex((-1, 18), "f"), SEQUENCE, lambda x: x.mT.flatten(1)),
    "normalise": plain(L.L2NormalizeVertex, IMAGE, lambda x: F.normalize(x, dim=(1, 2, 3))),
    "normalise channels": plain(lambda: L.L2NormalizeVertex([1], eps=2), IMAGE, lambda x: F.normalize(x, eps=2)),
    "distance": plain(L.L2Vertex, [SEQUENCE] * 2, lambda a, b: (a - b).flatten(1).norm(dim=1, keepdim=True), **MASKED),
    "pool helper": plain(L.PoolHelperVertex, IMAGE, lambda x: x[:, :, 1:, 1:], **MASKED),
    "to images": plain(
        lambda: L.PreprocessorVertex(P.FeedForwardToCnn((2, 3, 4))), (24,), lambda x: x.reshape(-1, 2, 3, 4), **MASKED
    ),
    "to images, channels last": plain(
        lambda: P.FeedForwardToCnn((2, 3, 4), True), (24,), lambda x: x.reshape(-1, 3, 4, 2).permute(0, 3, 1, 2)
    ),
    "to rows": plain(P.RnnToFeedForward, SEQUENCE, lambda x: x.transpose(0, 1).flatten(0, 1), **MASKED),
    "to rows and back": plain(
        lambda: P.Composable([P.RnnToFeedForward(), P.FeedForwardToRnn()]), SEQUENCE, torch.clone, **MASKED
    ),
    "to frames": plain(
        lambda: P.RnnToCnn((2, 3, 1)), (5, 6), lambda x: x.transpose(0, 1).reshape(-1, 2, 3, 1), **MASKED
    ),
    "to frames and back": plain(
        lambda: P.Composable([P.RnnToCnn((2, 3, 1)), P.CnnToRnn()]), (5, 6), torch.clone, **MASKED
    ),
    "rescale": case(
        lambda: P.Rescale([1, 2, 3], 0.5),
        SEQUENCE,
        lambda p, x, m: zeroed(x * torch.tensor([1, 2, 3]) + 0.5, m),
        **MASKED,
    ),
    "last step vertex": case(lambda: L.LastTimeStepVertex("x0"), SEQUENCE, lambda p, x, m: last(x, m), **MASKED),
    "duplicate": case(
        lambda: L.DuplicateToTimeSeriesVertex("x1"),
        [VECTOR, SEQUENCE],
        lambda p, a, b, *_: a[:, None].repeat(1, 6, 1),
        **MASKED,
    ),
    "reverse": plain(L.ReverseTimeSeriesVertex, SEQUENCE, lambda x: x.flip(1)),
    "reverse, masked": case(
        lambda: L.ReverseTimeSeriesVertex("x0"), SEQUENCE, lambda p, x, m: reversed_steps(x, m), **MASKED
    ),
}


def random_mask(rng, shape, indices):
    """Sequences and images have holes, but their first and last positions are present. test_masks.py pads them."""
    if len(shape) == 1 and (not indices or shape == (1,)):
        return np.array([[True], [False], [True], [True]])
    mask = rng.random((N, shape[0]) if len(shape) < 3 else (N, 1, *shape[1:])) < 0.6
    mask.reshape(N, -1)[:, [0, -1]] = True
    return mask


class Rig:
    """A case as the vertex "it" of a graph, with random parameters and data."""

    def __init__(self, case, dtype):
        rng, self.case, self.unit = np.random.default_rng(0), case, case.make()
        self.names = [f"x{i}" for i in range(len(case.shapes))]
        read = self.names[: 1 if isinstance(self.unit, L.DuplicateToTimeSeriesVertex) else None]
        vertices = {} if case.indices else {f"d{name}": (Offset(), name) for name in read}
        vertices["it"] = self.unit, list(vertices) or self.names
        vertices |= {} if case.labels else {"dot": (Dot(), "it")}
        inputs = dict(zip(self.names, case.shapes, strict=True))
        self.net = net = L.ComputationGraph(vertices, inputs=inputs, outputs=list(vertices)[-1], dtype=dtype, seed=0)
        for key, value in self.unit.param_table().items():
            value[...] = rng.uniform(0.5, 1.5, value.shape) if key == "var" else rng.normal(0, 0.5, value.shape)
        self.x = [
            rng.integers(9, size=(N, *s)) if case.indices else reals(rng, (N, *s)).astype(dtype) for s in case.shapes
        ]
        self.mask = [random_mask(rng, shape, case.indices) if case.masked else None for shape in case.shapes]
        self.y = (case.labels or reals)(rng, net.output(self.x, mask=self.mask).shape)
        self.masks = {"mask": self.mask, "label_mask": self.mask[0] if case.labels else None}
        self._state = net._rng.bit_generator.state

    def score(self):
        """In training mode, with the same noise each time."""
        self.net._rng.bit_generator.state = self._state
        return self.net.compute_gradient_and_score(self.x, self.y, **self.masks)
