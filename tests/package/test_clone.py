"""Python that starts in a clone, where hotloop is not installed. installs.py has the installs."""

import os
import subprocess

import borrowed_environment
import pytest
from support import ROOT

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
