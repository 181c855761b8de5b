"""Installs from a wheel, from a git URL and in a copy of the clone. They need a package index: `make test-install`."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import zipfile

import borrowed_environment
import pytest
from support import ROOT

EXTRAS = "demo", "jax", "mpi", "plot"


def run_in(folder, program, *args):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONSAFEPATH")}
    result = subprocess.run([program, *args], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new environment."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    return lambda name, *args: run_in(tmp_path, tmp_path / "env/bin" / name, *args)


def copy_of_the_clone(folder):
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def assert_the_demo_learns(run):
    assert float(run("hotloop", "demo").split()[-1]) > 0.95
    assert "site-packages" in run("python", "-c", "from hotloop import kernels; print(kernels.__file__)")


def floors():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    text = "\n".join(
        [config["options"]["install_requires"], *(config["options.extras_require"][name] for name in EXTRAS)]
    )
    return [f"{name}=={version}" for name, version in re.findall(r"([\w-]+)>=([\d.]+)", text)]


def test_a_wheel_with_the_oldest_dependencies(run, tmp_path):
    copy_of_the_clone(tmp_path / "source")
    run("pip", "wheel", "--no-deps", "./source")
    (wheel,) = tmp_path.glob("*.whl")
    folders = "hotloop", "interop", "kernels", "layers", "optim", "training"
    sources = [path for name in folders for path in (tmp_path / "source" / name).rglob("*") if path.is_file()]
    expected = {
        f"hotloop/{path.relative_to(tmp_path / 'source')}".replace("hotloop/hotloop/", "hotloop/") for path in sources
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("hotloop/")} == expected
    assert "hotloop/py.typed" in expected

    run("pip", "install", f"{wheel}[{','.join(EXTRAS)}]", *floors(), "mpich")
    assert_the_demo_learns(run)
    assert "jax" in run("hotloop", "bench", "jax-conv", "--shape", "2,9,9,4", "--chart", "chart.png").splitlines()[-1]
    run("mpiexec", "-n", "2", tmp_path / "env/bin/python", ROOT / "examples/data_parallel.py")
    for page in "saving", "loop":
        run("python", "-c", code_of(f"docs/{page}.md"))


def test_the_readmes_example_runs_in_the_clone_that_was_installed(tmp_path):
    python, clone = borrowed_environment.create(tmp_path / "env"), copy_of_the_clone(tmp_path / "clone")
    run_in(clone, python, "-m", "pip", "install", "--no-deps", ".")
    example = code_of("README.md") + "with torch.no_grad(): print(model.eval()(torch.ones(2, 3, 7, 7)).shape)"
    for folder in clone, tmp_path:
        assert run_in(folder, python, "-c", example).endswith("torch.Size([2, 16, 5, 5])\n")
    assert "vector width" in run_in(clone, python.with_name("hotloop"), "info")
    run_in(clone, python, "-c", "from transformers import ResNetModel")  # it imports a package called kernels


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url(run):
    run("pip", "install", f"git+{ROOT.as_uri()}", "scikit-learn")
    assert_the_demo_learns(run)
    assert "none installed" in run("hotloop", "bench", "huber", "--shape", "1000")
