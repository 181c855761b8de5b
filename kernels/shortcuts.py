"""Small calls that repeat. Their checks take longer than their kernels, so from the third on a script runs."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from . import devices
from .checks import Array
from .cpu.launcher import listening
from .scripts import Script, is_plain

P = ParamSpec("P")
R = TypeVar("R")

_MOST_ELEMENTS, _MOST_CALLS = 1 << 14, 1024  # in a call's first array; and the kinds of call that are remembered
_AS_THEY_ARE, _BY_TEXT = (
    frozenset([int, str, type(None)]),
    frozenset([bool, float, tuple, list]),
)  # since 1 == 1.0 == True
_SEEN, _UNFIT = object(), object()
_known: dict[tuple[Any, ...], Any] = {}


def forget() -> None:
    """For when a setting has changed what calls do."""
    _known.clear()


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if type(value) in (tuple, list) else type(value) in _AS_THEY_ARE | _BY_TEXT


def _twin(array: Array) -> Array:
    (copy := np.ndarray(array.shape, array.dtype, None, 0, array.strides))[...] = array
    return copy


def _shortcut(front: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A function from a call's arrays to its result. It is recorded on copies, of which no two are the same array."""
    given = [*args, *options.values()]
    if not all(
        is_plain(own) and own.size <= 16 * _MOST_ELEMENTS if type(own) is np.ndarray else _is_data(own) for own in given
    ):
        return _UNFIT
    given = [_twin(own) if type(own) is np.ndarray else own for own in given]
    script, named = (
        Script([own for own in given if type(own) is np.ndarray]),
        zip(options, given[len(args) :], strict=True),
    )
    result = script.record(lambda: front(*given[: len(args)], **dict(named)))
    kind, results = type(result), result if isinstance(result, tuple) else [result]
    places = [None if own is None else script.shaped_like(own) for own in results]
    if not script.proved([own for own in results if own is not None]):
        return _UNFIT
    if kind is np.ndarray:
        return script.run, operator.itemgetter(places[0])
    return script.run, lambda values: tuple.__new__(kind, [place and values[place] for place in places])


def quick(front: Callable[P, R]) -> Callable[P, R]:
    """`devices.placed`, for a front function that suits a script, and gives an array or a named tuple of them."""
    general, ndarray = devices.placed(front), np.ndarray

    @functools.wraps(front)
    def call(*args: Any, **options: Any) -> Any:
        if not args or type(args[0]) is not ndarray:
            return general(*args, **options)
        if args[0].size > _MOST_ELEMENTS or listening.listener or (options and options.get("out") is not None):
            return front(*args, **options)
        parts, arrays = [front, *options], []
        for own in (*args, *options.values()) if options else args:
            if (kind := type(own)) is ndarray and own.flags.aligned:
                parts += own.shape, own.strides, own.dtype
                arrays.append(own)
            elif kind in _AS_THEY_ARE:
                parts.append(own)
            elif kind in _BY_TEXT:
                parts.append((repr(own),))
            else:
                return front(*args, **options)
        known = _known.get(key := (len(args), *parts))
        if type(known) is tuple:
            return known[1](known[0](arrays))
        result = front(*args, **options)
        if known is not _UNFIT:
            if len(_known) >= _MOST_CALLS:
                forget()
            _known[key] = _SEEN if known is None else _shortcut(front, args, options)
        return result

    return call
