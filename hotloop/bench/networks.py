"""Training whole networks, beside the same ones in PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from hotloop import _demo, optim, training
from hotloop import layers as L
from hotloop.kernels.core.checks import Array, Shape

from .comparing import Contender
from .races import Cases, F, Race, nn, normal, torch


def _with_weights_of(net: Any, model: Any) -> Any:
    for param, tensor in zip(net.parameters(), model.parameters(), strict=True):
        tensor.data.copy_(torch.from_numpy(param.data))
    return model.to(memory_format=torch.channels_last)


def torch_step(optimizer: Any, loss: Callable[[], Any]) -> Contender:
    def step() -> Any:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return [value]

    return step


def _step(net: Any, peer: Callable[[], Any], x: Array, y: Array, with_adam: bool = False) -> Race:
    """The race of one training step. `peer()` gives a module with the same parameters in order, and its forward."""
    ours = (optim.Adam if with_adam else optim.SGD)(net.parameters(), 1e-5)

    def with_torch() -> Contender:
        (model, forward), inputs, labels = peer(), torch.from_numpy(x), torch.from_numpy(y).flatten()
        tensors = _with_weights_of(net, model).parameters()
        optimizer = torch.optim.Adam(tensors, 1e-5, fused=True) if with_adam else torch.optim.SGD(tensors, 1e-5)
        return torch_step(
            optimizer, lambda: F.cross_entropy(forward(inputs).flatten(0, -2), labels, reduction="sum") / len(x)
        )

    return Race(lambda: [training.train_on_batch(net, ours, x, y)], {"torch": with_torch}, steps_to_check=2)


def cnn(shape: Shape = (64, 1, 28, 28), widths: Shape = (32, 64)) -> Race:
    """A training step of the demo's network, with Adam."""

    def peer() -> Any:
        parts: list[Any] = []
        for channels, width in pairwise((shape[1], *widths)):
            for inputs in channels, width:
                parts += nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
            parts.append(nn.MaxPool2d(2))
        features = widths[-1] * math.prod(side >> len(widths) for side in shape[2:])
        return [nn.Sequential(*parts, nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 10))] * 2

    return _step(
        _demo.network(shape[1:], widths=widths), peer, normal(*shape), np.arange(shape[0]) % 10, with_adam=True
    )


def residual(shape: Shape = (32, 3, 32, 32), width: int = 48, blocks: int = 2) -> Race:
    """A training step of a residual graph."""
    vertices: dict[str, Any] = {"0": (L.ConvolutionLayer(width, 3, padding=1), "x")}
    for block in range(blocks):
        source = str(block)
        for half, activation in enumerate(("relu", "identity")):
            vertices[f"conv{block}{half}"] = L.ConvolutionLayer(width, 3, padding=1, has_bias=False), source
            vertices[source := f"norm{block}{half}"] = L.BatchNormalization(activation=activation), f"conv{block}{half}"
        vertices[f"sum{block}"] = L.ElementWiseVertex("add"), source, str(block)
        vertices[str(block + 1)] = L.ActivationLayer("relu"), f"sum{block}"
    vertices |= {"pool": (L.GlobalPoolingLayer("avg"), str(blocks)), "out": (L.OutputLayer(10), "pool")}

    def peer() -> Any:
        def half() -> list[Any]:
            return [nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]

        inner = [nn.Sequential(*half(), nn.ReLU(inplace=True), *half()) for _ in range(blocks)]
        stem, head = nn.Conv2d(shape[1], width, 3, padding=1), nn.Linear(width, 10)

        def forward(x: Any) -> Any:
            x = stem(x)
            for block in inner:
                x = (block(x) + x).relu()
            return head(F.adaptive_avg_pool2d(x, 1).flatten(1))

        return nn.ModuleList([stem, *inner, head]), forward

    net = L.ComputationGraph(vertices, inputs={"x": shape[1:]}, outputs="out")
    return _step(net, peer, normal(*shape), np.arange(shape[0]) % 10)


def tagger(batch: int = 32, steps: int = 40, words: int = 100_000, width: int = 96) -> Race:
    """A training step of a sparse embedding and a bidirectional GRU."""

    def peer() -> Any:
        table, head = nn.Embedding(words, width, sparse=True), nn.Linear(2 * width, 10)
        gru = nn.GRU(width, width, batch_first=True, bidirectional=True)
        return nn.ModuleList([table, gru, head]), lambda x: head(gru(table(x))[0])

    layers = [L.EmbeddingSequenceLayer(words, width), L.BidirectionalLayer(L.GRU(width)), L.RnnOutputLayer(10)]
    x = np.random.default_rng(0).integers(words, size=(batch, steps))
    return _step(L.MultiLayerNetwork(layers, input_shape=(None,)), peer, x, x % 10)


def epoch(sizes: Shape = (64, 128, 10), batch: int = 32, rows: int = 4096) -> Race:
    """An MLP's epoch: by fit, and by the loop of PyTorch's tutorials, but on tensors and not through a DataLoader."""
    if len(sizes) < 2:
        raise ValueError(f"sizes must be those of the input and of at least one layer, got {sizes}")
    hidden = [L.DenseLayer(size, activation="relu") for size in sizes[1:-1]]
    net = L.MultiLayerNetwork([*hidden, L.OutputLayer(sizes[-1])], input_shape=sizes[:1], seed=0)
    x, y = normal(rows, sizes[0]), np.arange(rows) % sizes[-1]

    def with_torch() -> Contender:
        parts = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())]
        model, inputs, labels = _with_weights_of(net, nn.Sequential(*parts[:-1])), torch.tensor(x), torch.tensor(y)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

        def run() -> Any:
            total = 0.0
            for chosen in torch.randperm(rows).split(batch):
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(inputs[chosen]), labels[chosen])).backward()
                optimizer.step()
                total += loss.item() * len(chosen)
            return np.float32(total / rows)

        return run

    fit = partial(training.fit, net, optim.Adam(net.parameters(), lr=1e-6), x, y, batch_size=batch, verbose=0)
    return Race(lambda: fit().history["loss"], {"torch": with_torch})


GROUPS: dict[str, Cases] = {
    "A CNN's training step": {
        "MNIST": partial(cnn),
        "CIFAR": partial(cnn, (32, 3, 32, 32), (64, 128)),
        "two blocks": partial(residual),
    },
    "A tagger's training step": {"10^5 words": partial(tagger)},
    "A small MLP's epoch": {
        f"{'-'.join(map(str, sizes))}, batch {batch}": partial(epoch, sizes, batch)
        for sizes, batch in (((20, 64, 64, 3), 32), ((64, 128, 10), 32), ((100, 96, 48, 7), 100), ((784, 128, 10), 32))
    },
}
