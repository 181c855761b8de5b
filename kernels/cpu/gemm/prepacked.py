"""Launching a kernel whose phase 0 packs its weights, which a `kernels.pack` snapshot needs only once."""

from collections.abc import Hashable
from typing import Any

from hotloop.kernels.core import layout, packing
from hotloop.kernels.core.devices import Array
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule


def packed_panels(
    snapshot: Scalar, w: Array, form: Hashable, nbytes: int, kernel: Kernel, schedule: Schedule, *args: Any,
    keeps_dtype: bool = False,
) -> Array:  # fmt: skip
    """The `nbytes` that phase 0 of the kernel writes to its last argument, in a way that `form` identifies.

    Of the arrays in `args`, that phase reads only `w`. The panels of a narrow w are float32, unless it `keeps_dtype`.
    """
    places = [place for place, arg in enumerate(args) if arg is w]
    others = [arg.dtype if isinstance(arg, View) else None if isinstance(arg, tuple) else arg for arg in args]

    def pack(weights: Array) -> Array:
        like = weights if keeps_dtype else layout.widened(weights)
        panels = layout.empty((nbytes // like.itemsize,), like)
        given = [weights if place in places else arg for place, arg in enumerate(others)]
        first = Schedule(schedule.first, scratch_bytes=schedule.scratch_bytes, work=schedule.work)
        kernel.add_step(weights.dtype, first, *given, panels)
        return panels

    return packing.packed_form(snapshot, w, form, pack)


def add_step(
    snapshot: Scalar | None, w: Array, form: Hashable, nbytes: int, kernel: Kernel, schedule: Schedule, *args: Any,
    keeps_dtype: bool = False,
) -> None:  # fmt: skip
    """The kernel's last argument, added here, is the packed weights. If that is null, it packs into shared memory.

    With a snapshot, the later phases get a null `w`, and lack the first `nbytes` of the shared memory.
    """
    if snapshot is None or not schedule.first:
        return kernel.add_step(w.dtype, schedule, *args, w.dtype if keeps_dtype else None)
    rest = Schedule.from_buffer_copy(schedule)
    rest.first, rest.shared_bytes = 0, schedule.shared_bytes - nbytes
    panels = packed_panels(snapshot, w, form, nbytes, kernel, schedule, *args, keeps_dtype=keeps_dtype)
    kernel.add_step(w.dtype, rest, *[w.dtype if arg is w else arg for arg in args], panels)
