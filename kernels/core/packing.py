"""Weights that are packed once and used many times."""

from collections.abc import Hashable
from typing import Any

from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule

from . import checks, devices, layout
from .checks import Array, DType, Shape, Tensor

# A snapshot takes no further form once its forms have reached both this multiple of its weights and these bytes.
_MOST_TIMES, _LEAST_BYTES = 8, 1 << 20


class Packed:
    """What `pack` returns: a private copy of some weights, and the packed forms of it that kernels have asked for."""

    def __init__(self, w: Tensor) -> None:
        w = checks.real("w", w)
        self._weights = layout.copy(w, layout.empty(w.shape, w, layout.order_of(w)))
        if not devices.on_gpu(w):
            self._weights.flags.writeable = False
        self._forms: dict[Hashable, Array] = {}

    @property
    def shape(self) -> Shape:
        return self._weights.shape

    @property
    def dtype(self) -> DType:
        return self._weights.dtype

    def _arrays(self) -> list[Array]:
        return [self._weights, *self._forms.values()]

    def _keep(self, form: Hashable, packed: Array) -> None:
        """Keep a new form if there is room. Old ones stay, because recorded calls refer to them."""
        weights, *forms = self._arrays()
        if sum(own.nbytes for own in forms) < max(_MOST_TIMES * weights.nbytes, _LEAST_BYTES):
            self._forms[form] = packed

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self._weights,)  # the forms suit this process's vector width only


@devices.placed
def pack(w: Tensor) -> Packed:
    """A snapshot of `w`, which `conv` takes as its w, `matmul` as its b, and the recurrent kernels as w_ih or w_hh.

    Kernels rearrange their weights in every call. A snapshot keeps that work from its first use, which pays where the
    batch is small. Later changes to `w` do not reach it.
    """
    return w if isinstance(w, Packed) else Packed(w)


def unwrap(name: str, w: Tensor | Packed, like: Array) -> tuple[Array, Packed | None]:
    """The checked weights, and the snapshot that they come from, if any."""
    snapshot = w if isinstance(w, Packed) else None
    return checks.real(name, w if snapshot is None else snapshot._weights, like), snapshot


def kept_form(snapshot: Packed, form: Hashable, size: int, kernel: Kernel, schedule: Schedule, *args: Any) -> Array:
    """The `size` bytes that phase 0 of the kernel packs into its last argument, in a way that `form` identifies."""
    if (panels := snapshot._forms.get(form)) is None:
        dtype = snapshot.dtype
        panels = layout.empty((size // dtype.itemsize,), dtype)
        kernel.launch(
            dtype, Schedule(schedule.first, scratch_bytes=schedule.scratch_bytes, work=schedule.work), *args, panels
        )
        snapshot._keep(form, panels)
    return panels


def launch(
    kernel: Kernel, dtype: DType, schedule: Schedule, snapshot: Packed | None, form: Hashable, size: int, *args: Any
) -> None:
    """Launch a kernel whose phase 0 packs its weights, as for `kept_form`.

    The kernel's last argument, added here, is where they go; if that is null, it uses its shared memory.
    """
    if snapshot is None or not schedule.first:
        return kernel.launch(dtype, schedule, *args, None)
    rest = Schedule.from_buffer_copy(schedule)
    rest.first = 0
    kernel.launch(dtype, rest, *args, kept_form(snapshot, form, size, kernel, schedule, *args))
