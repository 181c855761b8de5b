"""The process-wide settings that planners read. Changing one drops all plans."""

import ctypes

from . import checks
from .plan import plans

CONV_ALGORITHMS = "auto", "direct", "winograd"
_conv_algorithm, _allow_tf32 = "auto", False
# How often the algorithm or the number of threads has been set. Compiled code that keeps plans reads this.
changes = ctypes.c_int64()


def set_conv_algorithm(algorithm: str) -> None:
    """Set what `algorithm="auto"` means in this process: "auto", the cheapest by a cost model, or "direct"."""
    global _conv_algorithm
    _conv_algorithm = checks.choice("algorithm", algorithm, CONV_ALGORITHMS[:2])
    plans.clear()
    changes.value += 1


def get_conv_algorithm() -> str:
    return _conv_algorithm


def set_allow_tf32(allowed: bool) -> None:
    """Allow float32 GEMMs on a GPU to round their operands to TF32, for the tensor cores. It is off at first."""
    global _allow_tf32
    _allow_tf32 = checks.flag("allowed", allowed)
    plans.clear()


def get_allow_tf32() -> bool:
    return _allow_tf32
