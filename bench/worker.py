"""A process for calls that may crash or hang. After a faulty kernel, CUDA refuses all further work of its process."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self


class Failure(Exception):
    """A call has raised an exception, has ended its process, or has taken too long."""


def _serve(pipe: Connection) -> None:
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(function(*args))
        except Exception as error:
            pipe.send(Failure(f"{type(error).__name__}: {error}"))
            raise


class Worker:
    """Within a `with`, makes calls in another process, which is replaced after each `Failure`."""

    def __init__(self, seconds: float) -> None:
        """`seconds` is the limit for each call, which includes the start of a new process."""
        self._seconds, self._process = seconds, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop()

    def _stop(self, patience: float = 0) -> int | None:
        """End the process, if it does not do so within `patience` seconds. Returns its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.join(patience)
        process.kill()
        process.join()
        self._pipe.close()
        return process.exitcode

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`. The traceback of an exception goes to the standard error stream."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end,), daemon=True)
            self._process.start()
            other_end.close()
        try:
            self._pipe.send((function, args))
            if not self._pipe.poll(self._seconds):
                self._stop()
                raise Failure(f"there was no result within {self._seconds:g} s")
            result = self._pipe.recv()
        except (EOFError, OSError):
            raise Failure(f"the process ended with status {self._stop(patience=5)}") from None
        if isinstance(result, Failure):
            self._stop(patience=5)
            raise result
        return result
