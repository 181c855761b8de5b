"""The CPU's own dot products for bfloat16, which multiply two pairs and add both products to a float32 lane.

A *pair* is two neighbouring terms of a sum in one 32-bit word, with the first in its lower half. So to the micro-kernel
a matrix of pairs is one of float32 with half as many terms, and only the multiply-add differs.
"""

import os
from typing import Any

from llvmlite import ir
from numba import types

from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.jit.memory import I32, call_llvm, primitive

from .vector import VectorType, emit_fma, emit_store

# The Arm cores on which `bfdot` has twice the peak of float32. On Apple's it has about half.
_FAST_ARM_CORES = "neoverse-n2", "neoverse-n3", "neoverse-v1", "neoverse-v2", "neoverse-v3", "grace"
_HAS_BFDOT = target.IS_ARM and target.NAME in _FAST_ARM_CORES and target.VECTOR_BITS == 128
_HAS_VDPBF16PS = "+avx512bf16" in target.FEATURES.split(",") and target.VECTOR_BITS == 512


def _are_used() -> bool:
    """Whether GEMMs of bfloat16 go by pairs. AVX-512's instruction has never been executed here, and so is off."""
    forced = os.environ.get("HOTLOOP_BFLOAT16_DOTS")
    if forced and forced not in ("0", "1"):
        raise ValueError(f"HOTLOOP_BFLOAT16_DOTS must be 0 or 1, got {forced!r}")
    return forced == "1" if forced else _HAS_BFDOT


ARE_USED = _are_used()


class _BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's type for bfloat16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloatType)

    def __hash__(self) -> int:
        return hash(_BFloatType)


def _words(kind: VectorType, value: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, kind.lanes), [value] * kind.lanes)


def emit_unpaired(builder: ir.IRBuilder, pairs: ir.Value) -> ir.Value:
    """The same register as a vector of bfloat16."""
    is_unpaired = isinstance(pairs.type.element, _BFloatType)
    return pairs if is_unpaired else builder.bitcast(pairs, ir.VectorType(_BFloatType(), 2 * pairs.type.count))


def emit_pair_dot(builder: ir.IRBuilder, kind: VectorType, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
    """Add the dot products of two vectors of pairs to the sums. Without an instruction for it, this takes two FMAs."""
    if _HAS_BFDOT or _HAS_VDPBF16PS:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if _HAS_BFDOT else "llvm.x86.avx512bf16.dpbf16ps.512"
        factors = (b, a) if _HAS_BFDOT else (a, b)  # `bfdot` can take its last from one lane
        return call_llvm(builder, name, kind.llvm, sums, *(emit_unpaired(builder, pairs) for pairs in factors))
    words = [builder.bitcast(pairs, _words(kind, 0).type) for pairs in (a, b)]
    for to_upper_half, operand in (builder.shl, _words(kind, 16)), (builder.and_, _words(kind, -1 << 16)):
        left, right = (builder.bitcast(to_upper_half(word, operand), kind.llvm) for word in words)
        sums = emit_fma(builder, kind, left, right, sums)
    return sums


@primitive
def store_pairs(_: Any, dest: Any, first: Any, second: Any) -> Any:
    """Store the pairs of two vectors whose lanes were widened from bfloat16. For float64 it does nothing."""

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> None:
        if dest.dtype == types.float32:
            low, high = (builder.bitcast(value, _words(first, 0).type) for value in args[1:])
            pairs = builder.or_(builder.lshr(low, _words(first, 16)), high)
            emit_store(builder, first, args[0], builder.bitcast(pairs, first.llvm))

    return types.void(dest, first, second), emit
