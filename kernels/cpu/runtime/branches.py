"""Independent parts of a plan side by side, each on one thread.

That pays where threads that share one part would have to meet very often, as in a recurrent layer on a few sequences.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hotloop.kernels.core.plan import Planner, Step
from hotloop.kernels.core.views import Scalar
from hotloop.kernels.cpu.jit.compiler import ANY_DTYPE
from hotloop.kernels.cpu.jit.integers import round_up
from hotloop.kernels.cpu.jit.memory import Ints, address_of, call

from .launcher import PAGE_BYTES, Item, Kernel, Schedule
from .runner import bits_of
from .threads import Following

# A branch is a row of words: for each step these, and then its arguments. A length of 0 ends it.
_LENGTH, _ENTRY, _ITERATIONS, _ITEMS = range(4)
_HEAD = _ITEMS + 4  # the items of each phase


@Kernel
def run_branch(item: Item, branches: Ints, shared_bytes: int) -> None:
    """Run all items of each step of a branch in turn. `branches` starts with the place of each one's row."""
    step, shared = branches + branches[item.number], address_of(item.shared) + item.number * shared_bytes
    while step[_LENGTH]:
        for phase in range(_HEAD - _ITEMS):
            for iteration in range(step[_ITERATIONS] if phase == 1 else 1):
                call(step[_ENTRY], step + _HEAD, phase, iteration, 0, step[_ITEMS + phase], item.scratch, shared)
        step += step[_LENGTH]


def _words(steps: Sequence[Step]) -> Iterator[Any]:
    for (kernel, dtype, schedule), arguments in steps:
        yield from (_HEAD + len(arguments), kernel.address(dtype), max(schedule.iterations, 1))
        yield from (schedule.first, schedule.second, schedule.third, schedule.fourth)
        for parameter, argument in zip(kernel.parameters[1:], arguments, strict=True):
            if isinstance(argument, tuple) or (parameter is float and isinstance(argument, Scalar)):
                raise TypeError(f"a branch's kernels must take no table and no run-time real, but {kernel.name} does")
            yield bits_of(argument) if parameter is float else argument
    yield 0


def side_by_side(planner: Planner, branches: Sequence[Callable[[], Any]]) -> None:
    """Add one step that does what these functions add. None may read or write what another writes."""
    with Following(1):
        planned = [planner.steps_of(branch) for branch in branches]
    starts, words = [], list[Any]()
    for steps in planned:
        starts.append(len(planned) + len(words))
        words += _words(steps)
    schedules = [step.launch[2] for steps in planned for step in steps]
    shared_bytes = round_up(max(schedule.shared_bytes for schedule in schedules), PAGE_BYTES)
    schedule = Schedule(len(planned), shared_bytes=len(planned) * shared_bytes, work=sum(s.work for s in schedules))
    schedule.scratch_bytes = max(schedule.scratch_bytes for schedule in schedules)
    run_branch.add_step(ANY_DTYPE, schedule, (*starts, *words), shared_bytes)
