"""Small calls that repeat. Their checks take longer than their kernels, so from the third on a script runs."""

import functools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from hotloop.kernels.cpu.runtime.launcher import listening
from hotloop.kernels.cpu.runtime.threads import get_num_threads

from . import devices, scripts
from .bounded import BoundedCache
from .checks import Array
from .packing import Packed
from .scripts import Script, is_plain

P = ParamSpec("P")
R = TypeVar("R")

_MOST_ELEMENTS = 1 << 14  # in a call's first array
_AS_THEY_ARE = frozenset([int, str, type(None)])
_BY_TEXT = frozenset([bool, float, tuple, list])  # since 1 == 1.0 == True
_SEEN, _UNFIT = object(), object()
_known = BoundedCache[Any](scripts.MOST_BYTES)


class _Shortcut(NamedTuple):
    run: Callable[[list[Any]], list[Any]]
    assemble: Callable[[list[Any]], Any]
    nbytes: int
    watches: list[Any]  # weak references, which drop it with its packed weights


def forget() -> None:
    """For when a setting has changed what calls do."""
    _known.clear()


def _suits(value: Any) -> bool:
    if type(value) not in (np.ndarray, Packed):
        return _is_data(value)
    small = math.prod(value.shape) <= 16 * _MOST_ELEMENTS
    return small and (type(value) is Packed or (is_plain(value) and value.flags.aligned))


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if type(value) in (tuple, list) else type(value) in _AS_THEY_ARE | _BY_TEXT


def _twin(array: Array) -> Array:
    (copy := np.ndarray(array.shape, array.dtype, None, 0, array.strides))[...] = array
    return copy


def _assembler(script: Script, result: Any) -> Callable[[list[Any]], Any]:
    """Makes the like of a result from what the script leaves."""
    if not isinstance(result, tuple):
        return operator.itemgetter(script.shaped_like(result))
    kind, parts, attributes = type(result), [_assembler(script, own) for own in result], getattr(result, "__dict__", {})

    def assemble(values: list[Any]) -> Any:
        made = tuple.__new__(kind, [part(values) for part in parts])
        if attributes:
            vars(made).update(attributes)
        return made

    return assemble


def _shortcut(key: Any, front: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """It is recorded on copies of the arrays, of which no two are the same."""
    given = [*args, *options.values()]
    if not all(map(_suits, given)):
        return _UNFIT
    given = [_twin(own) if type(own) is np.ndarray else own for own in given]
    snapshots, named = [own for own in given if type(own) is Packed], zip(options, given[len(args) :], strict=True)
    constants = [array for own in snapshots for array in own._arrays()]
    script = Script([own for own in given if type(own) is np.ndarray], constants)
    result = script.record(lambda: front(*given[: len(args)], **dict(named)))
    assemble, results = _assembler(script, result), result if isinstance(result, tuple) else [result]
    if not script.proved([own for own in results if type(own) is np.ndarray]):
        return _UNFIT
    watches = [weakref.ref(snapshot, lambda _: _known.discard(key)) for snapshot in snapshots]
    return _Shortcut(script.run, assemble, script.nbytes, watches)


def _shares_memory(out: Array, arrays: list[Array]) -> bool:
    """With any but its own entry."""
    return sum([np.may_share_memory(out, own) for own in arrays]) > 1


def quick(front: Callable[P, R]) -> Callable[P, R]:
    """`devices.placed`, for a front function that suits a script, and gives an array or a named tuple."""
    general, ndarray = devices.placed(front), np.ndarray

    @functools.wraps(front)
    def call(*args: Any, **options: Any) -> Any:
        if not args or type(args[0]) is not ndarray:
            return general(*args, **options)
        out = options.get("out")
        if args[0].size > _MOST_ELEMENTS or listening.listener or not (out is None or type(out) is ndarray):
            return front(*args, **options)
        parts, arrays = [front, len(args), get_num_threads(), *options], []
        for own in (*args, *options.values()) if options else args:
            if (kind := type(own)) is ndarray:
                parts += own.shape, own.strides, own.dtype, own.flags.num
                arrays.append(own)
            elif kind in _AS_THEY_ARE:
                parts.append(own)
            elif kind in _BY_TEXT:
                parts.append((repr(own),))
            elif kind is Packed:
                parts.append(weakref.ref(own))
            else:
                return front(*args, **options)
        if out is not None and _shares_memory(out, arrays):
            return front(*args, **options)
        known = _known.get(key := tuple(parts))
        if type(known) is _Shortcut:
            return known.assemble(known.run(arrays))
        result = front(*args, **options)
        if known is not _UNFIT:
            entry = _SEEN if known is None else _shortcut(key, front, args, options)
            _known.store(key, entry, entry.nbytes if type(entry) is _Shortcut else 0)
        return result

    return call
