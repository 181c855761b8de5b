"""`hotloop export`: the kernels' object files and the C files of this folder, linked."""

import concurrent.futures
import importlib.resources
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hotloop.kernels.core import checks, disk_cache
from hotloop.kernels.cpu.runtime import threads

LIBRARY, HEADER = "libhotloop.so", "hotloop.h"
_MOST_PROCESSES = 8
_PROBE = "from hotloop.kernels.cpu.jit import target; target.machine()"


class ExportError(RuntimeError):
    """A compiler is missing, or has failed."""


def _run(command: Sequence[str], folder: str, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if result.returncode:
        raise ExportError(f"{shlex.join(command[:3])} ... failed:\n{result.stderr[-2000:]}")
    return result.stderr


def _environment(cpu: str | None, folder: str) -> dict[str, str]:
    """The environment of the processes that compile."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # "" is the current folder
    env = {**os.environ, "PYTHONPATH": paths, "HOTLOOP_CACHE_DIR": str(disk_cache.get_cache_dir().absolute())}
    if cpu is not None:
        env |= {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": "", "HOTLOOP_VECTOR_BITS": ""}
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE], cwd=folder, env=env, capture_output=True, text=True
        )
        if not re.fullmatch(r"[\w.-]+", cpu) or probe.returncode or "not a recognized processor" in probe.stderr:
            raise ValueError(f"cpu must be LLVM's name for a CPU of this architecture, such as x86-64-v3; got {cpu!r}")
    return env


def export(folder: str | os.PathLike[str], cpu: str | None = None, dtypes: Sequence[str] = checks.REAL_NAMES) -> None:
    """Write libhotloop.so and hotloop.h, for this CPU or for the one that LLVM calls `cpu`. It needs `cc`, or `$CC`."""
    dtypes = sorted({checks.choice("each of dtypes", dtype, checks.REAL_NAMES) for dtype in dtypes})
    if not dtypes:
        raise ValueError("dtypes must have float32 or float64, got none")
    if sys.platform != "linux":  # the linker's options are for ELF, and the library's threads are POSIX's
        raise ExportError(f"the export works only on Linux, and this system is {sys.platform}")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise ExportError(f"the export needs a C compiler, but {compiler[0]} was not found: install one, or set CC")
    with tempfile.TemporaryDirectory() as work:
        env, count = _environment(cpu, work), min(threads.get_num_threads(), _MOST_PROCESSES)
        (destination := Path(folder)).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=destination).close()  # to fail before the work
        compiling = sys.executable, "-P", "-m", f"{__package__}.objects", work
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda part: _run([*compiling, str(part), str(count), *dtypes], work, env), range(count)))
        for file in importlib.resources.files(__package__).iterdir():
            if file.name.endswith((".c", ".h")):
                Path(work, file.name).write_bytes(file.read_bytes())
        public = re.findall(r"^[\w *]+\b(hotloop_\w+)\(", Path(work, HEADER).read_text(), re.MULTILINE)
        Path(work, "public").write_text(f"{{ global: {'; '.join(public)}; local: *; }};")
        linking = f"-Wl,-z,defs,-z,noexecstack,-soname,{LIBRARY},--version-script,public"
        sources = sorted(path.name for path in Path(work).glob("*.[co]"))
        _run([*compiler, "-std=c11", "-O2", "-fPIC", "-shared", linking, "-o", LIBRARY, *sources, "-lm"], work)
        for name in HEADER, LIBRARY:  # by a rename, since a running program may have the old one
            Path(shutil.copy(Path(work, name), destination / f".{name}.part")).replace(destination / name)
