"""Each kind of the GPU's benchmarks agrees with its peer, at a small size and with PyTorch on the CPU."""

import importlib

import pytest
from support import ROOT

SIZES = {
    "matmul": (9, 7, 5),
    "conv": ((2, 8, 9, 9), 8, 3, 2, 2),
    "recurrent": ("gru", 3, 4, 5),
    "huber": (100,),
    "adam": (3, 10),
    "proximal": (50, 4, 9),
}


@pytest.mark.parametrize("kind", SIZES)
def test_a_case(kind, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    bench = importlib.import_module("on_gpu")
    assert {make.__name__ for make, *_ in bench.CASES.values()} == set(SIZES)
    bench.check(getattr(bench, kind)(*SIZES[kind], bench.Device("cpu")), tf32=False)
