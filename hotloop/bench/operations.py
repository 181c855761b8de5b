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

from .comparing import Contender
from .races import (
    Cases,
    F,
    Peers,
    Race,
    autograd,
    in_torch,
    jax,
    jnp,
    normal,
    per_axis,
    tensor,
    tensorflow,
    torch,
    with_gradients,
)

IMAGES = 16, 96, 55, 55


def matmul(
    m: int = 1024, n: int = 1024, k: int = 1024, dtype: str = "float32", transposed: bool = False,
    pack: str | None = None,
) -> Race:  # fmt: skip
    """The product of (m, k) and (k, n). b may be transposed in memory, as a Linear's weights are.

    With pack, our b is a snapshot: in the same dtype, or in bfloat16, float16 or int8 beside float32.
    """
    a, b = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype).T if transposed else normal(k, n, dtype=dtype)
    weights = b if pack is None else kernels.pack(b, None if pack == dtype else pack)
    if pack not in (None, dtype):  # the peers get the values that the snapshot holds
        b[...] = kernels.matmul(np.eye(k, dtype=a.dtype), weights)

    def with_jax() -> Contender:
        left, right = jnp.asarray(a), jnp.asarray(b)
        return lambda: (left @ right).block_until_ready()

    peers: Peers = {"numpy": lambda: partial(np.matmul, a, b)} if dtype in checks.REAL_NAMES else {}
    peers["torch"] = lambda: partial(torch.matmul, tensor(a), tensor(b))
    peers |= {"jax": with_jax} if dtype != "float64" else {}
    moved = (m * k + m * n) * a.itemsize + k * n * weights.dtype.itemsize
    return Race(partial(kernels.matmul, a, weights), peers, 2 * m * n * k, moved, dtype)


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
    kind: str = "max", shape: Shape = (8, 64, 112, 112), kernel: Shape = (3,), stride: Shape = (2,),
    padding: Shape = (1,), dilation: Shape = (1,), ceil_mode: bool = False, dtype: str = "float32",
) -> Race:  # fmt: skip
    """Pooling, of the kind max or avg, and its gradient. PyTorch dilates only max pooling."""
    name, given = f"{checks.choice('kind', kind, ('max', 'avg'))}_pool", {"stride": stride, "padding": padding}
    given |= {"dilation": dilation} if set(dilation) != {1} else {}
    taps, *sizes = per_axis(shape, kernel=kernel, **given)
    options = dict(zip(given, sizes, strict=True), ceil_mode=ceil_mode)
    x = normal(*shape, dtype=dtype)
    return _operation(name, lambda x: getattr(F, f"{name}{x.ndim - 2}d")(x, taps, **options), [x], 2, taps, **options)


def activation(name: str = "relu", shape: Shape = (16, 64, 56, 56), dtype: str = "float32") -> Race:
    """An activation, such as relu, gelu or swish, and its gradient."""
    return _operation("activate", in_torch(name), [normal(*shape, dtype=dtype)], 3, name)


def layer_norm(rows: int = 4096, width: int = 768, eps: float = 1e-5, dtype: str = "float32") -> Race:
    """Layer normalisation and its gradients."""
    arrays = [normal(*shape, dtype=dtype) for shape in ((rows, width), (width,), (width,))]
    return _operation("layer_norm", lambda x, w, b: F.layer_norm(x, (width,), w, b, eps), arrays, 3, eps=eps)


def rms_norm(rows: int = 2048, width: int = 2048, eps: float = 1e-6, dtype: str = "float32") -> Race:
    """RMS normalisation and its gradients."""
    arrays = [normal(rows, width, dtype=dtype), normal(width, dtype=dtype)]
    return _operation("rms_norm", lambda x, w: F.rms_norm(x, (width,), w, eps), arrays, 3, eps=eps)


def softmax(shape: Shape = (4096, 1000), dtype: str = "float32") -> Race:
    """Softmax along the last axis, and its gradient."""
    dy = np.cos(x := normal(*shape, dtype=dtype).copy())

    def ours() -> Any:
        return (y := kernels.softmax(x)), kernels.softmax_backward(dy, y)

    peers = {"torch": autograd(lambda x: F.softmax(x, -1), dy, x)["torch"]}
    return Race(ours, peers, moved=5 * x.nbytes, oracle=partial(reference.softmax, x))


