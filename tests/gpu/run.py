"""All checks of the CUDA back end, from a clone that need not be installed.

python tests/gpu/run.py             on a GPU: the tests, compute-sanitizer and the benchmarks, within ten minutes
python tests/gpu/run.py --emulated  without one: the tests
"""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CPU_ONLY = "test_vmath.py", "test_winograd.py"
SANITIZED = "tests/gpu/test_paths.py", "tests/gpu/test_bench.py", "tests/kernels/test_softmax.py"
DEADLINES = {"tests": 330, "sanitizer": 450, "benchmarks": 590}  # in seconds from the start


def environment(folder):
    """In which `hotloop` is this clone's, laid out as setup.cfg says."""
    (package := Path(folder, "hotloop")).mkdir()
    for source in (
        *(ROOT / "hotloop").iterdir(),
        *map(ROOT.joinpath, ("interop", "kernels", "layers", "optim", "training")),
    ):
        (package / source.name).symlink_to(source)
    paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    return {"HOTLOOP_CACHE_DIR": str(ROOT / "build" / "kernel-cache"), **os.environ, "PYTHONPATH": paths}


def passes(commands, env, deadline):
    """Runs the commands, by their names, on all cores. One that the deadline cuts short has failed."""

    def run(name):
        try:
            limit = None if deadline is None else max(deadline - time.monotonic(), 0)
            result = subprocess.run(commands[name], cwd=ROOT, env=env, capture_output=True, text=True, timeout=limit)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(f"FAILED {name}: {error}", flush=True)
            return False
        lines = result.stdout.strip().splitlines()
        report = f"FAILED {name}:\n" + "\n".join(lines[-60:]) + result.stderr[-2000:]
        print(report if result.returncode else f"{name}: {lines[-1]}", flush=True)
        return not result.returncode

    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all([*pool.map(run, commands)])


def main(emulated):
    start = time.monotonic()
    deadlines = {name: None if emulated else start + seconds for name, seconds in DEADLINES.items()}
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--gpu", "emulated" if emulated else "real"]
    files = [path for folder in ("gpu", "kernels") for path in sorted((ROOT / "tests" / folder).glob("test_*.py"))]
    names = [str(path.relative_to(ROOT)) for path in files if path.name not in CPU_ONLY]
    names = [name for name in names if emulated or not name.endswith("test_proof.py")]
    with tempfile.TemporaryDirectory() as folder:
        env = environment(folder)
        shared = env | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
        good = passes({name: [*pytest, name] for name in names}, shared, deadlines["tests"])
        if emulated:
            return good
        commands = {
            f"{tool} {name}": ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", *pytest, name]
            for tool in ("memcheck", "racecheck", "synccheck")
            for name in SANITIZED
        }
        good &= passes(commands, shared | {"HOTLOOP_TEST_UNPOOLED": "1"}, deadlines["sanitizer"])
        limit = max(deadlines["benchmarks"] - time.monotonic(), 1)
        command = "timeout", str(limit), sys.executable, ROOT / "bench" / "on_gpu.py"
        return not subprocess.run(command, env=env).returncode and good


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--emulated", action="store_true")
    sys.exit(not main(parser.parse_args().emulated))
