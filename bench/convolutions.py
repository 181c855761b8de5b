"""Convolutions of real networks, beside PyTorch and, for inference, ONNX Runtime."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from races import Race, Shape, autograd, normal

import hotloop
from hotloop import kernels

PASSES = "forward", "input gradient", "weight gradient"


def _operands(x_shape: Shape, filters: int, size: int | Shape, dtype: str, options: dict[str, Any]) -> tuple[Any, ...]:
    """x, w, dy and PyTorch's function. Unless it is given, the padding keeps the size."""
    rank = len(x_shape) - 2
    if "padding" not in options:
        options["padding"] = options.get("dilation", 1) * (size // 2)
    x = normal(*x_shape, dtype=dtype)
    w = normal(filters, x_shape[1] // options.get("groups", 1), *np.broadcast_to(size, rank), dtype=dtype)
    op = partial(getattr(F, f"conv{rank}d"), **options)
    return x, w, normal(*op(torch.from_numpy(x), torch.from_numpy(w)).shape, dtype=dtype), op


def conv(
    x_shape: Shape, filters: int, size: int | Shape, dtype: str = "float32", channels_first: bool = False,
    only: str | None = None, **options: Any,
) -> Race:  # fmt: skip
    """The forward pass and both gradients, or `only` one of `PASSES`."""
    x, w, dy, op = _operands(x_shape, filters, size, dtype, options)
    peers, flops = autograd(op, dy, x, w), 2 * dy.size * w[0].size
    if only is not None:
        peers = {
            name: _one_pass(op, only, *map(layout, map(torch.from_numpy, (dy, x, w))))
            for name, layout in (("torch", torch.Tensor.contiguous), ("torch-channels-last", torch.clone))
        }
    if channels_first:
        x, w, dy = map(np.ascontiguousarray, (x, w, dy))
    needs = only in (None, PASSES[1]), only in (None, PASSES[2]), False

    def ours() -> Sequence[Any]:
        results = [kernels.conv(x, w, **options)] if only in (None, PASSES[0]) else []
        gradients = kernels.conv_backward(dy, x, w, needs=needs, **options) if any(needs) else ()
        return [*results, *(gradient for gradient in gradients if gradient is not None)]

    return Race({"hotloop": ours, **peers}, flops=flops * (1 if only else 3), dtype=dtype)


def _one_pass(op: Callable[..., Any], only: str, dy: Any, x: Any, w: Any) -> Callable[[], Sequence[Any]]:
    if only == PASSES[0]:
        return lambda: [op(x, w)]
    leaf = (x if only == PASSES[1] else w).requires_grad_()
    return partial(torch.autograd.grad, op(x, w), leaf, dy, retain_graph=True)


def transposed(x_shape: Shape, filters: int, size: int, **options: int) -> Race:
    x, w, op = normal(*x_shape), normal(x_shape[1], filters, size, size), partial(F.conv_transpose2d, **options)
    dy = normal(*op(torch.from_numpy(x), torch.from_numpy(w)).shape)

    def ours() -> Sequence[Any]:
        gradients = kernels.conv_transpose_backward(dy, x, w, needs=(True, True, False), **options)
        return kernels.conv_transpose(x, w, **options), *gradients[:2]

    return Race({"hotloop": ours, **autograd(op, dy, x, w)}, flops=6 * x.size * w[0].size)


def inference(side: int, channels: int, filters: int, size: int, stride: int, groups: int = 1) -> Race:
    """One image. hotloop and ONNX Runtime pack their weights beforehand; the latter takes channels-first arrays."""
    x, w, dy, op = _operands(
        (1, channels, side, side), filters, size, "float32", options := {"stride": stride, "groups": groups}
    )
    node = onnx.helper.make_node("Conv", ["x", "w"], ["y"], strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
    ends = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, a.shape)] for name, a in (("x", x), ("y", dy))
    )
    graph = onnx.helper.make_graph([node], "conv", *ends, [onnx.numpy_helper.from_array(w, "w")])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = hotloop.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    packed, feed, tensors = kernels.pack(w), {"x": np.ascontiguousarray(x)}, (torch.tensor(x), torch.tensor(w))
    contenders = {
        "hotloop": lambda: [kernels.conv(x, packed, **options)],
        "torch-channels-last": lambda: [op(*tensors)],
        "onnxruntime": lambda: session.run(None, feed),
    }
    return Race(contenders, flops=2 * dy.size * w[0].size)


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
_LAYERS = {
    **{f"ResNet-50 {n}, {c}>{k}, {r}x{r}/{s}": (n, c, k, r, s, 1) for n, c, k, r, s in _RESNET_50},
    **{f"MobileNet {n}, {c}, {r}x{r}/{s}": (n, c, c, r, s, c) for n, c, r, s in _MOBILENET},
}

CONVOLUTIONS: dict[str, Callable[..., Race]] = {
    **{
        f"conv DeepBench {n} x {w}x{h}, {c}>{k}, {fw}x{fh}/{s}": partial(
            conv, (n, c, h, w), k, (fh, fw), padding=p, stride=s
        )
        for n, w, h, c, k, fw, fh, p, s in _DEEPBENCH
    },
    **{
        f"conv {name}": partial(conv, (8, c, n, n), k, r, stride=s, groups=g)
        for name, (n, c, k, r, s, g) in _LAYERS.items()
    },
    "conv ResNet-50 56, 64>64, channels-first": partial(conv, (8, 64, 56, 56), 64, 3, channels_first=True),
    "conv ResNet-50 56, 64>64, float64": partial(conv, (8, 64, 56, 56), 64, 3, "float64"),
    "conv ResNet-50 14, 1024>256, float64": partial(conv, (8, 1024, 14, 14), 256, 1, "float64"),
    "conv MobileNet 56, 128, channels-first": partial(conv, (8, 128, 56, 56), 128, 3, channels_first=True, groups=128),
    "conv ResNeXt 28, 32 groups of 8": partial(conv, (8, 256, 28, 28), 256, 3, groups=32),
    "conv Inception 35, 48>64, 5x5": partial(conv, (8, 48, 35, 35), 64, 5),
    "conv WaveNet, dilation 1": partial(conv, (4, 64, 4000), 128, 3),
    "conv WaveNet, dilation 16": partial(conv, (4, 64, 4000), 128, 3, dilation=16),
    "conv 3-D U-Net": partial(conv, (1, 32, 24, 40, 40), 32, 3),
    "conv one image 56, 256>256": partial(conv, (1, 256, 56, 56), 256, 3),
    "conv one image 56, 256, depthwise": partial(conv, (1, 256, 56, 56), 256, 3, groups=256),
}
CASES: dict[str, Callable[[], Race]] = {
    **CONVOLUTIONS,
    "transposed DCGAN 16, 128>64, 4x4/2": partial(transposed, (16, 128, 16, 16), 64, 4, stride=2, padding=1),
    "transposed DCGAN 32, 64>3, 4x4/2": partial(transposed, (16, 64, 32, 32), 3, 4, stride=2, padding=1),
    **{f"inference {name}": partial(inference, *layer) for name, layer in _LAYERS.items()},
}
BY_PASS = {f"{name}: {only}": partial(case, only=only) for name, case in CONVOLUTIONS.items() for only in PASSES}
