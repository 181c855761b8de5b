"""Deeplearning4j's layers that wrap no other, by the names of their configurations in lower case."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hotloop import layers as L
from hotloop.layers.core.formats import Formats
from hotloop.layers.core.shapes import Dims

from . import entries, settings
from .entries import Entry
from .functions import activation, as_count, loss, reconstruction, with_correction


class Place(NamedTuple):
    """What the maker of a layer or a vertex knows of its place in the network."""

    shape: Dims  # of its first input, in our order
    formats: Formats
    conf: Entry

    def axes(self, theirs: Any) -> list[int] | None:
        """Our numbers for these of Deeplearning4j's axes of the input, or None if there are none."""
        return [self.formats.inward_axis(axis, len(self.shape) + 1) for axis in theirs] if theirs else None


class Kind(NamedTuple):
    """How to make one class of layer, and what it tells about the shape of its input."""

    make: Callable[[Entry, Place], Any]
    rank: int | None = None  # of the examples that it takes, if that is fixed
    keeps_features: bool = False  # whether a later layer's number of inputs is also its own


def _dense(e: Entry, has_bias: bool = True) -> dict[str, Any]:
    return {"n_out": e.get("nout"), "activation": activation(e), "has_bias": e.get("hasBias", has_bias)}


def _window(e: Entry, rank: int) -> dict[str, Any]:
    fields = {"kernel_size": "kernelSize", "stride": "stride", "dilation": "dilation", "padding": "padding"}
    options = {name: value[:rank] for name, value in e.options(**fields).items()}
    modes: Any = {
        "Truncate": {},
        "Strict": {"strict": True},
        "Same": {"padding": "same"},
        "Causal": {"padding": "causal"},
    }
    if (mode := e.get("convolutionMode", "Truncate")) not in modes:
        raise ValueError(f"hotloop cannot map the convolutionMode {mode}")
    return options | modes[mode]


def _convolution(kind: Any, rank: int) -> Kind:
    def make(e: Entry, _: Place) -> Any:
        options = _dense(e) | _window(e, rank) | e.options(depth_multiplier="depthMultiplier")
        if kind is L.DepthwiseConvolution2DLayer:
            del options["n_out"]
        if kind in (L.Deconvolution2DLayer, L.Deconvolution3DLayer) and options.get("padding") == "same":
            dilations = e.shape("dilation")[:rank] if "dilation" in e else [1] * rank
            axes = zip(e.shape("kernelSize")[:rank], dilations, e.shape("stride")[:rank], strict=True)
            if any(stride > (taps - 1) * dilation + 2 for taps, dilation, stride in axes):
                raise ValueError(f"hotloop cannot map a {e.name} in Same mode whose stride far exceeds its kernel")
        return kind(**options)

    return Kind(make, rank + 1)


def _pooling(e: Entry) -> dict[str, Any]:
    pooling = e.get("poolingType", "MAX").lower()
    return {"pooling": pooling} | (e.options(pnorm="pnorm") if pooling == "pnorm" else {})


def _subsampling(kind: Any, rank: int) -> Kind:
    def make(e: Entry, _: Place) -> Any:
        padded = rank < 3 and e.get("avgPoolIncludePadInDivisor", True)
        layer = kind(**_pooling(e), **_window(e, rank), count_include_pad=padded)
        return with_correction("causal pooling", layer) if layer.padding == "causal" else layer

    return Kind(make, rank + 1, True)


def _resizing(kind: Any, rank: int, field: str) -> Kind:
    def make(e: Entry, _: Place) -> Any:
        value = e.get(field)
        return kind(value[:rank] if field == "size" and isinstance(value, list) else value)

    return Kind(make, rank + 1, True)


def _lstm(kind: Any) -> Kind:
    def make(e: Entry, _: Place) -> Any:
        options = {"activation": activation(e), "gate_activation": activation(e, "gateActivationFn"), "masked": "reset"}
        return kind(e.get("nout"), **options, **e.options(forget_gate_bias_init="forgetGateBiasInit"))

    return Kind(make, 2)


def _loss(kind: Any, rank: int) -> Kind:
    return Kind(lambda e, _: kind(activation=activation(e, default="identity"), **loss(e)), rank)


