"""Benchmarks of matmul, losses, optimiser updates, pooling, normalisation and element-wise operations."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from hotloop import kernels, optim
from hotloop.kernels import reference
from hotloop.kernels.core import checks
from hotloop.kernels.core.checks import Array, Shape

from .races import Cases, F, Peers, Race, autograd, jax, jnp, normal, tensorflow, torch, with_gradients
from .timing import Contender

IMAGES = 16, 96, 55, 55


def matmul(m: int = 1024, n: int = 1024, k: int = 1024, dtype: str = "float32") -> Race:
    """The product of (m, k) and (k, n)."""
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)

    def with_jax() -> Contender:
        left, right = jnp.asarray(a), jnp.asarray(b)
        return lambda: (left @ right).block_until_ready()

    peers: Peers = {"numpy": lambda: partial(np.matmul, a, b)}
    peers["torch"] = lambda: partial(torch.matmul, torch.from_numpy(a), torch.from_numpy(b))
    peers |= {"jax": with_jax} if dtype == "float32" else {}
    return Race(partial(kernels.matmul, a, b), peers, 2 * m * n * k, (m * k + k * n + m * n) * a.itemsize, dtype)


def _operation(
    name: str, peer: Callable[..., Any], arrays: list[Array], reads: int, *args: Any, **options: Any
) -> Race:
    """The race of an operation and its backward. `arrays` are x and any parameters; x is traversed `reads` times."""
    forward, backward = getattr(kernels, name), getattr(kernels, f"{name}_backward")
    dy, takes_y = np.cos(forward(*arrays, *args, **options)), name in ("activate", "lp_pool")

    def ours() -> Any:
        y = forward(*arrays, *args, **options)
        return y, *backward(dy, *arrays[:2], *args, **options, **({"y": y} if takes_y else {}))

    oracle = partial(getattr(reference, name), *arrays, *args, **options)
    return Race(ours, autograd(peer, dy, *arrays), moved=reads * arrays[0].nbytes + 2 * dy.nbytes, oracle=oracle)


def pool(
    kind: str = "max", shape: Shape = (8, 64, 112, 112), kernel: int = 3, stride: int = 2, padding: int = 1
) -> Race:
    """Pooling, of the kind max or avg, and its gradient."""
    name, options = f"{checks.choice('kind', kind, ('max', 'avg'))}_pool", {"stride": stride, "padding": padding}
    return _operation(
        name, lambda x: getattr(F, f"{name}{x.ndim - 2}d")(x, kernel, **options), [normal(*shape)], 2, kernel, **options
    )


def activation(name: str = "relu", shape: Shape = (16, 64, 56, 56)) -> Race:
    """relu, gelu, tanh or sigmoid, and its gradient."""
    checks.choice("name", name, ("relu", "gelu", "tanh", "sigmoid"))
    return _operation("activate", lambda x: getattr(F, name)(x), [normal(*shape)], 3, name)


def layer_norm(rows: int = 4096, width: int = 768) -> Race:
    """Layer normalisation and its gradients."""
    arrays = [normal(rows, width), normal(width), normal(width)]
    return _operation("layer_norm", lambda x, w, b: F.layer_norm(x, (width,), w, b), arrays, 3)


def rms_norm(rows: int = 2048, width: int = 2048) -> Race:
    """RMS normalisation and its gradients."""
    return _operation("rms_norm", lambda x, w: F.rms_norm(x, (width,), w), [normal(rows, width), normal(width)], 3)


def group_norm(
    shape: Shape = (2, 320, 64, 64), groups: int = 32, swish: bool = False, channels_first: bool = False
) -> Race:
    """Group normalisation, with or without swish (SiLU), and its gradients."""
    x, weight, bias = normal(*shape), normal(*shape[1:2]), np.cos(normal(*shape[1:2]))
    x, activation = x.copy() if channels_first else x, "swish" if swish else None
    arguments, dy = (x, groups, weight, bias), np.cos(x)

    def ours() -> Any:
        y = kernels.group_norm(*arguments, activation=activation)
        return y, *kernels.group_norm_backward(dy, *arguments, activation=activation)

    def theirs(x: Any, weight: Any, bias: Any) -> Any:
        y = F.group_norm(x, groups, weight, bias)
        return F.silu(y) if swish else y

    peers = autograd(theirs, dy, x, weight, bias)
    oracle = partial(reference.group_norm, *arguments, activation=activation)
    return Race(ours, {"torch": peers["torch"]} if channels_first else peers, moved=5 * x.nbytes, oracle=oracle)


def response_norm(shape: Shape = IMAGES, size: int = 5) -> Race:
    """Local response normalisation and its gradient."""
    return _operation("local_response_norm", lambda x: F.local_response_norm(x, size), [normal(*shape)], 3, size)


def prelu(shape: Shape = IMAGES) -> Race:
    """PReLU and its gradients."""
    return _operation("prelu", lambda x, w: F.prelu(x, w), [normal(*shape), normal(*shape[1:2])], 3)


def lp_pool(shape: Shape = IMAGES, kernel: int = 3, stride: int = 2) -> Race:
    """Pooling by the 2-norm, and its gradient."""
    return _operation(
        "lp_pool", lambda x: F.lp_pool2d(x, 2, kernel, stride), [normal(*shape)], 3, 2, kernel, stride=stride
    )


def upsample(shape: Shape = (4, 96, 55, 55), factor: int = 2) -> Race:
    """Upsampling to the nearest neighbour, and its gradient."""
    return _operation("upsample", lambda x: F.interpolate(x, scale_factor=factor), [normal(*shape)], 2, factor)


def dropout(shape: Shape = IMAGES) -> Race:
    """Dropout and its gradient. The draws differ, so the results are not compared."""
    x = normal(*shape)

    def ours() -> Any:
        return kernels.dropout(x, 0.3, seed=1), *kernels.dropout_backward(x, 0.3, seed=1)

    return Race(ours, autograd(lambda x: F.dropout(x, 0.3), x, x), moved=4 * x.nbytes, steps_to_check=0)


def batch_norm(shape: Shape = (16, 64, 56, 56)) -> Race:
    """Batch normalisation in training, and its gradients."""
    x, weight = normal(*shape), normal(*shape[1:2])
    dy, bias = np.cos(x), np.cos(weight)

    def ours() -> Any:
        y, mean, var = kernels.batch_norm(x, weight, bias)
        return y, *kernels.batch_norm_backward(dy, x, weight, mean=mean, var=var)

    peers = autograd(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), dy, x, weight, bias)
    return Race(ours, peers, moved=8 * x.nbytes, oracle=lambda: reference.batch_norm(x, weight, bias)[0])


def cross_entropy(rows: int = 256, classes: int = 1000) -> Race:
    """The softmax cross-entropy and its gradient."""
    x, labels = normal(rows, classes), np.arange(rows) % max(classes, 1)

    def ours() -> Any:
        gradients = kernels.softmax_cross_entropy_backward(x, labels, needs=(True, False, False))
        return kernels.softmax_cross_entropy(x, labels), gradients.dpredictions

    def with_torch() -> Contender:
        return with_gradients(partial(F.cross_entropy, target=torch.from_numpy(labels)), None, torch.tensor(x))

    oracle = partial(reference.softmax_cross_entropy, x, labels)
    return Race(ours, {"torch": with_torch}, moved=3 * x.nbytes, oracle=oracle)


def huber(shape: Shape = (100_000,), weighted: bool = False) -> Race:
    """Huber's loss and its gradient for the predictions. Weights are per example."""
    a, y = normal(*shape), np.cos(normal(*shape))
    w = abs(normal(shape[0], *[1] * (len(shape) - 1))) if weighted else None

    def ours() -> Any:
        gradients = kernels.huber_loss_backward(a, y, w, needs=(True, False, False))
        return kernels.huber_loss(a, y, w), gradients.dpredictions

    def with_torch() -> Contender:
        labels, weights = torch.tensor(y), None if w is None else torch.tensor(w)
        loss = partial(F.huber_loss, target=labels, reduction="none" if weighted else "mean")
        return with_gradients((lambda a: (loss(a) * weights).mean()) if weighted else loss, None, torch.tensor(a))

    def with_jax() -> Contender:
        def loss(a: Any, y: Any, w: Any) -> Any:
            inner = jnp.minimum(error := abs(a - y), 1)
            return (inner * (error - inner / 2) * (1 if w is None else w)).mean()

        compiled, arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put((a, y, w))
        return lambda: jax.block_until_ready(compiled(*arguments))

    oracle = partial(reference.huber_loss, a, y, w)
    return Race(ours, {"torch": with_torch, "jax": with_jax}, moved=5 * a.nbytes, oracle=oracle)


