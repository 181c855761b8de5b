"""Locks on memory rather than on array objects, so that all views of a variable share one."""

import contextlib
import os
import threading
from collections.abc import Iterator

from numpy.lib.array_utils import byte_bounds

from . import checks
from .checks import Array
from .devices import outline, wait_for

_NO_LOCK = contextlib.nullcontext()
_changed = threading.Condition()
_spans: list[tuple[int, int]] = []  # the address ranges that are locked


def _after_fork() -> None:
    global _changed, _spans
    _changed, _spans = threading.Condition(), []  # their holders do not exist here


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _holding(array: Array) -> Iterator[None]:
    span, changed, spans = byte_bounds(outline(array)), _changed, _spans
    try:
        with changed:
            changed.wait_for(lambda: all(span[1] <= start or stop <= span[0] for start, stop in spans))
            spans.append(span)
        yield
        wait_for(array)  # the next holder may have another stream
    finally:
        with changed:
            spans[:] = [other for other in spans if other is not span]
            changed.notify_all()


def held(var: checks.Tensor, wanted: bool) -> contextlib.AbstractContextManager[None]:
    """If `wanted`, a lock on the address range of `var`, which waits for any thread that holds a part of it."""
    return _holding(checks.view("var", var)) if wanted else _NO_LOCK
