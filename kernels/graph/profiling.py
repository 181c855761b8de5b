"""Timing each node of the programs that run. Only a program that is planned within `profiled` has the steps for it."""

import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.kernels.core.plan import Plan, Planner, plans
from hotloop.kernels.cpu import clock

from .ir import Node

Log = list[tuple[Node, float]]  # the nodes that have run, in order, with their seconds
PlanNode = Callable[[Node, list[Any]], Sequence[Any]]  # adds a node's steps for the views of its inputs

_log = contextvars.ContextVar[Log | None]("log", default=None)


@contextlib.contextmanager
def profiled() -> Iterator[Log]:
    """A log, to which each run of a program adds its nodes. All cached plans are dropped, before and after."""
    log: Log = []
    token = _log.set(log)
    plans.clear()
    try:
        yield log
    finally:
        _log.reset(token)
        plans.clear()


def foreign_call(node: Node) -> Callable[..., Sequence[Any]]:
    """The function that runs a foreign node. Within `profiled`, it also logs the node."""
    if (log := _log.get()) is None:
        return node.op.call

    def timed(*inputs: Any) -> Sequence[Any]:
        start = time.perf_counter()
        results = node.op.call(*inputs)
        log.append((node, time.perf_counter() - start))
        return results

    return timed


class Stopwatch:
    """Has a stage's plan read the clock when it starts, and after each node that has steps."""

    def __init__(self, planner: Planner, log: Log) -> None:
        self._planner, self._log = planner, log
        self._nodes, self._readings = list[Node](), [clock.add_reading(planner)]

    def timing(self, plan_node: PlanNode) -> PlanNode:
        def plan_and_read(node: Node, inputs: list[Any]) -> Sequence[Any]:
            excerpt = self._planner.excerpt(lambda: plan_node(node, inputs))
            if excerpt.steps:
                self._nodes.append(node)
                self._readings.append(clock.add_reading(self._planner))
            return excerpt.results

        return plan_and_read

    def logging(self, plan: Plan) -> Plan:
        """The finished plan, whose runs now log their nodes."""

        def launch(slots: list[Any]) -> None:
            plan.launch(slots)
            seconds, nanoseconds = np.diff(self._readings, axis=0).T
            self._log.extend(zip(self._nodes, (seconds + nanoseconds / 1e9).tolist(), strict=True))

        return dataclasses.replace(plan, launch=launch)


def stopwatch(planner: Planner) -> Stopwatch | None:
    """A stopwatch for a stage that is about to be planned, if that is within `profiled`."""
    return None if (log := _log.get()) is None else Stopwatch(planner, log)
