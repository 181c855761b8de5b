"""Running one of the CPU back end's own kernels, without an operation round it."""

import numpy as np

from hotloop.kernels.ops.dispatch import new_planner


def launch(kernel, dtype, schedule, *args):
    """Run every item. Each pointer takes a NumPy array, which is not checked."""
    planner = new_planner(None)
    given = [planner.like(planner.given(), arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    kernel.add_step(dtype, schedule, *given)
    planner.finish(None).run([arg for arg in args if isinstance(arg, np.ndarray)])
