"""tests/gpu/run.py, with small programs in place of the tests and the benchmarks."""

import importlib
import os
import sys
import time

import borrowed_environment
import pytest
from support import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "gpu")
    monkeypatch.setattr(importlib.import_module("commands"), "GRACE_SECONDS", 0.2)
    return importlib.import_module("run")


def program(code):
    return [sys.executable, "-S", "-c", code]


def test_the_clone_is_given_to_the_tests_and_to_their_children(script, tmp_path, monkeypatch):
    (path := tmp_path / "test_child.py").write_text(
        "from support import run_python\n"
        f"def test_child(): run_python('import hotloop.layers', cwd={str(tmp_path)!r})\n"
    )
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = [borrowed_environment.create(tmp_path / "env"), "-P", "-m", "pytest", "-c", "pyproject.toml", path]
    assert script.Runner(ROOT, script.environment()).tests({"child": command}) == {}


@pytest.mark.parametrize(
    ("summaries", "is_good"),
    [
        ([(0, "=== 3 passed, 1 skipped in 0.1s ===")], True),
        ([(0, "3 passed in 70.1s (0:01:10)"), (5, "2 deselected in 0.1s")], True),
        ([(0, "3 passed in 0.1s"), (1, "1 failed, 2 passed in 0.1s")], False),
        ([(0, "3 passed in 0.1s"), (0, "2 skipped in 0.1s")], False),
        ([(0, "3 passed in 0.1s"), (5, "no tests ran in 0.1s")], False),
        ([(9, "3 passed in 0.1s\n========= ERROR SUMMARY: 1 error")], False),
        ([(5, "2 deselected in 0.1s")], False),
        ([(0, "")], False),
        ([], False),
    ],
)
def test_a_stage_fails_unless_tests_ran_and_passed(summaries, is_good, script):
    commands = {
        f"file {number}": program(f"print({summary!r}); raise SystemExit({status})")
        for number, (status, summary) in enumerate(summaries)
    }
    assert (not script.Runner(ROOT, {**os.environ}).tests(commands)) is is_good


def test_a_line_is_in_the_log_before_its_command_ends(script, tmp_path):
    code = "print('first')\nwhile 'first' not in open('log').read(): pass"
    with open(tmp_path / "log", "w") as log:
        assert script.Runner(tmp_path, {**os.environ}, time.monotonic() + 60, log).shown({"a": program(code)}) == {}
    assert (tmp_path / "log").read_text() == "a: first\n"


@pytest.mark.parametrize(("at_the_interrupt", "last"), [("echo farewell; exit", "farewell"), ("", "begun")])
def test_a_time_out_keeps_the_output_and_leaves_nothing_running(at_the_interrupt, last, script, capsys):
    """The child would keep the pipe open, and so the runner waiting, if it were left."""
    command = ["sh", "-c", f"trap '{at_the_interrupt}' INT; sleep 3600 & printf begun; wait"]
    runner = script.Runner(ROOT, {**os.environ}, time.monotonic() + 1)
    assert runner.tests({"hangs": command}) == {"hangs": "it ran out of time"}
    assert capsys.readouterr().out.splitlines()[1].endswith(last)
    assert runner.shown({"late": command}) == {"late": "no time was left to start it"}


def stages_of(script, **failing):
    def commands_of(stage):
        _, method, variables = script.stage_commands(stage, False, "")
        good = program(f"print('{stage}: 1 passed in 0.1s')")
        return {"first": failing.get(stage, good), "second": good}, method, variables

    return commands_of


def test_all_stages_run_in_their_order_whatever_fails(script, tmp_path, capsys):
    stages = [*script.SHARES]
    assert stages == ["kernel", "short", "tests", "sanitizer", "benchmarks"]
    assert script.run(stages, stages_of(script), 600)
    crash = program("import os; print('last words'); os.kill(os.getpid(), 9)")
    failing = {"short": crash, "tests": crash, "sanitizer": [tmp_path / "missing"]}
    assert not script.run(stages, stages_of(script, **failing), 600, tmp_path)
    summary = (tmp_path / "summary.log").read_text()
    assert capsys.readouterr().out.endswith(summary)
    verdicts = [line.split()[1] for line in summary.splitlines() if not line.startswith(" ")]
    assert verdicts == ["passed", "FAILED", "FAILED", "FAILED", "passed"]
    assert "first: it could not start" in summary
    assert "first: last words" in (tmp_path / "tests.log").read_text()
    assert all(f"second: {stage}: 1 passed" in (tmp_path / f"{stage}.log").read_text() for stage in stages)


def test_nothing_follows_if_the_first_kernel_fails(script, capsys):
    assert not script.run([*script.SHARES], stages_of(script, kernel=program("raise SystemExit('no driver')")))
    assert "no driver" in (output := capsys.readouterr().out)
    assert "## short" not in output


def test_the_commands_name_files_that_exist(script):
    commands = [command for stage in script.SHARES for command in script.stage_commands(stage, False, "")[0].values()]
    words = {word for command in commands for word in command}
    paths = {word.partition("::")[0] for word in words if word.startswith(("bench/", "tests/"))}
    assert {"bench/on_gpu.py", "tests/gpu/test_torch_bridge.py", "tests/kernels/test_conv.py"} < paths
    assert all((ROOT / path).exists() for path in paths)
    sanitized = [" ".join(command) for command in commands if command[0] == "compute-sanitizer"]
    assert sanitized
    assert all("--report-api-errors no" in command for command in sanitized)
