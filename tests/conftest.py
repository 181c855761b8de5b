import os
from pathlib import Path

import numpy as np
import pytest

# The tests, and the processes that they start, leave the user's own cache alone.
os.environ.setdefault("HOTLOOP_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernel-cache"))


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    import hotloop

    count = hotloop.get_num_threads()
    yield
    hotloop.set_num_threads(count)
