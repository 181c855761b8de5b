"""The cases other than convolutions."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
from races import Race, Shape, autograd, normal
from torch import nn

from hotloop import _demo, kernels, layers, optim, training

HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None


def matmul(m: int, n: int, k: int) -> Race:
    a, b = normal(m, k), normal(k, n)
    ta, tb, ja, jb = torch.from_numpy(a), torch.from_numpy(b), jax.numpy.asarray(a), jax.numpy.asarray(b)
    contenders = {
        "hotloop": lambda: [kernels.matmul(a, b)],
        "numpy": lambda: [a @ b],
        "torch": lambda: [ta @ tb],
        "jax": lambda: [(ja @ jb).block_until_ready()],
    }
    return Race(contenders, flops=2 * m * n * k)


def pool(kind: str, shape: Shape, size: int, **options: int) -> Race:
    x, op = normal(*shape), partial(getattr(F, f"{kind}_pool2d"), kernel_size=size, **options)
    dy = normal(*op(torch.from_numpy(x)).shape)
    forward, backward = getattr(kernels, f"{kind}_pool"), getattr(kernels, f"{kind}_pool_backward")
    contenders = {"hotloop": lambda: (forward(x, size, **options), *backward(dy, x, size, **options))}
    return Race(contenders | autograd(op, dy, x), moved=2 * (x.nbytes + dy.nbytes))


def batch_norm(shape: Shape) -> Race:
    x, weight, bias = normal(*shape), normal(shape[1]), normal(shape[1])[::-1].copy()
    dy = np.cos(x)

    def ours() -> Sequence[Any]:
        y, mean, var = kernels.batch_norm(x, weight, bias)
        return y, *kernels.batch_norm_backward(dy, x, weight, mean=mean, var=var)

    peers = autograd(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), dy, x, weight, bias)
    return Race({"hotloop": ours, **peers}, moved=8 * x.nbytes)


def activation(name: str, shape: Shape) -> Race:
    x = normal(*shape)
    dy = np.cos(x)
    contenders = {"hotloop": lambda: (y := kernels.activate(x, name), *kernels.activate_backward(dy, x, name, y=y))}
    return Race(contenders | autograd(getattr(F, name), dy, x), moved=5 * x.nbytes)


def cross_entropy(rows: int, classes: int) -> Race:
    x, labels = normal(rows, classes), np.arange(rows) % classes
    peers = autograd(partial(F.cross_entropy, target=torch.from_numpy(labels)), np.ones((), np.float32), x)

    def ours() -> Sequence[Any]:
        gradients = kernels.softmax_cross_entropy_backward(x, labels, needs=(True, False, False))
        return kernels.softmax_cross_entropy(x, labels), gradients.dpredictions

    return Race({"hotloop": ours, "torch": peers["torch"]}, moved=3 * x.nbytes)


def huber(*shape: int, weighted: bool = False) -> Race:
    """The loss and its gradient for the predictions. Weights are per example."""
    a, y = normal(*shape), np.cos(normal(*shape))
    w = abs(normal(shape[0], 1)) if weighted else None
    ta, ty, tw = torch.tensor(a, requires_grad=True), torch.tensor(y), None if w is None else torch.tensor(w)

    def ours() -> Sequence[Any]:
        gradients = kernels.huber_loss_backward(a, y, w, needs=(True, False, False))
        return kernels.huber_loss(a, y, w), gradients.dpredictions

    def peer() -> Sequence[Any]:
        value = F.huber_loss(ta, ty) if tw is None else (F.huber_loss(ta, ty, reduction="none") * tw).mean()
        return value, *torch.autograd.grad(value, ta)

    def jax_loss(a: Any, y: Any, w: Any) -> Any:
        inner = jax.numpy.minimum(error := abs(a - y), 1)
        return (inner * (error - inner / 2) * (1 if w is None else w)).mean()

    compiled, arguments = jax.jit(jax.value_and_grad(jax_loss)), jax.device_put((a, y, w))
    contenders = {"hotloop": ours, "torch": peer, "jax": lambda: jax.block_until_ready(compiled(*arguments))}
    return Race(contenders, moved=5 * a.nbytes)


def proximal(rows: int, width: int, count: int) -> Race:
    """Each call has other rows, so that they are not in cache."""
    var, grad, rates = np.ones((rows, width), np.float32), normal(count, width), {"alpha": 0.1, "l1": 0.01, "l2": 0.01}
    batches = [np.random.default_rng(seed).choice(rows, count, replace=False) for seed in range(200)]
    tvar, tgrad, feed, tfeed = torch.tensor(var), torch.tensor(grad), cycle(batches), cycle(map(torch.tensor, batches))

    def peer() -> Sequence[Any]:
        moved = tvar.index_select(0, indices := next(tfeed)).sub_(tgrad, alpha=0.1)
        return [tvar.index_copy_(0, indices, F.softshrink(moved, 0.001).div_(1.001))]

    step = partial(kernels.sparse_apply_proximal_gradient_descent, var, **rates, grad=grad)
    contenders = {"hotloop": lambda: [step(indices=next(feed))], "torch": peer}
    if HAS_TENSORFLOW:
        import tensorflow as tf

        variable, constants = tf.Variable(var), {k: tf.constant(v) for k, v in {**rates, "grad": grad}.items()}
        op = partial(tf.raw_ops.ResourceSparseApplyProximalGradientDescent, var=variable.handle, **constants)
        ffeed = cycle(map(tf.constant, batches))
        contenders["tensorflow"] = lambda: op(indices=next(ffeed)) or [variable]
    return Race(contenders, moved=3 * grad.nbytes)


def adam(tensors: int, size: int) -> Race:
    mine = [optim.Parameter(normal(size), normal(size)[::-1].copy()) for _ in range(tensors)]
    theirs = [torch.tensor(param.data) for param in mine]
    for param, tensor in zip(mine, theirs, strict=True):
        tensor.grad = torch.tensor(param.grad)
    ours, peer, data = optim.Adam(mine, lr=0.01), torch.optim.Adam(theirs, lr=0.01, fused=True), [p.data for p in mine]
    contenders = {"hotloop": lambda: ours.step() or data, "torch": lambda: peer.step() or theirs}
    return Race(contenders, moved=28 * tensors * size, steps_to_check=3)


def training_step(shape: Shape, widths: Shape) -> Race:
    """The demo's network: forward, backward and Adam."""
    net, x, y = _demo.network(shape[1:], widths=widths), normal(*shape), np.arange(shape[0]) % 10
    parts, channels = [], shape[1]
    for width in widths:
        for _ in range(2):
            parts += nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
            channels = width
        parts.append(nn.MaxPool2d(2))
    features = channels * math.prod(side >> len(widths) for side in shape[2:])
    model = nn.Sequential(*parts, nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 10))
    for param, tensor in zip(net.parameters(), model.parameters(), strict=True):
        tensor.data.copy_(torch.from_numpy(param.data))
    model, tx, ty = model.to(memory_format=torch.channels_last), torch.from_numpy(x), torch.from_numpy(y)
    ours, peer = optim.Adam(net.parameters(), lr=1e-5), torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def peer_step() -> Sequence[Any]:
        peer.zero_grad()
        (loss := F.cross_entropy(model(tx), ty)).backward()
        peer.step()
        return [loss]

    contenders = {"hotloop": lambda: [training.train_on_batch(net, ours, x, y)], "torch": peer_step}
    return Race(contenders, steps_to_check=2)


