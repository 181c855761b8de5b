"""All checks of the CUDA back end, from a clone that need not be installed.

python tests/gpu/run.py             on a GPU: the tests, compute-sanitizer and the benchmarks, within ten minutes
python tests/gpu/run.py --emulated  without one: the tests
"""

import argparse
import concurrent.futures
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CPU_ONLY = "test_narrow", "test_vmath", "test_winograd"  # how the names of those files start
SANITIZED = "tests/gpu/test_paths.py", "tests/gpu/test_bench.py", "tests/kernels/test_softmax.py"
DEADLINES = {"tests": 330, "sanitizer": 450, "benchmarks": 590}  # in seconds from the start
NO_TEST_SELECTED = 5  # an exit status of pytest


def environment():
    """In which `hotloop` is this clone's, for the tests and for the processes that they start."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"HOTLOOP_CACHE_DIR": str(ROOT / "build" / "kernel-cache"), **os.environ, "PYTHONPATH": paths}


def passes(commands, env, deadline):
    """Runs pytest's commands, by their names, on all cores. Returns whether none failed and some test passed.

    A command has also failed if the deadline cuts it short, or if it passes no test, unless all are marked `cpu`.
    """

    def passed_tests(name):
        """Their number, or None if the command has failed."""
        try:
            limit = None if deadline is None else max(deadline - time.monotonic(), 0)
            result = subprocess.run(commands[name], cwd=ROOT, env=env, capture_output=True, text=True, timeout=limit)
        except (OSError, subprocess.TimeoutExpired) as error:
            print(f"FAILED {name}: {error}", flush=True)
            return None
        if result.returncode == NO_TEST_SELECTED and re.search(r"\d+ deselected in", result.stdout):
            print(f"{name}: all are for the CPU", flush=True)
            return 0
        if result.returncode == 0 and (summary := re.search(r"(\d+) passed.*", result.stdout)):
            print(f"{name}: {summary[0]}", flush=True)
            return int(summary[1])
        print(f"FAILED {name}:", *result.stdout.splitlines()[-60:], result.stderr[-2000:], sep="\n", flush=True)
        return None

    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        counts = list(pool.map(passed_tests, commands))
    total = sum(filter(None, counts))
    print(f"{total} tests passed, and {counts.count(None)} of {len(counts)} commands failed", flush=True)
    return total > 0 and None not in counts


def main(emulated, chosen):
    start = time.monotonic()
    deadlines = {name: None if emulated else start + seconds for name, seconds in DEADLINES.items()}
    device = "emulated" if emulated else "real"
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "--gpu", device]
    files = [path for folder in ("gpu", "kernels") for path in sorted((ROOT / "tests" / folder).glob("test_*.py"))]
    names = [str(path.relative_to(ROOT)) for path in files if not path.name.startswith(CPU_ONLY)]
    names = [name for name in names if chosen in name and (emulated or not name.endswith("test_proof.py"))]
    env = environment()
    shared = env | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
    good = passes({name: [*pytest, name] for name in names}, shared, deadlines["tests"])
    if emulated or chosen:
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
    parser.add_argument("word", nargs="?", default="", help="run only the test files that have this in their path")
    arguments = parser.parse_args()
    sys.exit(not main(arguments.emulated, arguments.word))
