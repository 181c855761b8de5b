"""Compiling the kernels for another machine, which llvmlite's wheels can do. The code cannot run in this process.

As a program, with a triple and a CPU for arguments, it compiles into the disk cache each routine that a line names.
"""

import os
import sys

import llvmlite.binding as llvm


def compile_for(triple, cpu):
    """Make Numba and hotloop, which must not have been imported yet, take this process for one on that machine."""
    assert "numba" not in sys.modules
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="", HOTLOOP_VECTOR_BITS="")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple


def serve():
    """Answer each line of a routine's name and a variant with whether this process knows that routine."""
    from hotloop import _warmup
    from hotloop.kernels.cpu.jit.compiler import variant_of_tag

    routines = _warmup._routines()
    for line in sys.stdin:
        name, tag = line.split()
        if name in routines:
            routines[name].object_file(variant_of_tag(tag))
        print(name in routines, flush=True)


if __name__ == "__main__":
    compile_for(*sys.argv[1:])
    serve()
