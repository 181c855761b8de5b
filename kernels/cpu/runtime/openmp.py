"""Parallel regions on the OpenMP runtime that the rest of the process uses, and so on PyTorch's threads.

Idle OpenMP threads spin for milliseconds, so a second pool beside them gets only part of each core. Numba's OpenMP
layer would reach the same threads. But Numba has one layer for the whole process, which is TBB wherever that can be
loaded, and its wheels cannot use the copy of the runtime that PyTorch brings if the system has none.
"""

import contextlib
import ctypes
import os
import threading
import time

from hotloop.kernels.cpu.jit.compiler import load_llvm_text

# `parallel_for` has the signature of a Numba threading layer's entry point, of which the launcher needs only this: each
# thread calls `worker(&its_number, null, null, data)`. The runtime may give fewer threads than `count`.
_PARALLEL_FOR = """
define internal void @member(ptr %call) {{
  %worker = load ptr, ptr %call
  %data_at = getelementptr ptr, ptr %call, i64 1
  %data = load ptr, ptr %data_at
  %number = call i32 inttoptr (i64 {thread_number} to ptr)()
  %wide = sext i32 %number to i64
  %number_at = alloca i64
  store i64 %wide, ptr %number_at
  call void %worker(ptr %number_at, ptr null, ptr null, ptr %data)
  ret void
}}

define void @{name}(ptr %worker, ptr %args, ptr %sizes, ptr %steps, ptr %data, i64 %axes, i64 %arrays, i32 %count) {{
  %call = alloca [2 x ptr]
  store ptr %worker, ptr %call
  %data_at = getelementptr ptr, ptr %call, i64 1
  store ptr %data, ptr %data_at
  call void inttoptr (i64 {parallel} to ptr)(ptr @member, ptr %call, i32 %count, i32 0)
  ret void
}}
"""
_PAUSE_SOFT = 1  # omp_pause_soft
_entry_points: dict[int | None, int] = {}  # `parallel_for`, by the address of a runtime's `GOMP_parallel`


def _runtime() -> ctypes.CDLL | None:
    """The runtime whose symbols are global, as PyTorch's are; or else GNU's, which a later PyTorch will share."""
    for name in (None, "libgomp.so.1") if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name), "GOMP_parallel"):  # LLVM's and Intel's have it too
                return library
    return None


def parallel_for() -> int | None:
    """The address of the function that runs a launch's threads, or None if there is no OpenMP runtime."""
    if (runtime := _runtime()) is None:
        return None
    parallel, thread_number = (
        ctypes.cast(function, ctypes.c_void_p).value for function in (runtime.GOMP_parallel, runtime.omp_get_thread_num)
    )
    if parallel not in _entry_points:
        name = f"hotloop_parallel_for_{parallel}"
        text = _PARALLEL_FOR.format(name=name, parallel=parallel, thread_number=thread_number)
        _entry_points[parallel] = load_llvm_text(text, name)
        if hasattr(runtime, "omp_pause_resource_all"):
            # GNU's runtime would wait in a forked child for threads that only the parent has. This ends them first;
            # the parent's next parallel region starts new ones.
            os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(_PAUSE_SOFT))
    return _entry_points[parallel]


class SpinLimiter:
    """Makes the idle threads of GNU's runtime go to sleep at once, so that they leave their cores to other processes.

    Using fewer threads ourselves is not enough in a PyTorch model, whose own operations wake them all. The runtime has
    no function for this, but it stops spinning while it has more threads than there are cores. So a Python thread opens
    an empty parallel region, and the extra OpenMP thread that this starts sleeps until that Python thread ends.
    """

    def __init__(self) -> None:
        self._deadline = 0.0
        self._holder: threading.Thread | None = None

    def limit_until(self, deadline: float) -> None:
        """Limit spinning until `deadline`, a value of `time.monotonic` that replaces any earlier one."""
        self._deadline = deadline
        if _entry_points and deadline > time.monotonic() and not (self._holder and self._holder.is_alive()):
            self._holder = threading.Thread(target=self._hold_extra_thread, name="hotloop spin limiter", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python is ending, or may start no more threads
                self._holder.start()

    def _hold_extra_thread(self) -> None:
        if (runtime := _runtime()) is not None:
            runtime.GOMP_parallel(runtime.omp_get_thread_num, None, 2, 0)  # any harmless function will do as the body
            while time.monotonic() < self._deadline:
                time.sleep(0.1)
