"""Adding a user's forward or backward function to a plan.

The function is called with views, so that its launches become the plan's steps. If it needs the arrays' values, or has
arrays of its own, the plan instead calls it in each run, with NumPy arrays.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.kernels.core import dtypes
from hotloop.kernels.core.checks import DType, Shape
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.views import NeedsValues, View, symbols
from hotloop.kernels.ops.custom import as_copied, row_major
from hotloop.kernels.ops.dispatch import Interceptor
from hotloop.kernels.ops.records import Named


class Absent(NamedTuple):
    """An array that the function takes although the framework has none: zeros if it is read, or else spare memory."""

    shape: Shape
    dtype: DType


class _Trial(Interceptor):
    """A planner that is dropped. It gives up on a function that hands an operation a writeable array of its own.

    A plan would keep that array, with whatever the last run left in it, and share it among threads.
    """

    _is_nested = False

    def intercept(self, operation: Any, function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
        if self._is_nested:
            return function(*bound.args, **bound.kwargs)
        values = [*bound.args, *bound.kwargs.values()]
        is_kept = any(symbol.slot in self._constants and symbol.slot.writeable for symbol in symbols(values))
        if is_kept or any(hasattr(value, "__dlpack__") for value in values):
            raise NeedsValues("the function has arrays of its own")
        self._is_nested = True
        try:
            return function(*bound.args, **bound.kwargs)
        finally:
            self._is_nested = False

    def stand_ins(self, arrays: Named) -> dict[str, Any]:
        """The arrays, with views in this plan for those in another."""
        moved = dict(arrays)
        for name, view in arrays.items():
            if isinstance(view, View):
                moved[name] = self.held_by(self.given(), view.shape, view.strides, view.dtype, view.slot.device)
                moved[name].slot.aligned = view.slot.aligned
        return moved


class Pass(NamedTuple):
    """A function that reads some arrays and fills others. It gets them all in row-major order."""

    title: str  # for errors
    function: Callable[..., Any]
    zeroes: bool  # whether the arrays that it fills start as zeros

    def add_to(self, planner: Planner, read: Named, written: Named, options: Named) -> None:
        """`read` and `written` hold a view, an `Absent` or None for each of the function's arrays, by name."""
        others = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
        others |= {name: None for name, array in {**read, **written}.items() if array is None}
        read, written = ({name: a for name, a in arrays.items() if a is not None} for arrays in (read, written))
        if self._is_plannable(_Trial(planner.backend, planner.device), read, written, others):
            self._add_steps(planner, read, written, others)
        else:
            planner.prepare(
                functools.partial(self._run, [*read], [*written], others), *read.values(), *written.values()
            )

    def _is_plannable(self, trial: _Trial, read: Named, written: Named, others: Named) -> bool:
        try:
            self._add_steps(trial, trial.stand_ins(read), trial.stand_ins(written), others)
        except Exception as error:
            # Python, NumPy and Numba all name a view's class when they refuse one.
            is_about_a_view = View.__name__ in str(error) or isinstance(getattr(error, "obj", None), View)
            if isinstance(error, NeedsValues) or is_about_a_view:
                return False
            raise
        return True

    def _add_steps(self, planner: Planner, read: Named, written: Named, others: Named) -> None:
        views: dict[str, Any] = {}
        for name, array in {**read, **written}.items():
            views[name] = planner.empty(*array) if isinstance(array, Absent) else row_major(array)
            if isinstance(array, Absent) if name in read else self.zeroes:
                planner.backend.copying.fill_with(as_copied(views[name]), 0)
            views[name].slot.writeable = name in written
        made = planner.excerpt(lambda: self.function(**views, **others))
        self._check_returned(made.results, lambda part: any(part.slot is views[name].slot for name in written))
        reached = {symbol.slot for step in made.steps for symbol in symbols(step.arguments)}
        missed = [name for name, view in written.items() if isinstance(view, View) and view.slot not in reached]
        if missed and all(view.size for view in views.values()):
            raise ValueError(f"{self.title} must write {missed[0]}, but passes it to no kernel")

    def _run(self, read: Sequence[str], written: Sequence[str], others: Named, *given: Any) -> None:
        """Call the function on NumPy arrays. Nothing tells what it writes, so what it leaves out is 0 or NaN."""
        arrays = {}
        for name, array in zip([*read, *written], given, strict=True):
            if isinstance(array, Absent):
                array = np.zeros(array.shape, dtypes.in_numpy(array.dtype))
            if name in read:
                array = (array if array.flags.c_contiguous and array.flags.aligned else array.copy()).view()
                array.flags.writeable = False
            else:
                is_nan = not self.zeroes and dtypes.is_real(array.dtype)
                array.reshape(-1).view(np.uint8).fill(0xFF if is_nan else 0)
            arrays[name] = array
        returned = self.function(**arrays, **others)
        self._check_returned(returned, lambda part: any(np.may_share_memory(part, arrays[name]) for name in written))

    def _check_returned(self, returned: Any, is_written: Callable[[Any], bool]) -> None:
        for part in returned if isinstance(returned, tuple | list) else [returned]:
            if part is not None and not (isinstance(part, View | np.ndarray) and (not part.size or is_written(part))):
                raise TypeError(f"{self.title} must write into the arrays that it is given, but returns another value")
