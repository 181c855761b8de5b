"""A GPU for the tests. The kernels' own IR runs on the CPU, under CuPy's own arrays, through the real launcher.

- `translation` compiles the IR for the CPU, and `fibers.c` runs its threads.
- `assembling` checks what each kernel that is used becomes on a real GPU.
- `driver` stands in for CuPy's bindings of the driver, `arrays` for its copies and fills, and `graphs` for CUDA graphs.

It shows nothing about NVVM's code generation, libdevice's accuracy, the memory model, or time.
"""

from . import arrays, driver, graphs
from .driver import ORDERS, gpu

__all__ = ["ORDERS", "gpu", "install"]


def install():
    driver.install()
    arrays.install()
    graphs.install()
