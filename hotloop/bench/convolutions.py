"""Convolutions of real networks, beside PyTorch and, for inference, ONNX Runtime."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from hotloop import kernels
from hotloop.kernels import reference
from hotloop.kernels.core import checks, geometry
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.cpu.runtime import threads

from .comparing import Contender
from .races import Cases, F, Race, autograd, in_both_formats, in_torch, normal, onnx, onnxruntime, per_axis, torch

PASSES = "forward", "dx", "dw"


def conv(
    shape: Shape = (8, 64, 56, 56), filters: int = 64, kernel: Shape = (3,), stride: Shape = (1,),
    padding: Shape | str | None = None, dilation: Shape = (1,), groups: int = 1, dtype: str = "float32",
    channels_first: bool = False, only: str | None = None, bias: bool = False, activation: str | None = None,
    algorithm: str = "auto",
) -> Race:  # fmt: skip
    """A convolution and its gradients, or only one of forward, dx and dw.

    Kernel, stride, dilation and padding have one number, or one for each axis. The padding may also be same, valid or
    causal, and is half the window by default.
    """
    taps, strides, dilations = per_axis(shape, kernel=kernel, stride=stride, dilation=dilation)
    which = only is not None and checks.choice("only", only, PASSES)
    halves = tuple(step * (size // 2) for step, size in zip(dilations, taps, strict=True))
    pads = padding if isinstance(padding, str) else per_axis(shape, padding=padding or halves)[0]
    window: Any = {"stride": strides, "dilation": dilations, "groups": checks.integer("groups", groups, 1)}
    x, w = normal(*shape, dtype=dtype), normal(filters, shape[1] // groups, *taps, dtype=dtype)
    shifts, finish = [normal(filters, dtype=dtype)] * bias, in_torch(activation)
    options = window | {"padding": pads, "activation": activation}
    w *= w.dtype.type(w[0].size ** -0.5 if activation else 1)
    y = kernels.conv(x, w, *shifts, algorithm=algorithm, **options)
    axes = geometry.slides(shape[2:], taps, strides, pads, dilations)
    dy, even = normal(*y.shape, dtype=dtype), [min(axis.before, axis.after) for axis in axes]
    rest = [n - least for axis, least in zip(axes[::-1], even[::-1], strict=True) for n in (axis.before, axis.after)]

    def op(x: Any, *weights: Any) -> Any:
        return finish(
            getattr(F, f"conv{x.ndim - 2}d")(F.pad(x, rest) if any(rest) else x, *weights, padding=even, **window)
        )

    arrays = dy, x, w, *shifts
    peers = in_both_formats(partial(_one_pass, op, which), *arrays) if which else autograd(op, *arrays)
    if channels_first:
        x, w, dy, y = map(np.ascontiguousarray, (x, w, dy, y))
    forward, needs = only in (None, "forward"), (only in (None, "dx"), only in (None, "dw"), bias and not only)
    ours_only = options | {"bias": shifts[0] if bias else None, "algorithm": algorithm}

    def ours() -> Any:
        result = kernels.conv(x, w, **ours_only) if forward else None
        saved = None if activation is None else y
        return result, *(kernels.conv_backward(dy, x, w, y=saved, needs=needs, **ours_only) if any(needs) else ())

    oracle = partial(reference.conv, x, w, *shifts, **options) if forward else None
    passes, moved = 1 if only else 3, x.nbytes + w.nbytes + dy.nbytes
    return Race(ours, peers, passes * 2 * dy.size * w[0].size, passes * moved, dtype, oracle=oracle)


def _one_pass(op: Callable[..., Any], only: str, dy: Any, x: Any, w: Any, *bias: Any) -> Contender:
    if only == "forward":
        return lambda: [op(x, w, *bias)]
    leaf = (x if only == "dx" else w).requires_grad_()
    return partial(torch.autograd.grad, op(x, w, *bias), leaf, dy, retain_graph=True)


def transposed(
    shape: Shape = (16, 128, 16, 16), filters: int = 64, kernel: Shape = (4,), stride: Shape = (2,),
    padding: Shape = (1,), output_padding: Shape = (0,), dilation: Shape = (1,), groups: int = 1,
    dtype: str = "float32",
) -> Race:  # fmt: skip
    """A transposed convolution, and both gradients."""
    given = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
    taps, *sizes = per_axis(shape, kernel=kernel, **given)
    options: Any = dict(zip(given, sizes, strict=True), groups=groups)
    x, w = normal(*shape, dtype=dtype), normal(shape[1], filters // groups, *taps, dtype=dtype)
    dy = normal(*kernels.conv_transpose(x, w, **options).shape, dtype=dtype)

    def ours() -> Any:
        gradients = kernels.conv_transpose_backward(dy, x, w, needs=(True, True, False), **options)
        return kernels.conv_transpose(x, w, **options), *gradients

    peers = autograd(lambda x, w: getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, **options), dy, x, w)
    oracle = partial(reference.conv_transpose, x, w, **options)
    return Race(ours, peers, flops=6 * x.size * w[0].size, dtype=dtype, oracle=oracle)


def inference(
    side: int = 56, channels: int = 64, filters: int = 64, kernel: int = 3, stride: int = 1, groups: int = 1
) -> Race:
    """A convolution of one image. hotloop and ONNX Runtime pack their weights beforehand."""
    options: Any = {"stride": stride, "groups": checks.integer("groups", groups, 1), "padding": kernel // 2}
    x, w = normal(1, channels, side, side), normal(filters, channels // groups, kernel, kernel)
    y, packed = kernels.conv(x, w, **options), kernels.pack(w)

    def with_onnx() -> Contender:
        make, settings = onnx.helper, onnxruntime.SessionOptions()
        node = make.make_node("Conv", ["x", "w"], ["y"], strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)
        ends = (
            [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, a.shape)] for name, a in (("x", x), ("y", y))
        )
        graph = make.make_graph([node], "conv", *ends, [onnx.numpy_helper.from_array(w, "w")])
        model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8)
        settings.intra_op_num_threads = threads.get_num_threads()
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
        return partial(session.run, None, {"x": np.ascontiguousarray(x)})

    def with_torch() -> Contender:
        return partial(F.conv2d, torch.tensor(x), torch.tensor(w), **options)

    peers = {"torch-channels-last": with_torch, "onnxruntime": with_onnx}
    oracle = partial(reference.conv, x, w, **options)
    flops, moved = 2 * y.size * w[0].size, x.nbytes + w.nbytes + y.nbytes
    return Race(lambda: [kernels.conv(x, packed, **options)], peers, flops, moved, oracle=oracle)


# Baidu's DeepBench: batch, width, height, channels, filters, the filter's width and height, padding and stride.
_DEEPBENCH = [
    (4, 700, 161, 1, 32, 20, 5, 0, 2), (4, 341, 79, 32, 32, 10, 5, 0, 2), (16, 480, 48, 1, 16, 3, 3, 1, 1),
    (16, 120, 12, 32, 64, 3, 3, 1, 1), (8, 108, 108, 3, 64, 3, 3, 1, 2), (8, 54, 54, 64, 64, 3, 3, 1, 1),
    (8, 56, 56, 128, 256, 3, 3, 1, 1), (8, 14, 14, 512, 512, 3, 3, 1, 1), (16, 28, 28, 192, 32, 5, 5, 2, 1),
    (16, 7, 7, 832, 256, 1, 1, 0, 1),
]  # fmt: skip
# Version 1.5: the image's side, channels, filters, the filter's side and stride.
_RESNET_50 = [
    (224, 3, 64, 7, 2), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (56, 256, 64, 1, 1), (56, 128, 128, 3, 2),
    (28, 128, 128, 3, 1), (28, 512, 1024, 1, 2), (14, 256, 256, 3, 1), (14, 1024, 256, 1, 1), (7, 512, 512, 3, 1),
]  # fmt: skip
# Depthwise layers of versions 1 to 3: the image's side, channels, the filter's side and stride.
_MOBILENET = [
    (112, 32, 3, 1), (112, 64, 3, 2), (56, 128, 3, 1), (28, 256, 3, 1), (14, 512, 3, 1), (7, 1024, 3, 1),
    (112, 96, 3, 2), (56, 144, 3, 1), (14, 576, 3, 2), (28, 120, 5, 1),
]  # fmt: skip
_RESNET_LAYERS = {f"ResNet-50 {n}, {c}>{k}, {r}x{r}/{s}": (n, c, k, r, s, 1) for n, c, k, r, s in _RESNET_50}
_MOBILE_LAYERS = {f"MobileNet {n}, {c}, {r}x{r}/{s}": (n, c, c, r, s, c) for n, c, r, s in _MOBILENET}


def _trained(layers: Mapping[str, Shape]) -> Cases:
    return {name: partial(conv, (8, c, n, n), k, (r,), (s,), groups=g) for name, (n, c, k, r, s, g) in layers.items()}


_DENSE = _trained(_RESNET_LAYERS) | {
    f"DeepBench {n} x {w}x{h}, {c}>{k}, {fw}x{fh}/{s}": partial(conv, (n, c, h, w), k, (fh, fw), (s,), (p,))
    for n, w, h, c, k, fw, fh, p, s in _DEEPBENCH
}
GROUPS: dict[str, Cases] = {
    "3 x 3 convolution": {name: case for name, case in _DENSE.items() if name.endswith("3x3/1")},
    "Other dense convolution": {name: case for name, case in _DENSE.items() if not name.endswith("3x3/1")},
    "Depthwise convolution": _trained(_MOBILE_LAYERS),
    "Convolution in float64": {
        "ResNet-50 56, 64>64, float64": partial(conv, dtype="float64"),
        "ResNet-50 14, 1024>256, float64": partial(conv, (8, 1024, 14, 14), 256, (1,), dtype="float64"),
    },
    "1-D, 3-D, grouped and channels-first convolution": {
        "ResNet-50 56, 64>64, channels-first": partial(conv, channels_first=True),
        "MobileNet 56, 128, channels-first": partial(conv, (8, 128, 56, 56), 128, channels_first=True, groups=128),
        "ResNeXt 28, 32 groups of 8": partial(conv, (8, 256, 28, 28), 256, groups=32),
        "Inception 35, 48>64, 5x5": partial(conv, (8, 48, 35, 35), 64, (5,)),
        "WaveNet, dilation 1": partial(conv, (4, 64, 4000), 128),
        "WaveNet, dilation 16": partial(conv, (4, 64, 4000), 128, dilation=(16,)),
        "3-D U-Net": partial(conv, (1, 32, 24, 40, 40), 32),
        "one image 56, 256>256": partial(conv, (1, 256, 56, 56), 256),
        "one image 56, 256, depthwise": partial(conv, (1, 256, 56, 56), 256, groups=256),
    },
    "Transposed convolution": {
        "DCGAN 16, 128>64": partial(transposed),
        "DCGAN 32, 64>3": partial(transposed, (16, 64, 32, 32), 3),
    },
    "ResNet-50's layers, one image": {name: partial(inference, *layer) for name, layer in _RESNET_LAYERS.items()},
    "MobileNet's layers, one image": {name: partial(inference, *layer) for name, layer in _MOBILE_LAYERS.items()},
}
