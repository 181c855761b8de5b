"""What the loop asks of the processes that share its work. This class is one process alone; `mpi` has several."""

import contextlib
from typing import Any

from hotloop.layers.networks.network import Network
from hotloop.optim import Optimizer

from .interrupts import Guard

_ALONE = contextlib.nullcontext()


class Team:
    rank, size = 0, 1

    def share(self, rows: int) -> slice:
        """This rank's rows of a batch. The first ranks get one more, so rank 0 always has some."""
        each, more = divmod(rows, self.size)
        start = self.rank * each + min(self.rank, more)
        return slice(start, start + each + (self.rank < more))

    def checking(self) -> contextlib.AbstractContextManager[None]:
        """Round the checks of the arguments."""
        return contextlib.nullcontext()

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Round the work."""
        return contextlib.nullcontext()

    def agree(self, **options: Any) -> None:
        """Raise unless all ranks have the same."""

    def align(self, net: Network, opt: Optimizer | None) -> None:
        """Give all ranks the state of the first."""

    def check_aligned(self, net: Network) -> None:
        """Raise unless they still have it."""

    def from_first(self, value: Any) -> Any:
        return value

    def gathered(self, value: Any) -> list[Any]:
        return [value]

    def gathered_counts(self, count: int) -> list[int]:
        return [count]

    def summed(self, values: list[float]) -> list[float]:
        return values

    def sharing(self, rows: int) -> contextlib.AbstractContextManager[None]:
        """Round a pass on this rank's `rows` of a batch, so that layers can reach the ranks that have the others.

        All ranks enter it, also those that have no rows and make no pass.
        """
        return _ALONE

    def sum_gradients(self, net: Network, rows: int, total: int, values: list[float]) -> list[float]:
        """After a backward pass on `rows` of a batch's `total`, which may be none. Returns `summed(values)`."""
        return values

    def stops(self, net: Network, guard: Guard) -> bool:
        """Between two steps: whether any rank's callback has asked to stop. A Ctrl-C that was held back comes now."""
        guard.release()
        return net.stop_training
