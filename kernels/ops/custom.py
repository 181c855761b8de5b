"""Launching one CPU kernel on real arrays, as a plan of one step."""

from typing import Any

from hotloop.kernels.core.checks import DType
from hotloop.kernels.core.plan import Planner
from hotloop.kernels.core.views import Scalar, View
from hotloop.kernels.cpu.runtime.launcher import Kernel, Schedule

from .dispatch import plan_for


def launch(kernel: Kernel, dtype: DType, schedule: Schedule, *args: Any) -> None:
    """Run every item. Each pointer takes a NumPy array, which is not checked."""

    def describe(planner: Planner) -> None:
        slots = [(planner.given(), kind) for kind in kernel.parameters[1:]]
        given = [Scalar(slot) if kind in (int, float) else View(slot, (), (), dtype) for slot, kind in slots]
        planner.add_step((kernel, dtype, schedule), tuple(given))

    plan_for((kernel, dtype, bytes(schedule)), None, describe).run([*args])
