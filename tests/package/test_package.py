"""The code in the docs and the examples runs, and importing the package needs none of its extras."""

import re

import pytest
from support import ROOT, run_python

PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_the_docs_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    run_python("\n".join(blocks), cwd=tmp_path)


RESNET = ROOT / "examples" / "resnet50.py"
MAMBA = ROOT / "examples" / "mamba.py"


def printed_by(example):
    return run_python(f"import runpy; runpy.run_path({str(example)!r}, run_name='__main__')").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "example", sorted({*(ROOT / "examples").glob("*.py")} - {RESNET, MAMBA}), ids=lambda path: path.name
)
def test_an_example_runs(example):
    assert float(re.findall(r"accuracy\W+(\d\.\d+)", printed_by(example))[-1]) > 0.75


@pytest.mark.slow
def test_the_accelerated_resnet_gives_the_same_logits():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("microsoft/resnet-50", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    printed = printed_by(RESNET)
    assert int(re.search(r"(\d+) of \d+ modules", printed)[1]) >= 53
    assert 0 < float(re.search(r"logits differ by at most (\S+)", printed)[1]) < 1e-3
    assert "the same top five: True" in printed


def test_mamba_on_our_scan_gives_the_same_logits_and_gradients():
    printed = printed_by(MAMBA)
    for name in "logits", "gradients":
        assert 0 < float(re.search(rf"{name} differ by at most (\S+)", printed)[1]) < 1e-4
    assert "the same tokens: True" in printed


def test_importing_loads_no_framework_and_a_bridge_names_its_extra():
    code = """
        import sys, pytest, hotloop, hotloop._cli
        assert not {"torch", "jax", "cupy", "scipy.sparse", "matplotlib", "mpi4py"} & set(sys.modules)
        for name in "torch", "jax":
            sys.modules[name] = None
            with pytest.raises(ImportError, match=f"pip install 'hotloop.{name}.'"):
                getattr(hotloop.interop, name)
    """
    run_python(code)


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
            import hotloop.kernels.cuda.backend
    """
    run_python(code)
