"""The rules of the package's layout, and the code in its docs."""

import ast
import re

import pytest
from support import ROOT, run_python

LEVELS = ["kernels", "optim", "layers", "training", "interop"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("level", LEVELS)
def test_imports_point_one_way_and_never_to_the_reference(level):
    names = {name for path in (ROOT / level).rglob("*.py") for name in imported(path)}
    below = {"_version", *LEVELS[: LEVELS.index(level)]}
    assert {name.split(".")[1] for name in names if name.startswith("hotloop.")} <= below
    assert not [name for name in names if "reference" in name or name.startswith(("torch", "jax", "scipy"))]


def test_the_reference_shares_no_code_with_the_kernels():
    names = {name for path in (ROOT / "kernels" / "reference").glob("*.py") for name in imported(path)}
    assert "numpy" in names
    assert not [name for name in names if name.startswith(("..", "hotloop", "numba"))]


PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_docs_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    run_python("\n".join(blocks), cwd=tmp_path)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(example):
    printed = run_python(f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')").stdout
    assert float(re.findall(r"accuracy\W+(\d\.\d+)", printed)[-1]) > 0.75


def test_importing_needs_no_cuda_and_a_missing_extra_is_named():
    code = """
        import sys
        sys.modules["cupy"] = sys.modules["numba_cuda"] = None
        import types, pytest
        from hotloop import kernels, layers
        with pytest.raises(ImportError, match=r"needs CuPy, which `pip install 'hotloop.cuda.'` brings"):
            kernels.softmax(types.SimpleNamespace(__cuda_array_interface__={}))
        with pytest.raises(ImportError, match="needs CuPy"):
            layers.MultiLayerNetwork([layers.DenseLayer(2)], input_shape=(3,), device="cuda")
        with pytest.raises(ImportError, match="needs numba-cuda"):
            kernels.cuda.matmul
    """
    run_python(code)
