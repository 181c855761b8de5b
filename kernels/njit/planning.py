"""Planning a call so that its runs need no Python: each preparation is made at once, or has a compiled counterpart."""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import checks, dtypes, layout
from hotloop.kernels.core.packing import FormKeeper, Packed, PackedView
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.views import NeedsValues, Scalar, Slot, View, symbols
from hotloop.kernels.cpu.jit.compiler import Routine
from hotloop.kernels.cpu.runtime import detached, preparations, runner
from hotloop.kernels.cpu.runtime.njit import Preparation, Result
from hotloop.kernels.formulas.updates import FACTOR_WORDS
from hotloop.kernels.ops import dispatch, loss, row_losses, sparse, update

from .arguments import Arguments, Array, RunTimeNumber, Variable
from .results import Results

MADE_WORDS = 64  # the room among a call's values for what its preparations and results add
Word = tuple[int, int]  # an argument of a `Preparation`


class _Places(NamedTuple):
    """Where the values have a slot."""

    word: int | None  # as an address or an integer
    real: int | None  # as a float64


@dataclasses.dataclass(frozen=True)
class _Converter:
    dtype: np.dtype[Any]

    def __call__(self, value: Any) -> Any:
        return np.asarray(value, self.dtype, "C")


class DetachedPlanner(Planner):
    """A planner whose slots are all constants or words among a call's values. It may raise `NeedsValues`."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(dispatch.backend_for(None))
        self._arguments, self._places, self._made = arguments, dict[Slot, _Places](), 0
        self.preparations, self.results = list[Preparation](), list[Result]()

    def plan(self, key: Sequence[int], values: Sequence[int], results: Results) -> runner.Detached | None:
        """The jobs for the calls with this key."""

        def stand_in(argument: Any) -> Any:
            if isinstance(argument, Packed):
                weights = self.like(self._borrowed(argument._weights), argument._weights)
                return PackedView(weights, Scalar(self._borrowed(argument), Packed))
            if not isinstance(argument, Variable):
                return argument
            value, at = argument.read(key, values), argument.value_at
            if isinstance(argument, Array):
                return self.like(self._slot(at, None), value)
            if isinstance(argument, RunTimeNumber):
                return Scalar(self._slot(at if type(value) is int else None, at + 1), type(value))
            return value

        if not any(isinstance(variable, Array) for variable in self._arguments.variables):
            return None  # with no view among its arguments, the operation would run
        for kind, view in results.paired_with_new(self._arguments.call(stand_in)):
            self._add_result(view, kind.layout == "C")
        given = self._given
        return runner.detach(self.finish(None), len(given), lambda index, is_real: self._place(given[index], is_real))

    def _slot(self, word: int | None, real: int | None) -> Slot:
        self._places[slot := self.given()] = _Places(word, real)
        return slot

    def _borrowed(self, value: Any) -> Slot:
        """A constant that a snapshot keeps alive anyway, and whose bytes the plan therefore does not count."""
        self._constants[slot := Slot(self)] = value
        return slot

    def _new_place(self) -> int:
        self._made += 1
        if self._made > MADE_WORDS:
            raise NeedsValues("the call has too many results")
        return self._arguments.value_words + self._made - 1

    def _place(self, slot: Slot, is_real: bool) -> int:
        if (place := self._places.get(slot, _Places(None, None))[is_real]) is None:
            raise NeedsValues("a number would have to be converted")
        return place

    def _add_result(self, view: Any, is_row_major: bool) -> None:
        if view.slot.nbytes is None or view.slot in self._places or (is_row_major and not view.flags.c_contiguous):
            view = layout.copy(view, self.empty(view.shape, view.dtype))
        self._given.append(view.slot)
        self._places[view.slot] = _Places(place := self._new_place(), None)
        view.slot.layout = view.layout
        self.results.append(Result(place, view.slot.nbytes, view.offset, view.shape, view.strides))

    # Preparations.

    def converter(self, dtype: np.dtype[Any]) -> Callable[[Any], Any]:
        return _Converter(dtype)

    def prepare(self, function: Callable[..., Any], *args: Any) -> Slot:
        found = symbols(args)
        if all(type(symbol) is Scalar and symbol.slot in self._constants for symbol in found):
            return self._prepare_now(function, [self._constants[a.slot] if type(a) is Scalar else a for a in args])
        if any(type(symbol) is View and symbol.slot in self._in_steps for symbol in found):
            raise NeedsValues("an array may get its values from an earlier step")
        if isinstance(function, _Converter) and type(args[0]) is Scalar and function.dtype in checks.REALS:
            return self._compiled(preparations.stored_real, 8, self._real(args[0]), (-1, function.dtype.itemsize))
        if (counterpart := _COUNTERPARTS.get(function)) is None:
            raise NeedsValues(f"{function} runs only in Python")
        return counterpart(self, *args)

    def _prepare_now(self, function: Callable[..., Any], args: list[Any]) -> Slot:
        value = function(*args)
        if function is FormKeeper._form and args[0]._forms.get(args[1]) is not value:
            raise NeedsValues("the snapshot keeps no more packed forms")
        return self._borrowed(value)

    def _compiled(self, routine: Routine, nbytes: int, *arguments: Word, gives_real: bool = False) -> Slot:
        self.preparations.append(Preparation(routine, place := self._new_place(), nbytes, arguments))
        return self._slot(None, place) if gives_real else self._slot(place, None)

    def _real(self, number: Any) -> Word:
        if type(number) is Scalar:
            return self._place(number.slot, True), 0
        if type(number) not in (int, float):
            raise NeedsValues(f"{number!r} is not a number")
        return -1, runner.bits_of(number)

    def _address(self, view: View) -> Word:
        if not view.slot.aligned:
            raise NeedsValues("the array is not aligned")
        return self._place(view.slot, False), view.offset

    def _number(self, name: str, number: Any, least: float = -math.inf, below: float = math.inf) -> Slot:
        return self._compiled(preparations.real_in_range, 0, *map(self._real, (number, least, below)), gives_real=True)

    def _integer(self, name: str, number: Any, least: int) -> Slot:
        if type(number) is not Scalar:
            raise NeedsValues(f"{number!r} is not a number")
        return self._compiled(preparations.integer_at_least, 0, (self._place(number.slot, False), 0), (-1, least))

    def _scalar(self, name: str, number: Any) -> Slot:
        if type(number) is Scalar:
            return self._slot(None, self._place(number.slot, True))
        if number.shape or number.dtype not in checks.REALS:
            raise NeedsValues(f"{number!r} is not one real number")
        size = -1, number.itemsize
        return self._compiled(preparations.loaded_real, 0, self._address(number), size, gives_real=True)

    def _indices(self, indices: View, name: str, limit: int, must_copy: bool = True) -> Slot:
        try:
            (stride,) = indices.reshape(-1, copy=False).strides
        except ValueError:
            raise NeedsValues("the indices are not evenly spaced") from None
        copies = must_copy or indices.dtype != checks.WORD or not indices.flags.c_contiguous
        limit = min(limit, np.iinfo(indices.dtype).max + 1)  # a negative index is read as one beyond that
        words = [(-1, word) for word in (indices.size, stride, indices.itemsize, limit, int(copies))]
        return self._compiled(preparations.indices_below, 8 * indices.size * copies, self._address(indices), *words)

    def _adam(self, step: Scalar, lr: Any, betas: Any, eps: Any, decay: Any, *flags_and_rule: Any) -> Slot:
        if step.kind is not int:
            raise NeedsValues("the step is no integer")
        beta1, beta2 = betas
        flags = [(-1, int(checks.flag("flag", flag))) for flag in flags_and_rule[:2]]
        power = -1, detached.c_address(ctypes.CDLL(None).pow)
        reals = map(self._real, (step, lr, beta1, beta2, eps, decay))
        return self._compiled(preparations.adam_factors, FACTOR_WORDS * dtypes.FLOAT64.itemsize, *reals, *flags, power)

    def _proximal(self, *numbers: Any) -> Slot:
        nbytes = FACTOR_WORDS * dtypes.FLOAT64.itemsize
        return self._compiled(preparations.proximal_factors, nbytes, *map(self._real, numbers))


_COUNTERPARTS: dict[Any, Callable[..., Slot]] = {
    float: lambda planner, number: planner._scalar("number", number),
    checks.integer: DetachedPlanner._integer,
    checks.number: DetachedPlanner._number,
    checks.scalar: DetachedPlanner._scalar,
    loss.checked_delta: lambda planner, delta: planner._number("delta", delta, math.ulp(0)),
    row_losses.within_classes: lambda planner, *args: planner._indices(*args, must_copy=False),
    sparse.within_rows: DetachedPlanner._indices,
    update.packed_adam: DetachedPlanner._adam,
    update.proximal_factors: DetachedPlanner._proximal,
}