def epoch(sizes: Shape, batch: int, rows: int = 4096) -> Race:
    """An MLP's, by `fit` and by the loop of PyTorch's tutorials, but on tensors and not through a DataLoader."""
    hidden = [layers.DenseLayer(size, activation="relu") for size in sizes[1:-1]]
    net = layers.MultiLayerNetwork([*hidden, layers.OutputLayer(sizes[-1])], input_shape=sizes[:1], seed=0)
    model = nn.Sequential(*[part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())][:-1])
    for param, tensor in zip(net.parameters(), model.parameters(), strict=True):
        tensor.data.copy_(torch.from_numpy(param.data))
    x, y = normal(rows, sizes[0]), np.arange(rows) % sizes[-1]
    tx, ty = torch.from_numpy(x), torch.from_numpy(y)
    ours, peer = optim.Adam(net.parameters(), lr=1e-6), torch.optim.Adam(model.parameters(), lr=1e-6)

    def peer_epoch() -> Sequence[Any]:
        total = 0.0
        for chosen in torch.randperm(rows).split(batch):
            peer.zero_grad()
            (loss := F.cross_entropy(model(tx[chosen]), ty[chosen])).backward()
            peer.step()
            total += loss.item() * len(chosen)
        return [np.float32(total / rows)]

    fit = partial(training.fit, net, ours, x, y, batch_size=batch, verbose=0)
    return Race({"hotloop": lambda: fit().history["loss"], "torch": peer_epoch})


CASES: dict[str, Callable[[], Race]] = {
    "matmul square 1024": partial(matmul, 1024, 1024, 1024),
    "matmul BERT feed-forward": partial(matmul, 128, 3072, 768),
    "matmul DeepSpeech 35x700x2048": partial(matmul, 35, 700, 2048),
    "matmul VGG classifier, batch 1": partial(matmul, 1, 1000, 4096),
    "max pool ResNet 3x3/2": partial(pool, "max", (8, 64, 112, 112), 3, stride=2, padding=1),
    "average pool DenseNet 2x2": partial(pool, "avg", (16, 128, 56, 56), 2),
    "batch norm ResNet, 56": partial(batch_norm, (16, 64, 56, 56)),
    "relu ResNet, 56": partial(activation, "relu", (16, 64, 56, 56)),
    "gelu BERT": partial(activation, "gelu", (1024, 3072)),
    "cross-entropy ImageNet": partial(cross_entropy, 256, 1000),
    "huber 1,000": partial(huber, 1000),
    "huber 100,000": partial(huber, 100_000),
    "huber 10,000,000": partial(huber, 10_000_000),
    "huber 500,000 x 4, weighted": partial(huber, 500_000, 4, weighted=True),
    "adam 300 x 512": partial(adam, 300, 512),
    "adam 60 x 50,000": partial(adam, 60, 50_000),
    "adam 1 x 25,000,000": partial(adam, 1, 25_000_000),
    "proximal 20,000 of 10^7 rows x 1": partial(proximal, 10**7, 1, 20_000),
    "proximal 1,000 of 10^4 rows x 16": partial(proximal, 10**4, 16, 1000),
    "proximal 1,000 of 10^7 rows x 16": partial(proximal, 10**7, 16, 1000),
    "proximal 8,000 of 10^6 rows x 96": partial(proximal, 10**6, 96, 8000),
    "training step MNIST": partial(training_step, (64, 1, 28, 28), (32, 64)),
    "training step CIFAR": partial(training_step, (32, 3, 32, 32), (64, 128)),
    "epoch MLP 20-64-64-3, batch 32": partial(epoch, (20, 64, 64, 3), 32),
    "epoch MLP 64-128-10, batch 32": partial(epoch, (64, 128, 10), 32),
    "epoch MLP 100-96-48-7, batch 100": partial(epoch, (100, 96, 48, 7), 100),
    "epoch MLP 784-128-10, batch 32": partial(epoch, (784, 128, 10), 32),
}