def proximal(rows: int = 10**6, width: int = 96, count: int = 8000) -> Race:
    """The sparse proximal update of so many rows. Each call has others, so that they are not in cache."""
    var, grad, rates = np.ones((rows, width), np.float32), normal(count, width), {"alpha": 0.1, "l1": 0.01, "l2": 0.01}
    batches = [np.random.default_rng(seed).choice(rows, count, replace=False) for seed in range(200)]

    def with_torch() -> Contender:
        table, gradient, feed = torch.tensor(var), torch.tensor(grad), cycle(map(torch.tensor, batches))

        def step() -> Any:
            moved = table.index_select(0, indices := next(feed)).sub_(gradient, alpha=0.1)
            return table.index_copy_(0, indices, F.softshrink(moved, 0.001).div_(1.001))

        return step

    def with_tensorflow() -> Contender:
        table, feed = tensorflow.Variable(var), cycle(map(tensorflow.constant, batches))
        constants = {name: tensorflow.constant(value) for name, value in {**rates, "grad": grad}.items()}
        op = partial(tensorflow.raw_ops.ResourceSparseApplyProximalGradientDescent, var=table.handle, **constants)
        return lambda: op(indices=next(feed)) or table

    def oracle() -> Array:
        return reference.sparse_apply_proximal_gradient_descent(np.ones_like(var), 0.1, 0.01, 0.01, grad, batches[0])

    step, feed = partial(kernels.sparse_apply_proximal_gradient_descent, var, 0.1, 0.01, 0.01, grad), cycle(batches)
    peers = {"torch": with_torch, "tensorflow": with_tensorflow}
    return Race(lambda: [step(next(feed))], peers, moved=3 * grad.nbytes, oracle=oracle)


