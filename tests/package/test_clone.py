"""Python that starts in a clone, and the GPU's runner, where hotloop is not installed. installs.py has the installs."""

import os
import runpy
import subprocess
import sys

import borrowed_environment
import pytest
from support import ROOT

RUNNER = runpy.run_path(str(ROOT / "tests" / "gpu" / "run.py"))
PLAIN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONSAFEPATH")}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Of an environment without hotloop."""
    return borrowed_environment.create(tmp_path_factory.mktemp("environment"))


def run(python, code, folder, **variables):
    return subprocess.run([python, "-c", code], cwd=folder, env=PLAIN | variables, capture_output=True, text=True)


def test_a_clone_has_all_the_subpackages(python, tmp_path):
    folders = ["interop", "kernels", "layers", "optim", "training"]
    code = f"import hotloop; print(*(getattr(hotloop, name).__path__[0] for name in {folders}))"
    assert run(python, code, ROOT).stdout.split() == [str(ROOT.resolve() / name) for name in folders]
    assert "No module named 'hotloop'" in run(python, code, tmp_path).stderr


@pytest.mark.parametrize("imports", ["kernels, hotloop", "hotloop, kernels"])
def test_a_clone_does_not_hide_another_package_called_kernels(imports, python, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("from .math import OWNER")
    (tmp_path / "kernels" / "math.py").write_text("OWNER = 'another'")
    code = f"import {imports}; print(kernels.OWNER, hotloop.kernels.conv.__module__)"
    result = run(python, code, ROOT, PYTHONPATH=str(tmp_path))
    assert result.stdout.split() == ["another", "hotloop.kernels"], result.stderr


def test_the_gpus_runner_gives_the_clone_to_its_tests_and_to_their_children(python, tmp_path, monkeypatch):
    (path := tmp_path / "test_child.py").write_text(
        "from support import run_python\n"
        f"def test_child(): run_python('import hotloop.layers', cwd={str(tmp_path)!r})\n"
    )
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = [python, "-P", "-m", "pytest", "-q", "-c", "pyproject.toml", path]
    assert RUNNER["passes"]({"child": command}, RUNNER["environment"](), None)


@pytest.mark.parametrize(
    ("summaries", "expected"),
    [
        ([(0, "3 passed, 1 skipped in 0.1s")], True),
        ([(0, "3 passed in 0.1s"), (5, "2 deselected in 0.1s")], True),
        ([(0, "3 passed in 0.1s"), (1, "1 failed, 2 passed in 0.1s")], False),
        ([(0, "3 passed in 0.1s"), (0, "2 skipped in 0.1s")], False),
        ([(0, "3 passed in 0.1s"), (5, "no tests ran in 0.1s")], False),
        ([(5, "2 deselected in 0.1s")], False),
        ([(0, "")], False),
        ([], False),
    ],
)
def test_the_gpus_runner_fails_unless_tests_ran_and_passed(summaries, expected):
    commands = {
        f"file {number}": [sys.executable, "-c", f"print({summary!r}); raise SystemExit({status})"]
        for number, (status, summary) in enumerate(summaries)
    }
    assert RUNNER["passes"](commands, PLAIN, None) is expected
