"""Installs from a wheel and from a git URL, outside the checkout. They need a package index: `make test-install`."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

EXTRAS = "demo", "jax", "mpi", "plot"


@pytest.fixture
def run(tmp_path):
    """Runs a program of a new environment."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)

    def program(name, *args):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            [tmp_path / "env/bin" / name, *args], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return program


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
    shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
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
        run(
            "python",
            "-c",
            "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)),
        )


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_a_git_url(run):
    run("pip", "install", f"git+{ROOT.as_uri()}", "scikit-learn")
    assert_the_demo_learns(run)
    assert "none installed" in run("hotloop", "bench", "huber", "--shape", "1000")
