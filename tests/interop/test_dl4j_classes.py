"""Each of Deeplearning4j's classes in a synthetic file, against an oracle in its own shapes and storage orders."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dl4j_files import act, chain, graph, layer_vertex, loss, obj, write
from support import assert_close

import hotloop
from hotloop import layers as L
from hotloop.interop import dl4j
from hotloop.interop.dl4j import functions, layers, vertices

TANH = {"activationFn": act("TanH")}
VECTOR, SEQUENCE, IMAGE, VOLUME = (3,), (3, 6), (3, 6, 4), (3, 4, 4, 5)
MASK = np.array([[1, 1, 0, 1, 1, 0], [1] * 6], float)


def layer(name, nin=3, nout=2, **fields):
    return obj(f"layers.{name}", nin=nin, nout=nout, **TANH | fields)


def bare(name, **fields):
    return obj(f"layers.{name}", **fields)


def window(rank, taps, **fields):
    given = {"kernelSize": taps, "stride": [1] * rank, "padding": [0] * rank, "dilation": [1] * rank}
    return given | {"convolutionMode": "Truncate"} | fields


def affine(take, x, nin=3, nout=2):
    return x @ take(nin, nout, order="F") + take(nout)


def dense(take, x):
    return affine(take, x).tanh()


def conv(take, x, function, *shape, **options):
    b = take(2)
    return function(x, take(*shape), b, **options).tanh()


def lstm(take, x, peepholes=0, backwards=False):
    w, rw, b = take(3, 8, order="F"), take(2, 8 + peepholes, order="F"), take(8)
    h = c = x.new_zeros(2, 2)
    ys, peep = {}, rw[:, 8:].T if peepholes else [0] * 3
    for t in range(6)[:: -1 if backwards else 1]:
        a, f, o, i = (x[:, :, t] @ w + h @ rw[:, :8] + b).chunk(4, 1)
        c = (f + peep[0] * c).sigmoid() * c + (i + peep[2] * c).sigmoid() * a.tanh()
        h = (o + peep[1] * c).sigmoid() * c.tanh()
        h, c = (v * torch.tensor(MASK[:, t, None]) for v in (h, c))
        ys[t] = h
    return torch.stack([ys[t] for t in range(6)], 2)


def normed_rnn(take, x):
    w, rw, b, g = take(3, 4, order="F"), take(4, 4, order="F"), take(4), take(8)
    h, ys = x.new_zeros(2, 4), []
    for t in range(6):
        a, r = (F.layer_norm(v, (4,), eps=1e-300) for v in (x[:, :, t] @ w, h @ rw))
        ys.append(h := (g[:4] * a + b + g[4:] * r).tanh())
    return torch.stack(ys, 2)


def normed_dense(take, x):
    z, b = x @ take(3, 4, order="F"), take(4)
    return (F.layer_norm(z, (4,), eps=0) * take(4) + b).tanh()


def batch_norm(take, x, locked=False):
    gamma, beta = (torch.full((3,), value, dtype=x.dtype) if locked else take(3) for value in (2, 0.5))
    mean, spread = take(3), take(3)
    return F.batch_norm(x, mean, spread if locked else 10 ** (2 * spread), gamma, beta, eps=5.0)


def depthwise(take, x):
    b, w = take(6), take(3, 2, 3, 2)
    parts = [F.conv2d(x[:, c, None], w[None, None, :, :, c, j]) for c in range(3) for j in range(2)]
    return (torch.cat(parts, 1) + b[:, None, None]).tanh()


def separable(take, x):
    b, w = take(2), take(2, 3, 3, 2)
    parts = [F.conv2d(x[:, c, None], w[None, None, j, c]) for c in range(3) for j in range(2)]
    return F.conv2d(torch.cat(parts, 1), take(2, 6, 1, 1), b).tanh()


def deconvolution_3d(take, x):
    b = take(2)
    return F.conv_transpose3d(x, take(2, 3, 1, 2, 3).permute(4, 3, 0, 1, 2), b).tanh()


def variational(take, x):
    mean = affine(take, affine(take, x, 3, 4).tanh(), 4, 2)
    take(4 * 2 + 2 + 2 * 5 + 5 + 5 * 4 + 4)
    return mean


def with_more(oracle, count):
    return lambda take, x: (oracle(take, x), take(count))[0]


def one_class(take, x):
    w, v, _ = take(4), take(3, 4, order="F"), take(1)
    return (x @ v).tanh() @ w


def yolo(take, x):
    sizes = x[:, 2:4].exp() * torch.tensor([2.0, 3.0])[:, None, None]
    return torch.cat([x[:, :2].sigmoid(), sizes, x[:, 4:5].sigmoid(), x[:, 5:].softmax(1)], 1)


def of_x(function):
    return lambda take, x: function(x)


LSTM = layer("LSTM", gateActivationFn=act("Sigmoid"))
MSE = {"lossFn": loss("MSE")}
BOXES = {"dataBuffer": [9, 2, 3], "shapeField": [1, 2], "strideField": [1, 1], "offsetField": 1}
PARTS = [
    obj("layers.variational.GaussianReconstructionDistribution", **TANH),
    obj("layers.variational.LossFunctionWrapper", **TANH, lossFunction=loss("L1")),
]
COMPOSITE = obj(
    "layers.variational.CompositeReconstructionDistribution",
    distributionSizes=[1, 2],
    reconstructionDistributions=PARTS,
)
LAYERS = [
    (layer("DenseLayer"), VECTOR, dense),
    (layer("DenseLayer", nout=4, hasLayerNorm=True), VECTOR, normed_dense),
    (bare("ActivationLayer", **TANH), VECTOR, of_x(torch.tanh)),
    (bare("DropoutLayer", idropout=obj("dropout.Dropout", p=0.8), **TANH), VECTOR, of_x(torch.clone)),
    (layer("misc.ElementWiseMultiplicationLayer", nout=3), VECTOR, lambda take, x: (x * take(3) + take(3)).tanh()),
    (layer("EmbeddingLayer", nin=5), "index", lambda take, x: (take(5, 2, order="F")[x[:, 0].long()] + take(2)).tanh()),
    (
        layer("EmbeddingSequenceLayer", nin=5),
        "indices",
        lambda take, x: take(5, 2, order="F")[x[:, 0].long()].tanh().mT,
    ),
    (
        layer("PReLULayer", inputShape=IMAGE, sharedAxes=[2]),
        IMAGE,
        lambda take, x: torch.where(x > 0, x, take(3, 1, 4, order="F") * x),
    ),
    (
        layer("PReLULayer", inputShape=SEQUENCE),
        SEQUENCE,
        lambda take, x: torch.where(x > 0, x, take(3, 6, order="F") * x),
    ),
    (bare("misc.RepeatVector", n=4), VECTOR, of_x(lambda x: x[..., None].repeat(1, 1, 4))),
    (bare("util.MaskLayer"), "masked", of_x(lambda x: x * torch.tensor(MASK[:, None]))),
    (layer("BatchNormalization", eps=5.0, useLogStd=True), IMAGE, batch_norm),
    (
        layer("BatchNormalization", eps=5.0, lockGammaBeta=True, gamma=2, beta=0.5),
        VECTOR,
        lambda take, x: batch_norm(take, x, True),
    ),
    (
        bare("LocalResponseNormalization", n=3.0, k=2.0, alpha=0.1, beta=0.6),
        IMAGE,
        of_x(lambda x: F.local_response_norm(x, 3, 0.3, 0.6, 2)),
    ),
    (
        layer("ConvolutionLayer", **window(2, [3, 2], stride=[2, 1], padding=[1, 0])),
        IMAGE,
        lambda take, x: conv(take, x, F.conv2d, 2, 3, 3, 2, stride=(2, 1), padding=(1, 0)),
    ),
    (
        layer("Convolution2D", **window(2, [2, 2], convolutionMode="Same")),
        IMAGE,
        lambda take, x: conv(take, F.pad(x, (0, 1, 0, 1)), F.conv2d, 2, 3, 2, 2),
    ),
    (
        layer("Convolution1DLayer", **window(2, [3, 1], convolutionMode="Causal")),
        SEQUENCE,
        lambda take, x: conv(take, F.pad(x, (2, 0)), F.conv1d, 2, 3, 3),
    ),
    (
        layer("Convolution3D", **window(3, [2, 3, 1], convolutionMode="Strict")),
        VOLUME,
        lambda take, x: conv(take, x, F.conv3d, 2, 3, 2, 3, 1),
    ),
    (
        layer("Deconvolution2D", **window(2, [5, 2], stride=[2, 2], convolutionMode="Same")),
        IMAGE,
        lambda take, x: conv(take, x, F.conv_transpose2d, 3, 2, 5, 2, stride=2)[:, :, 1:13],
    ),
    (layer("Deconvolution3D", **window(3, [2, 3, 1])), VOLUME, deconvolution_3d),
    (layer("DepthwiseConvolution2D", depthMultiplier=2, **window(2, [3, 2])), IMAGE, depthwise),
    (layer("SeparableConvolution2D", depthMultiplier=2, **window(2, [3, 2])), IMAGE, separable),
    (
        bare("SubsamplingLayer", poolingType="AVG", **window(2, [3, 3], padding=[1, 1])),
        IMAGE,
        of_x(lambda x: F.avg_pool2d(x, 3, 1, 1)),
    ),
    (
        bare("Pooling2D", poolingType="PNORM", pnorm=2, **window(2, [2, 2])),
        IMAGE,
        of_x(lambda x: F.lp_pool2d(x, 2, 2, 1)),
    ),
    *[
        (bare(name, poolingType="MAX", **window(2, [2, 1])), SEQUENCE, of_x(lambda x: F.max_pool1d(x, 2, 1)))
        for name in ("Subsampling1DLayer", "Pooling1D")
    ],
    (
        bare("Subsampling3DLayer", poolingType="AVG", **window(3, [3] * 3, convolutionMode="Same")),
        VOLUME,
        of_x(lambda x: F.avg_pool3d(x, 3, 1, 1, count_include_pad=False)),
    ),
    (
        bare("GlobalPoolingLayer", poolingType="SUM", poolingDimensions=[2], collapseDimensions=False),
        SEQUENCE,
        of_x(lambda x: x.sum(2, True)),
    ),
    (bare("Upsampling1D", size=[2, 2]), SEQUENCE, of_x(lambda x: x.repeat_interleave(2, 2))),
    (bare("Upsampling2D", size=[2, 3]), IMAGE, of_x(lambda x: F.interpolate(x, scale_factor=(2, 3)))),
    (bare("Upsampling3D", size=[2, 1, 3]), VOLUME, of_x(lambda x: F.interpolate(x, scale_factor=(2, 1, 3)))),
    (bare("ZeroPadding1DLayer", padding=[1, 2]), SEQUENCE, of_x(lambda x: F.pad(x, (1, 2)))),
    (bare("ZeroPaddingLayer", padding=[1, 2, 3, 0]), IMAGE, of_x(lambda x: F.pad(x, (3, 0, 1, 2)))),
    (bare("ZeroPadding3DLayer", padding=[1, 2, 3, 0, 0, 1]), VOLUME, of_x(lambda x: F.pad(x, (0, 1, 3, 0, 1, 2)))),
    (bare("convolutional.Cropping1D", cropping=[1, 2]), SEQUENCE, of_x(lambda x: x[:, :, 1:4])),
    (bare("convolutional.Cropping2D", cropping=[1, 2, 3, 0]), IMAGE, of_x(lambda x: x[:, :, 1:4, 3:])),
    (bare("convolutional.Cropping3D", cropping=[1, 2, 3, 0, 0, 1]), VOLUME, of_x(lambda x: x[:, :, 1:2, 3:, :4])),
    (
        bare("SpaceToDepthLayer", blockSize=2, dataFormat="NCHW"),
        IMAGE,
        of_x(lambda x: torch.cat([x[:, :, i::2, j::2] for i in (0, 1) for j in (0, 1)], 1)),
    ),
    (
        bare("SpaceToBatchLayer", blocks=[2, 1], padding=[[0, 0], [1, 0]]),
        IMAGE,
        of_x(lambda x: F.pad(torch.cat([x[:, :, ::2], x[:, :, 1::2]]), (1, 0))),
    ),
    (LSTM, "masked", lstm),
    (layer("GravesLSTM"), "masked", lambda take, x: lstm(take, x, 3)),
    (layer("GravesBidirectionalLSTM"), "masked", lambda take, x: lstm(take, x, 3) + lstm(take, x, 3, True)),
    (layer("recurrent.SimpleRnn", nout=4, hasLayerNorm=True), SEQUENCE, normed_rnn),
    (
        bare("recurrent.Bidirectional", fwd=LSTM, bwd=LSTM, mode="MUL"),
        "masked",
        lambda take, x: lstm(take, x) * lstm(take, x, 0, True),
    ),
    (bare("recurrent.LastTimeStep", underlying=LSTM), "masked", lambda take, x: lstm(take, x)[[0, 1], :, [4, 5]]),
    (bare("util.MaskZeroLayer", underlying=LSTM, maskingValue=7.0), "marked", lstm),
    (bare("recurrent.TimeDistributed", underlying=layer("DenseLayer")), SEQUENCE, lambda take, x: dense(take, x.mT).mT),
    (bare("misc.FrozenLayer", layer=layer("DenseLayer")), VECTOR, dense),
    (bare("misc.FrozenLayerWithBackprop", underlying=layer("DenseLayer")), VECTOR, dense),
    (layer("OutputLayer", hasBias=False, **MSE), VECTOR, lambda take, x: (x @ take(3, 2, order="F")).tanh()),
    (layer("RnnOutputLayer", **MSE), SEQUENCE, lambda take, x: dense(take, x.mT).mT),
    *[
        (bare(name, activationFn=act("Softmax"), lossFn=loss("MCXENT")), shape, of_x(lambda x: x.softmax(1)))
        for name, shape in {
            "LossLayer": VECTOR,
            "RnnLossLayer": SEQUENCE,
            "CnnLossLayer": IMAGE,
            "Cnn3DLossLayer": VOLUME,
        }.items()
    ],
    (layer("CenterLossOutputLayer", **MSE, **{"lambda": 0.1}), VECTOR, with_more(dense, 6)),
    (obj("ocnn.OCNNOutputLayer", nin=3, hiddenSize=4, **TANH), VECTOR, one_class),
    (bare("objdetect.Yolo2OutputLayer", boundingBoxes=BOXES, lossPositionScale=loss("L2")), (7, 2, 2), yolo),
    (layer("AutoEncoder", lossFunction="RECONSTRUCTION_CROSSENTROPY"), VECTOR, with_more(dense, 3)),
    (
        layer(
            "variational.VariationalAutoencoder",
            encoderLayerSizes=[4],
            decoderLayerSizes=[5],
            outputDistribution=COMPOSITE,
        ),
        VECTOR,
        variational,
    ),
]


def vertex(name, **fields):
    return obj(f"graph.{name}Vertex", **fields)


def before(name, **fields):
    return vertex("Preprocessor", preProcessor=obj(f"preprocessor.{name}PreProcessor", **fields))


SIZES = {"numChannels": 3, "inputHeight": 6, "inputWidth": 4}
TO_FRAMES = obj("preprocessor.RnnToCnnPreProcessor", numChannels=1, inputHeight=3, inputWidth=1)
FRAMES = [TO_FRAMES, {**TO_FRAMES, "@class": TO_FRAMES["@class"].replace("RnnToCnn", "CnnToRnn")}]
ROWS = [obj(f"preprocessor.{name}PreProcessor") for name in ("RnnToFeedForward", "FeedForwardToRnn")]
VERTICES = [
    (vertex("Merge"), [SEQUENCE] * 2, lambda a, b: torch.cat([a, b], 1)),
    (vertex("Merge", mergeAxis=2), [SEQUENCE] * 2, lambda a, b: torch.cat([a, b], 2)),
    (vertex("ElementWise", op="Subtract"), [IMAGE] * 2, torch.sub),
    (vertex("Subset", **{"from": 1, "to": 2}), [SEQUENCE], lambda x: x[:, 1:]),
    (vertex("Stack"), [VECTOR] * 2, lambda a, b: torch.cat([a, b])),
    (vertex("Unstack", stackSize=2, **{"from": 1}), [VECTOR], lambda x: x[1:]),
    (vertex("Scale", scaleFactor=3.0), [VECTOR], lambda x: 3 * x),
    (vertex("Frozen", underlying=vertex("Shift", shiftFactor=3.0)), [VECTOR], lambda x: x + 3),
    (vertex("Reshape", newShape=[-1, 2, 9], reshapeOrder="c"), [SEQUENCE], lambda x: x.reshape(-1, 2, 9)),
    (vertex("L2Normalize", dimension=[1]), [SEQUENCE], F.normalize),
    (vertex("L2"), [VECTOR] * 2, lambda a, b: (a - b).norm(dim=1, keepdim=True)),
    (vertex("PoolHelper"), [IMAGE], lambda x: x[:, :, 1:, 1:]),
    (vertex("LastTimeStep", maskArrayInputName="x0"), [SEQUENCE], lambda x: x[:, :, -1]),
    (vertex("ReverseTimeSeries"), [SEQUENCE], lambda x: x.flip(2)),
    (vertex("DuplicateToTimeSeries", inputName="x1"), [VECTOR, SEQUENCE], lambda a, b: a[..., None].repeat(1, 1, 6)),
    (before("CnnToFeedForward", **SIZES), [IMAGE], lambda x: x.flatten(1)),
    (before("FeedForwardToCnn", **SIZES), [(72,)], lambda x: x.reshape(2, *IMAGE)),
    (before("Cnn3DToFeedForward", **SIZES, inputDepth=2, ncdhw=True), [(3, 2, 6, 4)], lambda x: x.flatten(1)),
    (before("FeedForwardToCnn3D", **SIZES, inputDepth=2, isNCDHW=True), [(144,)], lambda x: x.reshape(2, 3, 2, 6, 4)),
    (before("RnnToFeedForward"), [SEQUENCE], lambda x: x.permute(2, 0, 1).flatten(0, 1)),
    (vertex("Preprocessor", preProcessor=TO_FRAMES), [SEQUENCE], lambda x: x.permute(2, 0, 1).reshape(12, 1, 3, 1)),
    (before("ComposableInput", inputPreProcessors=FRAMES + ROWS), [SEQUENCE], torch.clone),
]


def named(cases):
    return pytest.mark.parametrize(
        ("config", "shape", "oracle"), cases, ids=[c[0]["@class"].rpartition(".")[2] for c in cases]
    )


@named(LAYERS)
def test_a_layer(config, shape, oracle, tmp_path):
    rng, flat = np.random.default_rng(0), []

    def take(*shape, order="C"):
        """The next parameter of the flat vector."""
        flat.append(rng.normal(0, 0.5, math.prod(shape)))
        return torch.tensor(flat[-1].reshape(shape, order=order).copy())

    if shape in ("index", "indices"):
        x = rng.integers(5, size=(2, 1) if shape == "index" else (2, 1, 6)).astype(float)
    else:
        x = rng.standard_normal((2, *(SEQUENCE if isinstance(shape, str) else shape)))
    x = np.where(MASK[:, None], x, 7) if shape == "marked" else x
    expected = oracle(take, torch.tensor(x))
    path, mask = (
        write(tmp_path / "model", chain(config), np.concatenate([[], *flat])),
        MASK if shape == "masked" else None,
    )
    told = flat and not (config["@class"].endswith("BatchNormalization") and x.ndim > 2)
    net = dl4j.load(path) if told else dl4j.load(path, input_shape=x.shape[1:], dtype="float64")
    assert_close(net.output(x, mask=mask), expected, np.float64)
    hotloop.save(tmp_path / "ours", net)
    assert np.array_equal(hotloop.load(tmp_path / "ours")[0].output(x, mask=mask), net.output(x, mask=mask))


@named(VERTICES)
def test_a_vertex(config, shape, oracle, tmp_path):
    rng, names = np.random.default_rng(0), [f"x{i}" for i in range(len(shape))]
    xs, read = [rng.standard_normal((2, *s)) for s in shape], names[: 1 if "inputName" in config else None]
    path = write(tmp_path / "model", graph(names, ["v"], v=(config, *read)))
    net = dl4j.load(path, input_shape=dict(zip(names, shape, strict=True)), dtype="float64")
    assert_close(net.output(xs), oracle(*map(torch.tensor, xs)), np.float64)


def test_the_tables_above_have_every_class():
    def kinds(cases, suffix):
        found = (entry.kind for case in cases for entry in dl4j.entries.all_tagged(case[0]))
        return {kind.removesuffix(suffix) for kind in found}

    assert {*layers.KINDS, *layers.WRAPPERS} - kinds(LAYERS, "layer") == {"elementwisemult"}  # an old tag
    assert set(vertices.KINDS) <= kinds(VERTICES, "vertex")
    assert set(vertices._PREPROCESSORS) <= kinds(VERTICES, "preprocessor")


def test_channels_last_and_time_second(tmp_path):
    rng, last = np.random.default_rng(0), {"cnn2dDataFormat": "NHWC"}
    flatten = obj(
        "preprocessor.CnnToFeedForwardPreProcessor", numChannels=4, inputHeight=2, inputWidth=5, format="NHWC"
    )
    config = graph(
        ["image", "series"], ["dense", "rnn"],
        conv=(layer_vertex(layer("ConvolutionLayer", **window(2, [1, 1]), **last)), "image"),
        twice=(vertex("Merge", mergeAxis=3), "conv", "conv"),
        dense=(layer_vertex(layer("DenseLayer", nin=40), flatten), "twice"),
        rnn=(layer_vertex(layer("RnnOutputLayer", rnnDataFormat="NWC", **MSE)), "series"),
    )  # fmt: skip
    flat, image, series = rng.standard_normal(98), rng.standard_normal((2, 2, 5, 3)), rng.standard_normal((2, 6, 3))
    outputs = dl4j.load(write(tmp_path / "model", config, flat)).output([image, series])
    conv, rnn, dense = np.split(flat, [8, 16])  # both readers of the inputs come first
    pixels = np.tile(np.tanh(image @ conv[2:].reshape(2, 3).T + conv[:2]), 2).reshape(2, 40)
    assert_close(outputs[0], np.tanh(pixels @ dense[:80].reshape(2, 40).T + dense[80:]), np.float64)
    assert_close(outputs[1], np.tanh(series @ rnn[:6].reshape(2, 3).T + rnn[6:]), np.float64)


ACTIVATIONS = "Cube ELU HardSigmoid HardTanH Identity Mish RationalTanh RectifiedTanh ReLU ReLU6 SELU Sigmoid Softmax"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        *((act(name), name.lower()) for name in [*ACTIVATIONS.split(), "SoftPlus", "SoftSign", "Swish", "TanH"]),
        ({"HardTanh": {}}, "hardtanh"),
        ("leakyrelu", "leakyrelu"),
        (act("LReLU", alpha=0.2), L.activations.LeakyReLU(0.2)),
        (act("ELU", alpha=0.2), L.activations.ELU(0.2)),
        (act("ReLU", max=6.0, threshold=None, negativeSlope=0.1), L.activations.ReLU(6, 0, 0.1)),
        (act("ThresholdedReLU", theta=2.0), L.activations.ThresholdedReLU(2)),
        (act("GELU", precise=False), "gelu_sigmoid"),
    ],
    ids=str,
)
def test_activations(config, expected):
    assert functions.activation(dl4j.entries.Entry({"activationFn": config})) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, name.lower())
            for name in [
                "L1",
                "L2",
                "MSE",
                "MAE",
                "MAPE",
                "MSLE",
                "MCXENT",
                "Hinge",
                "Poisson",
                "Wasserstein",
                "MultiLabel",
                "FMeasure",
            ]
        ),
        ("BinaryXENT", "xent"),
        ("KLD", "kl_divergence"),
        ("SquaredHinge", "squared_hinge"),
        ("CosineProximity", "cosine_proximity"),
        ("SparseMCXENT", "sparse_mcxent"),
        ("MixtureDensity", "mixture_density"),
        ("NegativeLogLikelihood", "negativeloglikelihood"),
    ],
)
def test_losses(name, expected, tmp_path):
    path = write(tmp_path / "model", chain(layer("OutputLayer", lossFn=loss(name))), np.zeros(8))
    assert dl4j.load(path).layers[0].loss == expected
