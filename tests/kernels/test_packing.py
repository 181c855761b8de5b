import pickle

import numpy as np
import pytest
from support import assert_close, normal, on_any_threads

from hotloop import kernels
from hotloop.kernels import reference


@pytest.mark.parametrize("w_shape", [(24, 5, 3, 3), (24, 1, 3, 2), (70, 33, 1, 1)])
def test_one_snapshot_serves_any_convolution_after_its_source_has_changed(w_shape, dtype):
    rng = np.random.default_rng(0)
    source = normal(rng, dtype, *w_shape)
    w, snapshot = source.copy(), kernels.pack(source)
    source[...] = np.nan
    for groups, stride, dilation in [(1, 1, 1), (2, 1, 1), (2, 2, 1), (2, 2, 2), (len(w), (3, 2), 1)] * 2:
        options = {"groups": groups, "stride": stride, "dilation": dilation, "padding": 1}
        x = normal(rng, dtype, rng.integers(1, 3), w.shape[1] * groups, 9, rng.integers(7, 12))
        y = reference.conv(x, w, **options)
        dy = normal(rng, dtype, *y.shape)
        ours = kernels.conv(x, snapshot, **options), *kernels.conv_backward(dy, x, snapshot, **options)
        for actual, expected in zip(ours, (y, *reference.conv_backward(dy, x, w, **options)), strict=True):
            assert_close(actual, expected, dtype)


@pytest.mark.parametrize("b_shape", [(40, 70), (3000, 20), (600, 600), (40,), (2, 40, 9), (0, 5)])
def test_one_snapshot_serves_any_product_after_its_source_has_changed(b_shape, dtype):
    rng = np.random.default_rng(0)
    source = normal(rng, dtype, *b_shape)
    b, snapshot = source.copy(), kernels.pack(source)
    source[...] = np.nan
    for rows in (5,), (1,), (300,), (2, 7), (2, 1):
        a = normal(rng, dtype, *rows, b_shape[-2:][0])
        y = reference.matmul(a, b)
        out, dy = normal(rng, dtype, *y.shape), normal(rng, dtype, *y.shape)
        assert_close(on_any_threads(lambda a=a: (kernels.matmul(a, snapshot),))[0], y, dtype)
        assert_close(kernels.matmul(a, snapshot, out=out), y, dtype)
        assert_close(kernels.matmul_backward(dy, a, snapshot).da, reference.matmul_backward(dy, a, b)[0], dtype)


@pytest.mark.cpu
def test_a_snapshot_is_packed_only_once():
    x, snapshot = np.ones((2, 3, 5)), kernels.pack(np.ones((4, 3, 2)))
    assert kernels.conv(x, snapshot).max() == 6
    (panels,) = snapshot._forms.values()
    panels *= 2
    assert kernels.conv(x[:1, :, :4], snapshot).max() == 12
    assert kernels.conv(x, pickle.loads(pickle.dumps(snapshot))).max() == 6
    with pytest.raises(TypeError, match="w must be float32"):
        kernels.conv(x.astype(np.float32), snapshot)
