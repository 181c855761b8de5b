"""A user's kernel as the launcher runs it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from numba import types

from hotloop.kernels.cpu.jit.compiler import Variant
from hotloop.kernels.cpu.jit.memory import Ints, Ptr
from hotloop.kernels.cpu.jit.pointers import DTYPES, Parameter, fixed_pointer_type
from hotloop.kernels.cpu.runtime.launcher import Item, Kernel


class CustomKernel(Kernel):
    """A kernel whose steps have one more argument than its function: the table of a `runner.CountedSchedule`."""

    def __init__(self, function: Callable[..., None], declared: Sequence[Parameter]) -> None:
        super().__init__(function, "custom_" + re.sub(r"\W", "_", function.__name__, flags=re.ASCII)[:64])
        self.declared = declared
        self.parameters = [Item, *(parameter.kind for parameter in declared), Ints]
        self.pointers = [parameter.name for parameter in declared if parameter.kind is Ptr]

    def parameter_types(self, annotations: list[Any], variant: Variant) -> list[types.Type]:
        kinds = annotations[:-1]
        others = iter(super().parameter_types([kind for kind in kinds if kind not in DTYPES], variant))
        return [fixed_pointer_type(kind) if kind in DTYPES else next(others) for kind in kinds]
