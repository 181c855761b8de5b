"""Running commands against a deadline, so that nothing that they have printed is lost."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

GRACE_SECONDS = 5  # between the interrupt, at which pytest prints the failures so far, and the kill
NO_TEST_SELECTED = 5  # an exit status of pytest


class Outcome(NamedTuple):
    problem: str | None  # None if the command has ended in time, with status 0
    status: int | None = None
    lines: tuple[str, ...] = ()


def _signal(process, number):
    """Signal a command and all that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


class Runner:
    """Runs commands in a folder and an environment until `deadline`, which is a `time.monotonic()` or None.

    Each line of their output goes at once to `log`, if that is a file, behind the command's name.
    """

    def __init__(self, folder, env, deadline=None, log=None):
        self._folder, self._env, self._deadline, self._log = folder, env | {"PYTHONUNBUFFERED": "1"}, deadline, log
        self._running, self._writing = set(), threading.Lock()

    def _record(self, name, line, echo):
        with self._writing:
            if self._log:
                print(f"{name}: {line}", file=self._log, flush=True)
            if echo:
                print(line, flush=True)

    def _watch(self, process, has_ended):
        """Stop a command at the deadline. What it leaves running is killed, since that would keep its pipe open."""
        try:
            process.wait(None if self._deadline is None else self._deadline - time.monotonic())
            has_ended.set()
        except subprocess.TimeoutExpired:
            _signal(process, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        _signal(process, signal.SIGKILL)

    def run(self, name, command, echo=False):
        """The outcome of one command. With `echo`, its output is also printed as it comes."""
        if self._deadline is not None and time.monotonic() >= self._deadline:
            return Outcome("no time was left to start it")
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            process = subprocess.Popen(
                command, cwd=self._folder, env=self._env, errors="replace", start_new_session=True, **pipes
            )
        except OSError as error:
            return Outcome(f"it could not start: {error}")
        lines, has_ended = [], threading.Event()
        watcher = threading.Thread(target=self._watch, args=(process, has_ended))
        with process:
            self._running.add(process)
            watcher.start()
            try:
                for line in process.stdout:
                    lines.append(line.rstrip())
                    self._record(name, lines[-1], echo)
            except KeyboardInterrupt:  # a terminal's Ctrl-C does not reach another session
                _signal(process, signal.SIGKILL)
                raise
            watcher.join()
            self._running.remove(process)
        problem = f"it ended with status {process.returncode}" if process.returncode else None
        return Outcome(problem if has_ended.is_set() else "it ran out of time", process.returncode, tuple(lines))

    def shown(self, commands):
        """Run commands, by their names, in turn and with all their output printed. Returns what has failed, and why."""
        problems = {name: self.run(name, command, echo=True).problem for name, command in commands.items()}
        return {name: problem for name, problem in problems.items() if problem}

    def _passed_tests(self, name, command):
        """Run pytest, and print the verdict. Returns the number of tests that have passed, and any problem."""
        problem, status, lines = self.run(name, command)
        totals = next((line.strip("= ") for line in reversed(lines) if re.search(r"\d+ \w+ in [\d.]+s", line)), "")
        passed = sum(map(int, re.findall(r"(\d+) passed", totals)))
        if status == NO_TEST_SELECTED and "deselected" in totals:
            problem, totals = None, "none is for this device"
        elif not (problem or passed):
            problem = "no test passed"
        report = f"{name}: {totals}"
        if problem:  # After a faulty kernel all later tests of its process fail, so the first failures tell the most.
            failures = [line for line in lines if line.startswith(("FAILED ", "ERROR "))]
            report = "\n    ".join([f"FAILED {name}: {problem}. {totals}", *(failures[:8] or lines[-20:])])
        with self._writing:
            print(report, flush=True)
        return passed, problem

    def tests(self, commands):
        """Run pytest's commands, by their names, on all cores. Returns what has failed, and why.

        A command has also failed if it passes no test, unless all were deselected as being for another device.
        """
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            try:
                verdicts = dict(zip(commands, pool.map(self._passed_tests, commands, commands.values()), strict=True))
            except KeyboardInterrupt:
                self._deadline = 0
                for process in [*self._running]:
                    _signal(process, signal.SIGKILL)
                raise
        total = sum(passed for passed, _ in verdicts.values())
        failures = {name: problem for name, (_, problem) in verdicts.items() if problem}
        print(f"{total} tests passed, and {len(failures)} of {len(commands)} commands failed", flush=True)
        return failures or ({} if total else {"all commands": "no test passed"})
