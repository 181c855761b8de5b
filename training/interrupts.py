"""Holding Ctrl-C back until a step has ended."""

import signal
import threading
from types import FrameType
from typing import Any, Self

FREE, PASSING, UPDATING = range(3)


class Guard:
    """Its user sets `stage`. While that is not FREE, Ctrl-C waits for `release`.

    A pass changes no parameter and may be long, so a second Ctrl-C gets through it. None gets through an update.
    """

    def __init__(self) -> None:
        self.stage, self.pending = FREE, False
        self._handler: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(found := signal.getsignal(signal.SIGINT)):
            self._handler = found
            signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        if kind is None:
            self.release()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        at_once = self.stage == FREE or (self.stage == PASSING and self.pending)
        self.pending = not at_once
        if at_once:
            self._handler(number, frame)

    def release(self) -> None:
        self.stage = FREE
        if self.pending:
            self._receive(signal.SIGINT, None)