def elementwise(shape: Shape = (2048, 3072), dtype: str = "float32") -> Race:
    """The formula x * sigmoid(x) * gate of SwiGLU, and its derived gradients."""
    dy = np.sin(gate := np.cos(x := normal(*shape, dtype=dtype)))

    def swiglu(x: Any, gate: Any) -> Any:
        return x * kernels.math.sigmoid(x) * gate

    def ours() -> Any:
        return kernels.elementwise(swiglu, x, gate), *kernels.elementwise_backward(dy, swiglu, x, gate)

    peers = autograd(lambda x, gate: F.silu(x) * gate, dy, x, gate)
    return Race(ours, peers, moved=8 * x.nbytes, oracle=partial(swiglu, x, gate))


def rowwise(rows: int = 2048, width: int = 2048, dtype: str = "float32") -> Race:
    """RMS normalisation and SiLU as one row formula, and its derived gradients."""
    dy, weight = np.cos(x := normal(rows, width, dtype=dtype)), normal(width, dtype=dtype)

    def formula(row: Any, x: Any, weight: Any) -> Any:
        z = x * (1 / kernels.math.sqrt(row.mean(x * x) + 1e-6)) * weight
        return z * kernels.math.sigmoid(z)

    def ours() -> Any:
        return kernels.rowwise(formula, x, weight), *kernels.rowwise_backward(dy, formula, x, weight)

    peers = autograd(lambda x, w: F.silu(F.rms_norm(x, (width,), w, 1e-6)), dy, x, weight)
    return Race(ours, peers, moved=5 * x.nbytes, oracle=partial(reference.rowwise, formula, x, weight))


def embedding(rows: int = 30_000, width: int = 768, count: int = 4096, dtype: str = "float32") -> Race:
    """Looking up so many rows of a table."""
    table, indices = normal(rows, width, dtype=dtype), np.random.default_rng(0).integers(rows, size=count)
    peers: Peers = {"numpy": lambda: partial(table.take, indices, 0)}
    peers["torch"] = lambda: partial(F.embedding, tensor(indices), tensor(table))
    return Race(partial(kernels.embedding, table, indices), peers, moved=2 * count * table[0].nbytes)


def group_norm(
    shape: Shape = (2, 320, 64, 64), groups: int = 32, swish: bool = False, channels_first: bool = False,
    dtype: str = "float32",
) -> Race:  # fmt: skip
    """Group normalisation, with or without swish (SiLU), and its gradients."""
    x, weight = normal(*shape, dtype=dtype), normal(*shape[1:2], dtype=dtype)
    x, activation = x.copy() if channels_first else x, "swish" if swish else None
    arguments, dy = (x, groups, weight, bias := np.cos(weight)), np.cos(x)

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


def lp_pool(shape: Shape = IMAGES, kernel: Shape = (3,), stride: Shape = (2,), p: float = 2) -> Race:
    """Pooling by the p-norm, and its gradient."""
    taps, strides = per_axis(shape, kernel=kernel, stride=stride)

    def theirs(x: Any) -> Any:
        window = (taps, strides) if x.ndim > 3 else (*taps, *strides)
        return getattr(F, f"lp_pool{x.ndim - 2}d")(x if p % 2 == 0 else abs(x), p, *window)

    return _operation("lp_pool", theirs, [normal(*shape)], 3, p, taps, stride=strides)


def upsample(shape: Shape = (4, 96, 55, 55), factor: Shape = (2,), dtype: str = "float32") -> Race:
    """Upsampling to the nearest neighbour, and its gradient."""
    (factors,), x = per_axis(shape, factor=factor), normal(*shape, dtype=dtype)
    return _operation("upsample", lambda x: F.interpolate(x, scale_factor=factors), [x], 2, factors)