def _batch_norm(e: Entry, place: Place) -> Any:
    variables = place.conf.get("variables", [])
    logarithms = "log10stdev" in variables or ("var" not in variables and e.get("useLogStd", False))
    options = e.options(decay="decay", eps="eps", gamma="gamma", beta="beta", lock_gamma_beta="lockGammaBeta")
    options |= {} if e.get("minibatch", True) else {"decay": 0.0}
    layer = L.BatchNormalization(**options, use_log_std=logarithms)
    if layer.lock_gamma_beta and (layer.gamma == 1) != (layer.beta == 0):
        return with_correction("a locked batch norm that sets only one of gamma and beta", layer)
    return layer


def _autoencoder(e: Entry, _: Place) -> Any:
    options = e.options(corruption_level="corruptionLevel", sparsity="sparsity", visible_bias_init="visibleBiasInit")
    return L.AutoEncoder(e.get("nout"), activation=activation(e), **loss(e, default="kl_divergence"), **options)


def _variational(e: Entry, _: Place) -> Any:
    return L.VariationalAutoencoder(
        e.get("nout"),
        activation=activation(e),
        pzx_activation=activation(e, "pzxActivationFn", "pzxActivationFunction", default="identity"),
        distribution=reconstruction(e.child("outputDistribution")),
        **e.options(encoder_sizes="encoderLayerSizes", decoder_sizes="decoderLayerSizes", num_samples="numSamples"),
    )


def _yolo(e: Entry, _: Place) -> Any:
    losses = {
        "position_loss": loss(e, "lossPositionScale", default="l2"),
        "class_loss": loss(e, "lossClassPredictions", default="l2"),
    }
    if any(given["loss_options"] for given in losses.values()):
        raise ValueError(f"hotloop cannot map weights in the losses of {e.name}")
    options = e.options(lambda_coord="lambdaCoord", lambda_no_obj="lambdaNoObj")
    priors = entries.array(e.get("boundingBoxes")).tolist()
    return L.Yolo2OutputLayer(priors, **options, **{name: given["loss"] for name, given in losses.items()})


def _global_pooling(e: Entry, place: Place) -> Any:
    axes, keep = place.axes(e.get("poolingDimensions", None)), not e.get("collapseDimensions", True)
    return L.GlobalPoolingLayer(**_pooling(e), axes=axes, keepdims=keep)


def _one_class(e: Entry, _: Place) -> Any:
    options = e.options(nu="nu", initial_r="initialRValue", window_size="windowSize")
    return L.OCNNOutputLayer(e.get("hiddenSize"), activation=activation(e, default="identity"), **options)


def _centre_loss(e: Entry, _: Place) -> Any:
    options = e.options(alpha="alpha", lambda_="lambda", gradient_check="gradientCheck")
    return L.CenterLossOutputLayer(**_dense(e), **loss(e), **options)


def _response_norm(e: Entry, _: Place) -> Any:
    return L.LocalResponseNormalization(n=as_count(e.get("n", 5)), **e.options(k="k", alpha="alpha", beta="beta"))


def _simple_rnn(e: Entry, _: Place) -> Any:
    return L.SimpleRnn(
        e.get("nout"), activation=activation(e), masked="reset", **e.options(has_layer_norm="hasLayerNorm")
    )


