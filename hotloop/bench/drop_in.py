"""PyTorch and JAX with our kernels, against the same frameworks without them."""

import copy
from functools import partial
from typing import Any

from hotloop import interop
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Shape

from . import sequences
from .comparing import Contender
from .networks import torch_step
from .races import Cases, F, Race, jax, jitted, normal, torch, transformers


def resnet(batch: int = 8, side: int = 224, train: bool = False, channels_last: bool = False) -> Race:
    """The pretrained microsoft/resnet-50, which is downloaded: inference, or a step of fine-tuning."""
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train(train)
    model, x = model.to(memory_format=memory_format), torch.from_numpy(normal(batch, 3, side, side))
    x, labels = x.contiguous(memory_format=memory_format), torch.arange(batch)

    def contender(module: Any) -> Contender:
        if not train:
            return torch.inference_mode()(lambda: module(x).logits)
        return torch_step(torch.optim.SGD(module.parameters(), 1e-6), lambda: F.cross_entropy(module(x).logits, labels))

    return Race(contender(interop.torch.accelerate(copy.deepcopy(model))), {"torch": partial(contender, model)})


def torch_packed(
    cell: str = "lstm", steps: int = 50, batch: int = 32, hidden: int = 256, shortest: float = 0.5
) -> Race:
    """An accelerated nn.LSTM or nn.GRU on a PackedSequence, and all gradients."""
    arrays = sequences.operands(checks.choice("cell", cell, ("lstm", "gru")), "float32", steps, batch, hidden)
    lengths = sequences.falling_lengths(steps, batch, shortest)
    make = partial(sequences.with_torch, cell, *arrays, lengths=lengths)
    return Race(make(change=interop.torch.accelerate), {"torch": make}, sequences.flops(cell, sum(lengths), hidden))


def jax_conv(shape: Shape = (8, 56, 56, 64), filters: int = 64, kernel: int = 3, stride: int = 1) -> Race:
    """A convolution of channels-last images and both gradients, under jit."""
    x, w = normal(*shape).copy(), normal(kernel, kernel, shape[-1], filters).copy()
    ours = partial(interop.jax.conv, stride=stride, padding="same", channels_last=True)
    dy, names = normal(*jax.eval_shape(ours, x, w).shape).copy(), ("NHWC", "HWIO", "NHWC")
    theirs = partial(
        jax.lax.conv_general_dilated, window_strides=(stride,) * 2, padding="SAME", dimension_numbers=names
    )
    return Race(jitted(ours, dy, x, w), {"jax": partial(jitted, theirs, dy, x, w)}, 6 * dy.size * w.size // filters)


def jax_scan(cell: str = "lstm", steps: int = 50, batch: int = 24, hidden: int = 200) -> Race:
    """An LSTM or a GRU and all gradients, under jit, beside lax.scan on the time-major arrays that suit it."""
    arrays = sequences.operands(checks.choice("cell", cell, ("lstm", "gru")), "float32", steps, batch, hidden)

    def ours(x: Any, w_ih: Any, w_hh: Any) -> Any:
        return getattr(interop.jax, cell)(x.swapaxes(0, 1), w_ih, w_hh)[0].swapaxes(0, 1)

    peers: Any = {"jax": partial(sequences.with_jax, cell, *arrays)}
    return Race(jitted(ours, *arrays[:4]), peers, sequences.flops(cell, steps * batch, hidden))


NEEDS = {resnet: ("torch", "transformers"), torch_packed: ("torch",), jax_conv: ("jax",), jax_scan: ("jax",)}
GROUPS: dict[str, Cases] = {
    "Accelerated ResNet-50, inference": {
        "batch 1": partial(resnet, 1),
        "batch 8": partial(resnet),
        "batch 8, channels-last": partial(resnet, channels_last=True),
    },
    "Accelerated ResNet-50, fine-tuning": {
        "batch 8, training": partial(resnet, train=True),
        "batch 8, training, channels-last": partial(resnet, train=True, channels_last=True),
    },
    "Accelerated packed sequences": {cell: partial(torch_packed, cell) for cell in ("lstm", "gru")},
    "Convolution in JAX": {
        "56, 64>64, 3x3": partial(jax_conv),
        "14, 256>256, 3x3": partial(jax_conv, (8, 14, 14, 256), 256),
        "55, 48>96, 3x3/2": partial(jax_conv, (8, 55, 55, 48), 96, 3, 2),
        "28, 256>128, 1x1": partial(jax_conv, (8, 28, 28, 256), 128, 1),
    },
    "LSTM and GRU in JAX": {
        f"{cell} {' x '.join(map(str, shape))}": partial(jax_scan, cell, *shape)
        for cell in ("lstm", "gru")
        for shape in ((100, 16, 64), (50, 24, 200))
    },
}
