"""All checks of the CUDA back end, from a clone that need not be installed. The stages, in their order:

kernel      compiles and runs one kernel. If that fails, nothing else could work, and the run ends
short       a short benchmark, with one size of each operation
tests       tests/gpu and tests/kernels, a file on each core
sanitizer   compute-sanitizer's three checks, on some of those tests
benchmarks  the other benchmarks

Each stage has a share of the time, and leaves what it does not use to the later ones.
"""

import argparse
import contextlib
import os
import re
import sys
import time
from pathlib import Path

from commands import Runner

ROOT = Path(__file__).resolve().parents[2]
SHARES = {"kernel": 60, "short": 150, "tests": 210, "sanitizer": 60, "benchmarks": 90}  # by default, in seconds
FIRST = "tests/gpu/test_first_kernel.py"
CPU_ONLY = re.compile("test_(narrow_(?!conv|matmul)|vmath|winograd)")  # how the names of those files start
SANITIZED = (
    "tests/gpu/test_paths.py", "tests/gpu/test_bench.py::test_a_case", "tests/kernels/test_softmax.py",
    "tests/gpu/test_depthwise.py::test_an_infinity_reaches_only_the_taps_that_meet_it",
)  # fmt: skip
# CUDA's libraries probe the driver with calls that are meant to fail, which the sanitizer would count as errors.
SANITIZER = "compute-sanitizer", "--report-api-errors", "no", "--error-exitcode", "9"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}


def environment():
    """In which `hotloop` is this clone's, for the tests and for the processes that they start."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"HOTLOOP_CACHE_DIR": str(ROOT / "build" / "kernel-cache"), **os.environ, "PYTHONPATH": paths}


def stage_commands(stage, emulated, word):
    """A stage's commands by their names, the method of `Runner` that runs them, and more environment variables."""
    device = "emulated" if emulated else "real"
    # With -vv, pytest names each test as it starts, and cuts no message short.
    pytest = [sys.executable, "-m", "pytest", "-vv", "--tb=short", "--color=no", "--gpu", device]
    if stage == "kernel":
        return {FIRST: [*pytest, "--exitfirst", "--capture=no", "--no-header", FIRST]}, Runner.shown, {}
    if stage == "tests":
        files = [path for folder in ("gpu", "kernels") for path in sorted((ROOT / "tests" / folder).glob("test_*.py"))]
        names = [str(path.relative_to(ROOT)) for path in files if not CPU_ONLY.match(path.name)]
        names = [name for name in names if name != FIRST and (emulated or not name.endswith("test_proof.py"))]
        return {name: [*pytest, name] for name in names if word in name}, Runner.tests, ONE_THREAD
    if stage == "sanitizer":
        commands = {
            f"{tool} {name}": [*SANITIZER, "--tool", tool, *pytest, name]
            for tool in ("memcheck", "racecheck", "synccheck")
            for name in SANITIZED
        }
        return commands, Runner.tests, ONE_THREAD | {"HOTLOOP_TEST_UNPOOLED": "1"}
    command = [sys.executable, "bench/on_gpu.py", "--part", "short" if stage == "short" else "rest"]
    return {"bench/on_gpu.py": command}, Runner.shown, {}


def run(stages, commands_of, seconds=None, logs=None):
    """Run stages, within `seconds` if given, with a log for each in the folder `logs`. Returns whether all passed."""
    end, summary, is_good = seconds and time.monotonic() + seconds, [], True
    for number, stage in enumerate(stages):
        print(f"\n## {stage}", flush=True)
        start, share = time.monotonic(), SHARES[stage] / sum(SHARES[later] for later in stages[number:])
        commands, method, variables = commands_of(stage)
        with open(logs / f"{stage}.log", "w") if logs else contextlib.nullcontext() as log:
            deadline = end and start + (end - start) * share
            failures = method(Runner(ROOT, environment() | variables, deadline, log), commands)
        summary.append(f"{stage}: {'FAILED' if failures else 'passed'} in {time.monotonic() - start:.0f} s")
        summary += [f"    {name}: {problem}" for name, problem in failures.items()]
        if logs:
            (logs / "summary.log").write_text("\n".join([*summary, ""]))
        is_good &= not failures
        if failures and stage == "kernel":
            summary.append("The first kernel has not run, so nothing else was tried. Its first failing test says why.")
            break
    print("\n## summary", *summary, sep="\n", flush=True)
    return is_good


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("word", nargs="?", default="", help="only the test files that have this in their path")
    parser.add_argument("--emulated", action="store_true", help="without a GPU: the first kernel and the tests")
    parser.add_argument("--stage", action="append", choices=SHARES, help="only this stage; it may be given again")
    parser.add_argument("--seconds", type=float, help=f"the time for all, which on a GPU is {sum(SHARES.values())}")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="write all output there, in a file for each stage")
    arguments = parser.parse_args()
    emulated, word, only_tests = arguments.emulated, arguments.word, ["kernel", "tests"]
    stages = [stage for stage in SHARES if stage in (arguments.stage or (only_tests if emulated or word else SHARES))]
    if emulated and not set(stages) <= set(only_tests):
        parser.error(f"with --emulated, each stage must be one of {only_tests}; got {stages}")
    if arguments.logs:
        arguments.logs.mkdir(parents=True, exist_ok=True)
    seconds = arguments.seconds or (None if emulated else sum(SHARES.values()))
    sys.exit(not run(stages, lambda stage: stage_commands(stage, emulated, word), seconds, arguments.logs))


if __name__ == "__main__":
    main()