# The keys leave out a final "layer", which the tags of old files often lack.
KINDS = {
    "dense": Kind(lambda e, _: L.DenseLayer(**_dense(e), **e.options(has_layer_norm="hasLayerNorm")), 1),
    "activation": Kind(lambda e, _: L.ActivationLayer(activation(e)), None, True),
    "dropout": Kind(lambda e, place: L.DropoutLayer(settings.dropout(e, place.conf) or 0.0), None, True),
    **dict.fromkeys(
        ("elementwisemultiplication", "elementwisemult"),
        Kind(lambda e, _: L.ElementWiseMultiplicationLayer(activation=activation(e)), 1),
    ),
    "embedding": Kind(lambda e, _: L.EmbeddingLayer(e.get("nin"), **_dense(e)), 1),
    "embeddingsequence": Kind(lambda e, _: L.EmbeddingSequenceLayer(e.get("nin"), **_dense(e, False)), 1),
    "prelu": Kind(lambda e, place: L.PReLU(place.axes(e.get("sharedAxes", None)) or ()), None, True),
    "repeatvector": Kind(lambda e, _: L.RepeatVector(e.get("n", 1)), 1, True),
    "mask": Kind(lambda e, _: L.MaskLayer(), None, True),
    "batchnormalization": Kind(_batch_norm, None, True),
    "localresponsenormalization": Kind(_response_norm, 3, True),
    "convolution": _convolution(L.ConvolutionLayer, 2),
    "convolution2d": _convolution(L.ConvolutionLayer, 2),
    "convolution1d": _convolution(L.Convolution1DLayer, 1),
    "convolution3d": _convolution(L.Convolution3DLayer, 3),
    "deconvolution2d": _convolution(L.Deconvolution2DLayer, 2),
    "deconvolution3d": _convolution(L.Deconvolution3DLayer, 3),
    "depthwiseconvolution2d": _convolution(L.DepthwiseConvolution2DLayer, 2),
    "separableconvolution2d": _convolution(L.SeparableConvolution2DLayer, 2),
    **dict.fromkeys(("subsampling", "pooling2d"), _subsampling(L.SubsamplingLayer, 2)),
    **dict.fromkeys(("subsampling1d", "pooling1d"), _subsampling(L.Subsampling1DLayer, 1)),
    "subsampling3d": _subsampling(L.Subsampling3DLayer, 3),
    "globalpooling": Kind(_global_pooling),
    "upsampling1d": _resizing(L.Upsampling1D, 1, "size"),
    "upsampling2d": _resizing(L.Upsampling2D, 2, "size"),
    "upsampling3d": _resizing(L.Upsampling3D, 3, "size"),
    "zeropadding1d": _resizing(L.ZeroPadding1DLayer, 1, "padding"),
    "zeropadding": _resizing(L.ZeroPaddingLayer, 2, "padding"),
    "zeropadding3d": _resizing(L.ZeroPadding3DLayer, 3, "padding"),
    "cropping1d": _resizing(L.Cropping1DLayer, 1, "cropping"),
    "cropping2d": _resizing(L.Cropping2DLayer, 2, "cropping"),
    "cropping3d": _resizing(L.Cropping3DLayer, 3, "cropping"),
    "spacetodepth": Kind(lambda e, _: L.SpaceToDepth(e.get("blockSize")), 3),
    "spacetobatch": Kind(lambda e, _: L.SpaceToBatch(e.get("blocks"), e.get("padding", 0)), 3, True),
    "lstm": _lstm(L.LSTM),
    "graveslstm": _lstm(L.GravesLSTM),
    "gravesbidirectionallstm": _lstm(L.GravesBidirectionalLSTM),
    "simplernn": Kind(_simple_rnn, 2),
    "output": Kind(lambda e, _: L.OutputLayer(**_dense(e), **loss(e)), 1),
    "rnnoutput": Kind(lambda e, _: L.RnnOutputLayer(**_dense(e), **loss(e)), 2),
    "loss": _loss(L.LossLayer, 1),
    "rnnloss": _loss(L.RnnLossLayer, 2),
    "cnnloss": _loss(L.CnnLossLayer, 3),
    "cnn3dloss": _loss(L.Cnn3DLossLayer, 4),
    "centerlossoutput": Kind(_centre_loss, 1),
    "ocnnoutput": Kind(_one_class, 1),
    "yolo2output": Kind(_yolo, 3),
    "autoencoder": Kind(_autoencoder, 1),
    "variationalautoencoder": Kind(_variational, 1),
}
# A network's dropout is in every layer's configuration, but these do not apply it. A dropout layer has it as its rate.
WITHOUT_DROPOUT = (
    "activation", "batchnormalization", "cnn3dloss", "cnnloss", "cropping", "dropout", "embedding", "globalpooling",
    "localresponse", "loss", "mask", "pooling", "rnnloss", "subsampling", "variational", "yolo", "zeropadding",
)  # fmt: skip
WRAPPERS: dict[str, Callable[[Entry, L.Layer], L.Layer]] = {
    "bidirectional": lambda e, inner: L.BidirectionalLayer(inner, e.get("mode", "CONCAT").lower()),
    "lasttimestep": lambda e, inner: L.LastTimeStepLayer(inner),
    "maskzero": lambda e, inner: L.MaskZeroLayer(inner, e.get("maskingValue", 0.0)),
    "timedistributed": lambda e, inner: L.TimeDistributedLayer(inner),
    "frozen": lambda e, inner: L.FrozenLayer(inner),
    "frozenlayerwithbackprop": lambda e, inner: L.FrozenLayerWithBackprop(inner),
}


def key_of(e: Entry) -> str:
    return e.kind.removesuffix("layer")


def wrapped(e: Entry) -> Entry:
    return e.child("fwd", "underlying", "layer")
