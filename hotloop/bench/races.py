"""A race: hotloop and its peers, as functions that return the same arrays.

Every contender allocates its own results and, unless the case says otherwise, packs its own weights.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, dtypes
from hotloop.kernels.core.checks import Array, DType, Shape

from .comparing import Contender, compare

Peers = dict[str, Callable[[], Contender]]  # each makes its contender, and is named after its module
Cases = dict[str, Callable[..., "Race"]]


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = found = getattr(importlib.import_module(self._name), name)
        return found


# These are imported on first use.
torch, nn, F, jax, jnp = map(_Lazy, ("torch", "torch.nn", "torch.nn.functional", "jax", "jax.numpy"))
onnx, onnxruntime, tensorflow, transformers = map(_Lazy, ("onnx", "onnxruntime", "tensorflow", "transformers"))


def is_installed(peer: str) -> bool:
    modules = ["onnx", peer] if peer == "onnxruntime" else [peer.partition("-")[0]]
    return all(map(importlib.util.find_spec, modules))


class Race(NamedTuple):
    ours: Contender
    peers: Peers
    flops: float = 0
    moved: float = 0  # bytes that must be read and written
    dtype: str = "float32"
    steps_to_check: int = 1  # how many calls are compared, where contenders change their state
    oracle: Contender | None = None  # the first result by the reference, for where no peer is installed

    def checked(self) -> tuple[dict[str, Contender], list[str]]:
        """Compare results, which compiles everything. Returns the installed contenders, and the names compared with."""
        contenders = {"hotloop": self.ours} | {name: make() for name, make in self.peers.items() if is_installed(name)}
        compared = contenders
        if len(contenders) == 1 and self.oracle is not None:
            compared = {"hotloop": lambda: self.ours()[0], "reference": self.oracle}
        for _ in range(self.steps_to_check if compared is contenders else 1):
            compare(compared, zero=0)
        return contenders, list(compared)[1:] if self.steps_to_check else []


def numpy_dtype(name: str) -> DType:
    if (dtype := dtypes.in_numpy(dtypes.named(name))) is dtypes.BFLOAT16:
        raise ValueError("bfloat16 needs ml_dtypes, which `pip install 'hotloop[bfloat16]'` brings")
    return dtype


def tensor(array: Array) -> Any:
    """PyTorch's tensor on an array's memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def normal(*shape: int, dtype: str = "float32") -> Array:
    """Random values, channels-last if they are images."""
    values = np.random.default_rng(shape).standard_normal(shape).astype(numpy_dtype(dtype))
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if len(shape) > 2 else values


def per_axis(shape: Shape, **options: Shape | str) -> list[Shape]:
    """A number for each spatial axis, for each option of a window, which has one number or as many as the axes."""
    if not 1 <= (rank := len(shape) - 2) <= 3:
        raise ValueError(f"shape must be N,C and 1 to 3 sizes, got {shape}")
    for name, sizes in options.items():
        if isinstance(sizes, str) or len(sizes) not in (1, rank):
            raise ValueError(f"{name} must be one number, or one for each of the {rank} spatial axes; got {sizes}")
    return [tuple(map(int, sizes)) * (rank // len(sizes)) for sizes in options.values()]


_TORCH_ACTIVATIONS = {name: name for name in ("elu", "gelu", "mish", "relu", "relu6", "selu", "sigmoid", "tanh")}
_TORCH_ACTIVATIONS |= {"swish": "silu", "softplus": "softplus"}


def in_torch(activation: str | None) -> Callable[[Any], Any]:
    """PyTorch's function for one of our activations."""
    if activation is None:
        return lambda x: x
    name = _TORCH_ACTIVATIONS[checks.choice("activation", activation, list(_TORCH_ACTIVATIONS))]
    return lambda x: getattr(F, name)(x)


def with_gradients(op: Callable[..., Any], dy: Any, *leaves: Any) -> Contender:
    """A contender that gives the value of a PyTorch function and its gradients."""
    leaves = tuple(leaf.requires_grad_() for leaf in leaves)
    return lambda: (y := op(*leaves), *torch.autograd.grad(y, leaves, dy))


def in_both_formats(make: Callable[..., Contender], *arrays: Array) -> Peers:
    """PyTorch's contenders `make(*tensors)`: on contiguous tensors and, for images, on channels-last ones too."""
    peers: Peers = {"torch": lambda: make(*(tensor(array).contiguous() for array in arrays))}
    if arrays[0].ndim > 2:
        peers["torch-channels-last"] = lambda: make(*(tensor(array).clone() for array in arrays))
    return peers


def autograd(op: Callable[..., Any], dy: Array, *inputs: Array) -> Peers:
    return in_both_formats(lambda *tensors: with_gradients(op, *tensors), dy, *inputs)


def jitted(function: Callable[..., Any], dy: Any, *inputs: Any) -> Contender:
    """A contender that gives the value of a JAX function and its gradients, in one compiled call."""

    def both(dy: Any, *inputs: Any) -> Any:
        y, vjp = jax.vjp(function, *inputs)
        return y, *vjp(dy)

    with jax.enable_x64():
        arguments = jax.device_put((dy, *inputs))
        compiled = jax.jit(both).lower(*arguments).compile()

    def run() -> Any:
        with jax.enable_x64():
            return jax.block_until_ready(compiled(*arguments))

    return run if dy.dtype == np.float64 else lambda: jax.block_until_ready(compiled(*arguments))
