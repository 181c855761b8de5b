"""What a pass over the data prints."""

import sys
from types import TracebackType
from typing import Self

from tqdm.auto import tqdm


def _text(logs: dict[str, float]) -> str:
    return "  ".join(f"{key} {value:.4f}" for key, value in logs.items())


class Progress:
    """`verbose` 0 is silent, 2 prints a line at the end, and 1 also shows a bar meanwhile, unless output is a file."""

    def __init__(self, title: str, batches: int, verbose: int) -> None:
        self._title, self._verbose = title, verbose
        hide = True if verbose != 1 else False if "ipykernel" in sys.modules else None  # None: if not a terminal
        self._bar = tqdm(total=batches, desc=title, unit="batch", leave=False, file=sys.stdout, disable=hide)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.close()

    def advance(self, logs: dict[str, float]) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(_text(logs), refresh=False)
            self._bar.update()

    def finish(self, logs: dict[str, float]) -> None:
        self._bar.close()
        if self._verbose:
            print(f"{self._title}  {_text(logs)}".rstrip(), flush=True)
