"""An accelerated ResNet-50 where Numba can load TBB: on PyTorch's threads, and on TBB's beside them."""

import os
import statistics
import subprocess
import sys
import time

import pytest


def milliseconds_for_an_image(accelerated):
    import numba
    import torch
    from transformers import ResNetConfig, ResNetModel

    from hotloop.interop.torch import accelerate

    numba.get_num_threads()  # starts Numba's pool, as a user's own parallel code would
    assert numba.threading_layer() == "tbb"
    model, x, times = ResNetModel(ResNetConfig()).eval(), torch.randn(1, 3, 224, 224), []
    model = accelerate(model) if accelerated else model
    with torch.inference_mode():
        for _ in range(35):
            start = time.perf_counter()
            model(x)
            times.append(time.perf_counter() - start)
    return statistics.median(times[5:]) * 1e3


def test_resnet50_with_tbb_loaded(capsys):
    pytest.importorskip("transformers")
    if not os.path.exists(f"{sys.prefix}/lib/libtbb.so.12"):
        pytest.skip("it needs the tbb package")
    cases = {
        "PyTorch": ("plain", {}),
        "accelerated": ("accelerated", {}),
        "accelerated, NUMBA_THREADING_LAYER=tbb": ("accelerated", {"NUMBA_THREADING_LAYER": "tbb"}),
    }
    for title, (kind, variables) in cases.items():
        env = os.environ | variables | {"LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
        printed = subprocess.check_output([sys.executable, "-P", __file__, kind], env=env, text=True)
        with capsys.disabled():
            print(f"\n{title}: {float(printed):.1f} ms")


if __name__ == "__main__":
    print(milliseconds_for_an_image(sys.argv[1] == "accelerated"))
