"""`python -m hotloop.interop.c.objects FOLDER PART PARTS DTYPE ...` compiles a share of the library's routines.

It is a process of its own because the target CPU is fixed when hotloop is imported.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.kernels.cpu.jit.compiler import Routine

from . import declarations


def main(folder: str, part: str, parts: str, *dtypes: str) -> None:
    text, routines = declarations.header([*map(np.dtype, dtypes)])
    if part == "0":
        Path(folder, "kernels.h").write_text(text)
    pending: list[tuple[Routine, Any]] = routines[int(part) :: int(parts)]
    while pending:
        routine, dtype = pending.pop()
        callees, code = routine.object_file(dtype, for_library=True)
        (partial := Path(folder, f"{part}.part")).write_bytes(code)  # another process may have the same callee
        partial.replace(partial.with_name(f"{routine.symbol(dtype)}.o"))
        pending += [callee for callee in callees if callee not in routines]


if __name__ == "__main__":
    main(*sys.argv[1:])
