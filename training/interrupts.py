"""Holding Ctrl-C back until a step has ended, so that it leaves no update half made."""

import signal
import threading
from types import FrameType
from typing import Any, Self

BETWEEN_STEPS, IN_PASS, IN_UPDATE = range(3)


class InterruptGuard:
    """A handler of Ctrl-C. The loop sets its `stage`, and unless that is BETWEEN_STEPS, Ctrl-C waits for `release`.

    A pass changes no parameter and may be long, so a second Ctrl-C interrupts it. Nothing interrupts an update.
    """

    def __init__(self) -> None:
        self.stage, self.pending = BETWEEN_STEPS, False
        self._handler: Any = None

    def __enter__(self) -> Self:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(handler):
            self._handler = handler
            signal.signal(signal.SIGINT, self._receive)
        return self

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        if kind is None:
            self.release()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        at_once = self.stage == BETWEEN_STEPS or (self.stage == IN_PASS and self.pending)
        self.pending = not at_once
        if at_once:
            self._handler(number, frame)

    def release(self) -> None:
        """End the step, and deliver a Ctrl-C that has been held back."""
        self.stage = BETWEEN_STEPS
        if self.pending:
            self._receive(signal.SIGINT, None)
