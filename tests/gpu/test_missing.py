"""Missing values and masks, where the network or the data are on a GPU."""

import cupy
import numpy as np
import pytest

from hotloop import layers as L

RNG = np.random.default_rng(0)
X, MASK = RNG.standard_normal((4, 3)), np.array([True, False, True, True])


def network(last, device):
    return L.MultiLayerNetwork([L.DenseLayer(2), last], input_shape=(3,), dtype="float64", seed=0, device=device)


def test_a_nan_on_the_gpu_is_refused_with_its_place():
    with pytest.raises(ValueError, match="row 1, column 0"):
        network(L.OutputLayer(2), "cuda").output(cupy.asarray(np.where(MASK[:, None], X, np.nan)))


@pytest.mark.parametrize(
    "make",
    [lambda: L.OutputLayer(2), lambda: L.OutputLayer(1, loss="fmeasure"), lambda: L.OCNNOutputLayer(2)],
    ids=["classes", "F-measure", "one class"],
)
def test_hidden_examples_are_left_out_as_on_the_cpu(make):
    x, y = np.where(MASK[:, None], X, np.nan), np.array([1, np.nan, 0, 1])
    ours, theirs = network(make(), "cuda"), network(make(), "cpu")
    found = ours.compute_gradient_and_score(cupy.asarray(x), y, mask=MASK)
    assert found == pytest.approx(theirs.compute_gradient_and_score(x, y, mask=MASK))
    np.testing.assert_allclose(ours.gradients_view().get(), theirs.gradients_view(), 1e-10, 1e-12)
