"""A call's arguments, as far as their Numba types tell them, and the 64-bit words that carry the rest.

An argument becomes its Python value if that is known at compile time, a tuple of arguments, or a `Variable`. At run
time, each variable has words in the call's *key*, on which its plan may depend, or among its *values*.
"""

import ctypes
import dataclasses
import inspect
import struct
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.np.numpy_support import as_dtype

from hotloop.kernels.ops import dispatch, sparse, update
from hotloop.kernels.ops.custom import kernel

from .constants import ConstantType

SITE, MISALIGNED, KEY_HEAD = range(3)  # a key's first words: the number of the call site; whether an array is unaligned
TEXT_BYTES = 64  # of a string that is not a constant; a longer one is no option's name, and is cut short
_PROXIMAL = "alpha", "l1", "l2"
_RUN_TIME: dict[Any, tuple[str, ...]] = {
    update.adam_step: ("step", "lr", "betas", "eps", "weight_decay"),
    update.apply_proximal_gradient_descent: _PROXIMAL,
    sparse.sparse_apply_proximal_gradient_descent: _PROXIMAL,
    kernel.launch: ("args",),
}


@dataclasses.dataclass(eq=False)
class Variable:
    type: Any
    path: tuple[int, ...]  # its position among the call's arguments, and then within tuples
    key_at: int
    value_at: int

    def read(self, key: Sequence[int], values: Sequence[int]) -> Any:
        """The Python object for one call."""
        raise NotImplementedError


class Array(Variable):
    """The key has its shape and its strides, and the values its address."""

    def read(self, key: Sequence[int], values: Sequence[int]) -> Any:
        rank, at = self.type.ndim, self.key_at
        interface = {
            "shape": tuple(key[at : at + rank]),
            "strides": tuple(key[at + rank : at + 2 * rank]),
            "typestr": as_dtype(self.type.dtype).str,
            "data": (values[self.value_at] or 8, not self.type.mutable),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def _number(kind: Any, word: int) -> Any:
    if isinstance(kind, types.Float):
        return struct.unpack("d", struct.pack("q", word))[0]
    return bool(word) if isinstance(kind, types.Boolean) else word


class Option(Variable):
    """A number or a flag in the key."""

    def read(self, key: Sequence[int], values: Sequence[int]) -> Any:
        return _number(self.type, key[self.key_at])


class RunTimeNumber(Variable):
    """The values have it as its own kind of number, and then as a float64."""

    def read(self, key: Sequence[int], values: Sequence[int]) -> Any:
        return _number(self.type, values[self.value_at])


class Text(Variable):
    """The key has its length, the size of its characters, and its first bytes."""

    def read(self, key: Sequence[int], values: Sequence[int]) -> Any:
        length, size, *words = key[self.key_at : self.key_at + 2 + TEXT_BYTES // 8]
        characters = np.frombuffer(np.array(words, np.int64), f"u{size}")[:length]
        return "".join(map(chr, characters))


class Arguments:
    """The arguments of one call. The last of `kinds`, their Numba types, are given under the `keywords`."""

    def __init__(self, function: Callable[..., Any], kinds: Sequence[Any], keywords: Sequence[str]) -> None:
        self.function, self.variables = function, list[Variable]()
        self.key_words, self.value_words = KEY_HEAD, 0
        self._run_time = _RUN_TIME.get(getattr(function, "__func__", function)) or dispatch.RUN_TIME.get(function, ())
        signature, count = inspect.signature(function), len(kinds) - len(keywords)
        try:
            signature.bind(*kinds[:count], **dict(zip(keywords, kinds[count:], strict=True)))
        except TypeError as error:
            raise TypingError(f"{function.__name__}(): {error}") from None
        positional = [p.name for p in signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        names = [*(positional[min(i, len(positional) - 1)] for i in range(count)), *keywords]
        parts = [self._sorted(name, kind, (i,)) for i, (name, kind) in enumerate(zip(names, kinds, strict=True))]
        self._positional, self._keywords = tuple(parts[:count]), dict(zip(keywords, parts[count:], strict=True))
        bound = signature.bind(*self._positional, **self._keywords)
        bound.apply_defaults()
        self.by_name = bound.arguments | self._keywords

    def _sorted(self, name: str, kind: Any, path: tuple[int, ...]) -> Any:
        is_number = isinstance(kind, types.Integer | types.Float)
        if is_number and name in self._run_time:
            return self._variable(RunTimeNumber, kind, path, 0, 2)
        if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral | types.StringLiteral):
            return kind.literal_value
        if is_number or isinstance(kind, types.Boolean):
            return self._variable(Option, kind, path, 1, 0)
        if isinstance(kind, types.Array) and isinstance(kind.dtype, types.Number | types.Boolean):
            return self._variable(Array, kind, path, 2 * kind.ndim, 1)
        if isinstance(kind, types.UnicodeType):
            return self._variable(Text, kind, path, 2 + TEXT_BYTES // 8, 0)
        if isinstance(kind, types.BaseTuple):
            return tuple(self._sorted(name, part, (*path, i)) for i, part in enumerate(kind))
        if isinstance(kind, ConstantType | types.Omitted):
            return kind.value
        if isinstance(kind, types.Dispatcher):  # such as a lambda inside the compiled function
            return kind.dispatcher.py_func
        if isinstance(kind, types.NoneType):
            return None
        remedy = ""
        if isinstance(kind, types.Optional):
            remedy = ". Make one call with None, and another with the value"
        elif isinstance(kind, types.List | types.ListType):
            remedy = ". Write a tuple, or an array, in place of the list"
        raise TypingError(
            f"in @njit code, {name} of {self.function.__name__} must be an array, a number, a string, None, a formula, "
            f"a snapshot or a tuple of those; got {kind}{remedy}"
        )

    def _variable(self, cls: type[Variable], kind: Any, path: tuple[int, ...], keys: int, values: int) -> Variable:
        self.variables.append(variable := cls(kind, path, self.key_words, self.value_words))
        self.key_words += keys
        self.value_words += values
        return variable

    def words_at(self, key: int, values: int) -> tuple[list[int], list[int]]:
        """One call's key and values, from their addresses."""
        return (
            (ctypes.c_int64 * self.key_words).from_address(key)[:],
            (ctypes.c_int64 * self.value_words).from_address(values)[:],
        )

    def call(self, replace: Callable[[Any], Any]) -> Any:
        """Call the function, with `replace(argument)` for each argument that is no tuple."""

        def replaced(part: Any) -> Any:
            return tuple(map(replaced, part)) if type(part) is tuple else replace(part)

        keywords = {name: replaced(part) for name, part in self._keywords.items()}
        return self.function(*replaced(self._positional), **keywords)
