"""The replacements for ATen's matrix products, in 16 bits. `linear`, `matmul` and `einsum` come down to these."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hotloop import kernels
from hotloop.kernels import math as m
from hotloop.kernels.core.checks import Array

from . import payoff, scope
from .execution import execute
from .precision import why_pytorch_multiplies
from .registration import bare_apply, needed_gradients, needs_gradient
from .replacements import why_not
from .scope import SLOWER
from .takeover import replaces

_AUTOGRAD: Any = torch._C._parse_dispatch_key("AutogradFunctionality")


def _scaled_sum(z: Any, addend: Any, alpha: Any, beta: Any) -> Any:
    return alpha * z + m.where(beta == 0, 0.0, beta * addend)


def _allocate(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def _write_scaled(outs: Sequence[Array], a: Array, b: Array, *operands: Any) -> None:
    kernels.matmul(a, b, activation=_scaled_sum, operands=operands, out=outs[0])


def _write(outs: Sequence[Array], a: Array, b: Array, addend: Array | None) -> None:
    if addend is None or addend.shape == b.shape[-1:]:
        kernels.matmul(a, b, addend, out=outs[0])
    else:
        _write_scaled(outs, a, b, addend, 1.0, 1.0)


def _run(a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float) -> Tensor:
    """`alpha * (a @ b) + beta * addend`. As in BLAS, a beta of zero hides a NaN."""
    if alpha == 1 == beta:
        return execute(_allocate, _write, a, (a, b, addend), (), ())
    return execute(_allocate, _write_scaled, a, (a, b, addend), (float(alpha), float(beta)), ())


def _is_column_major(matrix: Tensor) -> bool:
    return matrix.stride() == (1, matrix.shape[0])


def _gradient(left: Tensor, right: Tensor, is_column_major: bool, alpha: float) -> Tensor:
    product = (right.mT @ left.mT).mT if is_column_major else left @ right
    return product if alpha == 1 else product * alpha


class HotloopProduct(Function):
    """It saves the same tensors as PyTorch's nodes and in their order, so a checkpoint may run either again.

    Its backward pass calls PyTorch's operators, which are taken over in turn, so that has derivatives of any order.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float) -> Tensor:
        saved = a if b.requires_grad else None, b if a.requires_grad else None
        ctx.save_for_backward(*(saved[::-1] if addend is None else saved))
        ctx.column_major, ctx.has_addend = (_is_column_major(a), _is_column_major(b)), addend is not None
        ctx.alpha, ctx.beta = alpha, beta
        ctx.set_materialize_grads(False)
        return _run(a, b, addend, alpha, beta)

    @staticmethod
    @scope.hidden_from_dynamo
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        if dy is None:
            return (None,) * 5
        a, b = ctx.saved_tensors if ctx.has_addend else ctx.saved_tensors[::-1]
        needs_a, needs_b, needs_addend = needed_gradients(ctx, (dy, dy, dy if ctx.has_addend else None))
        scope.switch(scope.PRODUCTS_KEY, True)  # autograd's engine puts the thread's keys back after each node
        da = _gradient(dy, b.mT, ctx.column_major[0], ctx.alpha) if needs_a else None
        db = _gradient(a.mT, dy, ctx.column_major[1], ctx.alpha) if needs_b else None
        daddend = None if not needs_addend else dy if ctx.beta == 1 else dy * ctx.beta  # the engine sums it
        return da, db, daddend, None, None


_apply = bare_apply(HotloopProduct)


def _is_recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd records a call. It does not where another of PyTorch's kernels makes that."""
    return needs_gradient(tensors) and not torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)


def _product(
    rank: int, a: Tensor, b: Tensor, addend: Tensor | None, alpha: float, beta: float, out: Tensor | None
) -> Any:
    left, right = a.shape, b.shape
    if not len(left) == len(right) == rank or (rank == 3 and left[0] != right[0]):
        return "its tensors differ in their numbers of axes or of matrices"
    if left[-1] != right[-2]:
        return "its matrices do not fit each other"
    if reason := why_pytorch_multiplies(a.dtype, min(left[-2], left[-1], right[-1])):
        return reason
    if not payoff.product(a, b, is_recorded := _is_recorded(a, b, addend, out)):
        return SLOWER
    if reason := why_not(a, b, addend, out):
        return reason
    if out is None:
        return (_apply if is_recorded else _run)(a, b, addend, alpha, beta)
    if out.shape != (*left[:-1], right[-1]) or is_recorded:
        return "its `out` has another shape, or a gradient is needed"
    return out.copy_(_run(a, b, addend, alpha, beta))


def _replace(rank: int, plain: str, with_addend: str) -> None:
    @replaces(plain, f"{plain}.out", is_product=True)
    def multiply(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Any:
        return _product(rank, a, b, None, 1, 1, out)

    @replaces(with_addend, f"{with_addend}.out", is_product=True)
    def multiply_and_add(
        addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
    ) -> Any:
        return _product(rank, a, b, addend, alpha, beta, out)


_replace(2, "mm", "addmm")
_replace(3, "bmm", "baddbmm")


@replaces("_addmm_activation", is_product=True)
def _activated(
    addend: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1, use_gelu: bool = False
) -> Any:
    """The fast path of `TransformerEncoderLayer` calls this."""
    if _is_recorded(a, b, addend):
        return "a gradient is needed"
    z = _product(2, a, b, addend, alpha, beta, None)
    return z if type(z) is str else torch.nn.functional.gelu(z) if use_gelu else z.relu_()
