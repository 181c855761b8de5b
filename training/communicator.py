"""The collective operations that the loop needs. `Communicator` serves one process, and `mpi` has one for several."""

import contextlib
from typing import Any

from hotloop.layers.networks.network import Network
from hotloop.optim import Optimizer

from .interrupts import InterruptGuard

_NOTHING_TO_DO = contextlib.nullcontext()


class Communicator:
    """The communicator of a process that works alone. All ranks must call the same methods in the same order."""

    rank, size = 0, 1

    def rows_of_rank(self, rows: int) -> slice:
        """This rank's rows of a batch. The first ranks get one more than the others, so rank 0 always has some."""
        each, more = divmod(rows, self.size)
        start = self.rank * each + min(self.rank, more)
        return slice(start, start + each + (self.rank < more))

    def checking_arguments(self) -> contextlib.AbstractContextManager[None]:
        """A context in which an exception on any rank is raised on all of them."""
        return _NOTHING_TO_DO

    def running(self) -> contextlib.AbstractContextManager[None]:
        """A context for the work itself, in which an exception on one rank ends the whole job."""
        return _NOTHING_TO_DO

    def check_same(self, **options: Any) -> None:
        """Raise unless all ranks have the same values for these options."""

    def synchronise(self, net: Network, opt: Optimizer | None) -> None:
        """Give all ranks the parameters, the random state and the optimiser's state of rank 0."""

    def check_synchronised(self, net: Network) -> None:
        """Raise if the ranks' parameters have drifted apart."""

    def broadcast(self, value: Any) -> Any:
        """The value that rank 0 has given."""
        return value

    def allgather(self, value: Any) -> list[Any]:
        """The value of each rank."""
        return [value]

    def allgather_count(self, count: int) -> list[int]:
        """`allgather` for an integer, which is cheap enough for every step."""
        return [count]

    def allreduce(self, values: list[float]) -> list[float]:
        """The sum of each value over the ranks."""
        return values

    def sharing_batch(self, rows: int) -> contextlib.AbstractContextManager[None]:
        """A context for a pass on this rank's `rows` of a batch, in which layers can reach the ranks with the others.

        All ranks enter it, also those that have no rows and make no pass.
        """
        return _NOTHING_TO_DO

    def sum_gradients(self, net: Network, rows: int, total: int, values: list[float]) -> list[float]:
        """Add up the ranks' gradients, after a backward pass on `rows` of a batch's `total`, which may be none.

        Returns `allreduce(values)`, which travel in the same exchange.
        """
        return values

    def should_stop(self, net: Network, guard: InterruptGuard) -> bool:
        """Whether a callback on any rank has asked to stop. A Ctrl-C that was held back is raised here."""
        guard.release()
        return net.stop_training