def adam(tensors: int = 60, size: int = 50_000) -> Race:
    """A step of Adam, beside PyTorch's fused one."""
    mine = [optim.Parameter(normal(size), np.cos(normal(size))) for _ in range(tensors)]
    optimizer, data = optim.Adam(mine, lr=0.01), [param.data for param in mine]

    def ours() -> Any:
        optimizer.step()
        return data

    def with_torch() -> Contender:
        theirs = [torch.tensor(array) for array in data]
        for param, tensor in zip(mine, theirs, strict=True):
            tensor.grad = torch.tensor(param.grad)
        peer = torch.optim.Adam(theirs, lr=0.01, fused=True)
        return lambda: peer.step() or theirs

    def oracle() -> Array:
        return reference.adam_step(normal(size), np.cos(normal(size)), np.zeros(size), np.zeros(size), 1, lr=0.01)[0]

    return Race(ours, {"torch": with_torch}, moved=28 * tensors * size, steps_to_check=3, oracle=oracle)


GROUPS: dict[str, Cases] = {
    "Matrix product": {
        "square 1024": partial(matmul),
        "BERT feed-forward": partial(matmul, 128, 3072, 768),
        "DeepSpeech 35 x 700 x 2048": partial(matmul, 35, 700, 2048),
        "VGG classifier, batch 1": partial(matmul, 1, 1000, 4096),
    },
    "Huber loss": {
        **{f"{size:,}": partial(huber, (size,)) for size in (1000, 100_000, 10_000_000)},
        "500,000 x 4, weighted": partial(huber, (500_000, 4), weighted=True),
    },
    "Adam": {f"{n} x {size:,}": partial(adam, n, size) for n, size in ((300, 512), (60, 50_000), (1, 25_000_000))},
    "Sparse proximal update": {
        f"{count:,} of 10^{power} rows x {width}": partial(proximal, 10**power, width, count)
        for power, width, count in ((7, 1, 20_000), (4, 16, 1000), (7, 16, 1000), (6, 96, 8000))
    },
    "Pooling, batch norm, activations, cross-entropy": {
        "max, ResNet": partial(pool),
        "average, DenseNet": partial(pool, "avg", (16, 128, 56, 56), 2, 2, 0),
        "ResNet, 56": partial(batch_norm),
        "relu, ResNet": partial(activation),
        "gelu, BERT": partial(activation, "gelu", (1024, 3072)),
        "ImageNet": partial(cross_entropy),
    },
    "Layer, RMS and group norm": {
        "BERT": partial(layer_norm),
        "ViT-B, batch 8": partial(layer_norm, 1576, 768),
        "Swin-T, first stage": partial(layer_norm, 25088, 96),
        "Llama 3.2 1B": partial(rms_norm),
        "T5 base": partial(rms_norm, 1024, 768),
        **{
            f"{name}, channels {'first' if first else 'last'}": partial(group_norm, shape, groups, swish, first)
            for name, (shape, groups, swish) in {
                "Stable Diffusion, swish": ((2, 320, 64, 64), 32, True),
                "ResNet, 56": ((8, 256, 56, 56), 32, False),
                "ResNet, 14": ((8, 1024, 14, 14), 32, False),
                "instance norm": ((1, 64, 256, 256), 64, False),
            }.items()
            for first in (True, False)
        },
    },
    "PReLU, p-norm pooling, upsampling": {
        "96 channels": partial(prelu),
        "3x3/2": partial(lp_pool),
        "U-Net": partial(upsample),
    },
    "Dropout, response norm": {"96 channels": partial(dropout), "AlexNet": partial(response_norm)},
}
