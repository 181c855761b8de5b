"""Counter-based random numbers as vectors: each lane hashes a key and its position."""

from typing import Any

from llvmlite import ir
from numba import types

from hotloop.kernels.cpu.jit.memory import I32, I64, primitive
from hotloop.kernels.formulas.random import MIXING, RANDOM_BITS

from .vector import VectorType, emit_splat


@primitive
def uniform(_: Any, like: Any, key: Any, position: Any, lane_step: Any, register_step: Any) -> Any:
    """Uniform random numbers in (0, 1), in a vector like `like`, or in one register if that is a pointer.

    The positions are `lane_step` apart within a register. Each half of the key goes through `MIXING`.
    """
    register = VectorType(like.dtype)
    kind = like if isinstance(like, VectorType) else register

    def emit(context: Any, builder: ir.IRBuilder, sig: Any, args: Any) -> ir.Value:
        words = ir.VectorType(I32, kind.lanes)

        def each(value: ir.Value) -> ir.Value:
            return emit_splat(builder, builder.trunc(value, I32), kind.lanes)

        def constant(value: float, of: ir.VectorType = words) -> ir.Value:
            return ir.Constant(of, [value] * kind.lanes)

        registers, lanes = zip(*(divmod(lane, register.lanes) for lane in range(kind.lanes)), strict=True)
        offsets = builder.add(
            builder.mul(ir.Constant(words, lanes), each(args[3])),
            builder.mul(ir.Constant(words, registers), each(args[4])),
        )
        x = builder.add(each(args[2]), offsets)
        for half in args[1], builder.lshr(args[1], I64(32)):
            x = builder.xor(x, each(half))
            for shift, factor in MIXING:
                x = builder.mul(builder.xor(x, builder.lshr(x, constant(shift))), constant(factor))
        top = builder.sitofp(builder.lshr(x, constant(32 - RANDOM_BITS)), kind.llvm)
        return builder.fmul(builder.fadd(top, constant(0.5, kind.llvm)), constant(2.0**-RANDOM_BITS, kind.llvm))

    return kind(like, types.int64, types.int64, types.int64, types.int64), emit