def dropout(shape: Shape = IMAGES, rate: float = 0.3, dtype: str = "float32") -> Race:
    """Dropout and its gradient. The draws differ, so the results are not compared."""
    x = normal(*shape, dtype=dtype)

    def ours() -> Any:
        return kernels.dropout(x, rate, seed=1), *kernels.dropout_backward(x, rate, seed=1)

    return Race(ours, autograd(lambda x: F.dropout(x, rate), x, x), moved=4 * x.nbytes, steps_to_check=0)


def batch_norm(shape: Shape = (16, 64, 56, 56), dtype: str = "float32") -> Race:
    """Batch normalisation in training, and its gradients."""
    x, weight = normal(*shape, dtype=dtype), normal(*shape[1:2], dtype=dtype)
    dy, bias = np.cos(x), np.cos(weight)

    def ours() -> Any:
        y, mean, var = kernels.batch_norm(x, weight, bias)
        return y, *kernels.batch_norm_backward(dy, x, weight, mean=mean, var=var)

    peers = autograd(lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), dy, x, weight, bias)
    return Race(ours, peers, moved=8 * x.nbytes, oracle=lambda: reference.batch_norm(x, weight, bias)[0])


def cross_entropy(rows: int = 256, classes: int = 1000, dtype: str = "float32") -> Race:
    """The softmax cross-entropy and its gradient."""
    x, labels = normal(rows, classes, dtype=dtype), np.arange(rows) % max(classes, 1)

    def ours() -> Any:
        gradients = kernels.softmax_cross_entropy_backward(x, labels, needs=(True, False, False))
        return kernels.softmax_cross_entropy(x, labels), gradients.dpredictions

    def with_torch() -> Contender:
        return with_gradients(partial(F.cross_entropy, target=torch.from_numpy(labels)), None, tensor(x).clone())

    oracle = partial(reference.softmax_cross_entropy, x, labels)
    return Race(ours, {"torch": with_torch}, moved=3 * x.nbytes, oracle=oracle)


def huber(shape: Shape = (100_000,), weighted: bool = False, delta: float = 1.0) -> Race:
    """Huber's loss and its gradient for the predictions. Weights are per example."""
    a, y = normal(*shape), np.cos(normal(*shape))
    w = abs(normal(shape[0], *[1] * (len(shape) - 1))) if weighted else None

    def ours() -> Any:
        gradients = kernels.huber_loss_backward(a, y, w, delta=delta, needs=(True, False, False))
        return kernels.huber_loss(a, y, w, delta=delta), gradients.dpredictions

    def with_torch() -> Contender:
        labels, weights = torch.tensor(y), None if w is None else torch.tensor(w)
        loss = partial(F.huber_loss, target=labels, delta=delta, reduction="none" if weighted else "mean")
        return with_gradients((lambda a: (loss(a) * weights).mean()) if weighted else loss, None, torch.tensor(a))

    def with_jax() -> Contender:
        def loss(a: Any, y: Any, w: Any) -> Any:
            inner = jnp.minimum(error := abs(a - y), delta)
            return (inner * (error - inner / 2) * (1 if w is None else w)).mean()

        compiled, arguments = jax.jit(jax.value_and_grad(loss)), jax.device_put((a, y, w))
        return lambda: jax.block_until_ready(compiled(*arguments))

    oracle = partial(reference.huber_loss, a, y, w, delta=delta)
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
        for param, twin in zip(mine, theirs, strict=True):
            twin.grad = torch.tensor(param.grad)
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
    "One row times narrow weights": {
        f"64 MB as {dtype}": partial(matmul, 1, 8192, 2048, transposed=True, pack=dtype)
        for dtype in ("bfloat16", "float16", "int8")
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
        "average, DenseNet": partial(pool, "avg", (16, 128, 56, 56), (2,), (2,), (0,)),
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
    "Softmax, formulas, a table": {
        "ImageNet": partial(softmax),
        "SwiGLU": partial(elementwise),
        "RMS norm and SiLU": partial(rowwise),
        "BERT": partial(embedding),
    },
    "Dropout, response norm": {"96 channels": partial(dropout), "AlexNet": partial(response_norm)},
}
