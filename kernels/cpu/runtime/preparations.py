"""Compiled counterparts of the commonest preparations, for callers that run a plan without Python.

Each gets its arguments as words, and some memory. It writes its slot's number or address to `result[0]`, and returns 1.
If it returns 0, the caller leaves the whole call to Python, whose checks alone decide what is an error.
"""

import math

from numba import types

from hotloop.kernels.cpu.jit.compiler import Routine, inline
from hotloop.kernels.cpu.jit.memory import (
    Ints,
    PointerType,
    address_of,
    as_bytes,
    as_doubles,
    call_for_float,
    pointer_at,
    primitive,
)
from hotloop.kernels.formulas import updates

MOST_ARGUMENTS = 12

_SINGLES = PointerType(types.float32)
_as_singles = primitive(
    lambda _, p: (_SINGLES(p), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(_SINGLES)))
)

# The places of the packed factors. AMSGrad reads the same ones in the same order.
_DIRECTION, _DECAY, _KEEP, _BETA1, _REST1, _BETA2, _REST2, _RATE, _BOOST, _EPS = map(
    updates.adam.names.index,
    ("direction", "decay", "keep", "beta1", "rest1", "beta2", "rest2", "rate", "boost", "eps"),
)
_LR, _L1, _L2 = map(updates.proximal.names.index, ("lr", "l1", "l2"))


@Routine
def real_in_range(args: Ints, memory: Ints, result: Ints) -> int:
    """The arguments are the number, its least value, and the value that it must stay below."""
    reals = as_doubles(args)
    result[0] = args[0]
    return int(reals[1] <= reals[0] < reals[2] and reals[0] > -math.inf)


@Routine
def integer_at_least(args: Ints, memory: Ints, result: Ints) -> int:
    result[0] = args[0]
    return int(args[0] >= args[1])


@Routine
def stored_real(args: Ints, memory: Ints, result: Ints) -> int:
    """A number as an array with no axes. The second argument is its size in bytes."""
    if args[1] == 4:
        _as_singles(memory)[0] = as_doubles(args)[0]
    else:
        memory[0] = args[0]
    result[0] = address_of(memory)
    return 1


@Routine
def loaded_real(args: Ints, memory: Ints, result: Ints) -> int:
    """The number in an array with no axes, from its address and its size in bytes."""
    array = pointer_at(args[0], args)
    as_doubles(result)[0] = _as_singles(array)[0] if args[1] == 4 else as_doubles(array)[0]
    return 1


@inline
def _integer_at(address: int, size: int, like: Ints) -> int:
    """The little-endian, unsigned integer of so many bytes."""
    pointer, value = pointer_at(address, like), 0
    if size == 8:
        return pointer[0]
    for i in range(size):
        value |= as_bytes(pointer)[i] << 8 * i
    return value


@Routine
def indices_below(args: Ints, memory: Ints, result: Ints) -> int:
    """Evenly spaced integers as contiguous int64.

    The arguments are their address, count, stride and size, their limit, and whether they are to be copied.
    """
    start, count, stride, size, limit, copies = args[0], args[1], args[2], args[3], args[4], args[5]
    signs = 0
    for i in range(count):
        index = _integer_at(start + i * stride, size, args)
        signs |= index | (limit - 1 - index)
        if copies:
            memory[i] = index
    result[0] = address_of(memory) if copies else start
    return int(signs >= 0)


@Routine
def adam_factors(args: Ints, memory: Ints, result: Ints) -> int:
    """`updates.adam_factors`, packed. The last argument is the address of C's `pow`, which Python's powers use too."""
    reals, factors = as_doubles(args), as_doubles(memory)
    step, lr, beta1, beta2, eps, decay = reals[0], reals[1], reals[2], reals[3], reals[4], reals[5]
    is_decoupled, maximizes, power = args[6], args[7], args[8]
    if not (step >= 1 and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        return 0
    if not (0 <= lr < math.inf and 0 <= eps < math.inf and 0 <= decay < math.inf):
        return 0
    factors[_DIRECTION] = -1.0 if maximizes else 1.0
    factors[_DECAY], factors[_KEEP] = (0.0, 1.0 - lr * decay) if is_decoupled else (decay, 1.0)
    factors[_BETA1], factors[_REST1], factors[_BETA2], factors[_REST2] = beta1, 1 - beta1, beta2, 1 - beta2
    factors[_RATE] = lr / (1 - call_for_float(power, beta1, step))
    factors[_BOOST] = call_for_float(power, 1 - call_for_float(power, beta2, step), -0.5)
    factors[_EPS], result[0] = eps, address_of(memory)
    return 1


@Routine
def proximal_factors(args: Ints, memory: Ints, result: Ints) -> int:
    memory[_LR], memory[_L1], memory[_L2] = args[0], args[1], args[2]
    result[0] = address_of(memory)
    return 1
