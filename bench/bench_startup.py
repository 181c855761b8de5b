"""Start-up time: a new process up to its first result, with a cold and with a warm disk cache."""

import os
import subprocess
import sys

import pytest

PROGRAMS = {
    "import": "import hotloop",
    "first convolution": "from hotloop import kernels; kernels.conv(x, x[..., :3, :3], algorithm='direct')",
    "first Winograd convolution": "from hotloop import kernels; kernels.conv(x, x[..., :3, :3], algorithm='winograd')",
    "the demo's first epoch": "from hotloop import _cli; _cli.main(['demo', '--epochs', '1'])",
}


@pytest.mark.benchmark(group="start-up")
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_startup(benchmark, program, cache, tmp_path):
    code = f"import numpy as np; x = np.ones((64, 1, 28, 28), np.float32); {PROGRAMS[program]}"

    def run():
        subprocess.run([sys.executable, "-c", code], env={**os.environ, "HOTLOOP_CACHE_DIR": str(tmp_path)}, check=True)

    if cache == "warm":
        run()
    benchmark.pedantic(run, rounds=3 if cache == "warm" else 1)
