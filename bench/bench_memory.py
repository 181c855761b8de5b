"""The peak memory of a ResNet's call beyond its weights, in PyTorch alone and through the back end. It needs Linux.

A figure is how far the resident memory rises in a call that has been made before, with an allocator that keeps no large
blocks. That call runs on a new thread, so that it cannot use the workspace which the earlier ones have kept.
"""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

CONFIGURATIONS = {
    "ResNet-18": {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
    "ResNet-50": {},
}
CASES = [
    ("ResNet-18", "inference", "8", "224"), ("ResNet-50", "inference", "1", "224"),
    ("ResNet-18", "training", "16", "128"), ("ResNet-50", "training", "8", "128"),
]  # fmt: skip


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def rise(call):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = mebibytes("VmRSS")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call).result()
    return mebibytes("VmHWM") - before


def measure(route, name, mode, batch, side):
    import torch
    import transformers

    configuration = transformers.ResNetConfig(num_labels=1000, **CONFIGURATIONS[name])
    model = transformers.ResNetForImageClassification(configuration).train(is_training := mode == "training")
    run = torch.compile(model, backend="hotloop") if route == "hotloop" else model
    x = torch.randn(int(batch), 3, int(side), int(side))

    def call():
        with torch.set_grad_enabled(is_training):
            loss = run(x).logits.sum()
        if is_training:
            loss.backward()
            model.zero_grad()

    for _ in range(2):
        call()
    return rise(call)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_peak_memory(case, capsys):
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(64 << 10), "MALLOC_ARENA_MAX": "1"}
    for route in "PyTorch", "hotloop":
        peak = float(subprocess.check_output([sys.executable, "-P", __file__, route, *case], env=env))
        with capsys.disabled():
            print(f"\n{peak:4.0f} MiB  {route}, {' '.join(case)}", end="")


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
