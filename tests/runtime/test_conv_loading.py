"""`load_kernels` leaves nothing for a new batch or image size to compile."""

import numpy as np
import pytest
from narrow import BFLOAT16

from hotloop import kernels
from hotloop.kernels.core import dtypes, geometry
from hotloop.kernels.core.plan import plans
from hotloop.kernels.core.problems import Convolution
from hotloop.kernels.cpu.conv import passes
from hotloop.kernels.cpu.conv.winograd import matrices
from hotloop.kernels.cpu.jit.compiler import Routine


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=str)
@pytest.mark.parametrize(
    ("channels", "filters", "taps", "stride", "groups"),
    [
        (64, 64, (3, 3), 1, 1),
        (96, 96, (3, 3), 2, 1),
        (3, 32, (3, 3), 2, 1),
        (32, 2, (3, 3), 1, 1),
        (32, 32, (3, 3), 1, 32),
        (256, 256, (1, 1), 1, 1),
        (64, 64, (11,), 1, 1),
    ],
)
def test_no_size_needs_a_routine_that_was_not_loaded(channels, filters, taps, stride, groups, dtype, monkeypatch):
    asked, address, rank = set(), Routine.address_for, len(taps)
    monkeypatch.setattr(Routine, "address_for", lambda r, variant: asked.add(r.symbol(variant)) or address(r, variant))
    matrices.pass_addresses.cache_clear()
    axes = geometry.slides((4,) * rank, taps, stride, taps[0] // 2, 1)
    for kind in range(3):
        passes.load_kernels(kind, Convolution(1, channels, filters, groups, axes, "auto"), dtypes.canonical(dtype))
    loaded, w = set(asked), np.ones((filters, channels // groups, *taps), dtype)
    options = {"stride": stride, "padding": taps[0] // 2, "groups": groups}
    plans.clear()
    for batch, side in (1, 1), (9, 3), (8, 6), (4, 10), (1, 25), (2, 40):
        x = np.moveaxis(np.ones((batch, *[side ** (3 - rank)] * rank, channels), dtype), -1, 1)
        kernels.conv_backward(kernels.conv(x, w, **options), x, w, **options)
    assert not [name for name in asked - loaded if not name.startswith("hotloop_runtime_")]
