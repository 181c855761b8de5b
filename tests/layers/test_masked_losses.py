"""What a feature mask hides has no effect on an output layer's loss, gradient and metrics."""

import concurrent.futures
import dataclasses
import functools
import threading

import numpy as np
import pytest
from support import assert_gradient

from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.layers import tape
from hotloop.layers.core import context
from hotloop.layers.core.batches import Given
from hotloop.layers.networks import presence
from hotloop.training.metrics import resolve
from hotloop.training.running_sums import RunningSums

RNG = np.random.default_rng(0)
N = 5


class Logarithmic(L.SameDiffOutputLayer):
    """Its loss is not finite at a logit or a label of zero."""

    def define_loss(self, logits, labels, params):
        return (tape.log(logits * logits) - np.log(labels)) ** 2


class Classifying(L.SameDiffOutputLayer):
    def define_loss(self, logits, labels, params):
        return tape.softmax_cross_entropy(logits, labels, reduction="none")


class Heedless(L.BaseOutputLayer):
    """It does not read its weights."""

    def losses(self, logits, labels, weights):
        return kernels.loss("mse", logits, labels, reduction="none")

    def loss_gradient(self, logits, labels, weights):
        return kernels.loss_backward("mse", logits, labels, reduction="sum")[0]


def classes(*shape):
    return RNG.integers(3, size=shape)


def shares(*shape):
    return RNG.uniform(0.1, 0.9, shape)


def boxes():
    labels = np.zeros((N, 6, 4, 4))
    labels[:, :, 0, 0], labels[:, :, 3, 3] = [0.1, 0.2, 0.9, 0.7, 1, 0], [3.1, 3.2, 3.9, 3.7, 0, 1]
    return labels


VECTORS = {
    "classes": (lambda: L.OutputLayer(3), classes(N)),
    "probabilities": (lambda: L.OutputLayer(3), shares(N, 3)),
    "yes or no": (lambda: L.OutputLayer(1), shares(N).round()),
    "F-measure": (lambda: L.OutputLayer(1, loss="fmeasure"), np.array([1.0, 0, 1, 0, 1])),
    "mixture": (lambda: L.OutputLayer(6, loss="mixture_density"), shares(N, 1)),
    "loss layer": (lambda: L.LossLayer(loss="mape"), shares(N, 3)),
    "centres": (lambda: L.CenterLossOutputLayer(3, lambda_=0.5, gradient_check=True), classes(N)),
    "one class": (lambda: L.OCNNOutputLayer(2), None),
    "frozen": (lambda: L.FrozenLayerWithBackprop(L.OutputLayer(3)), classes(N)),
    "tape": (Classifying, classes(N)),
    "by hand": (Heedless, shares(N, 3)),
}
SEQUENCES = {
    "steps' classes": (lambda: L.RnnOutputLayer(3), classes(N, 4)),
    "steps' values": (lambda: L.RnnLossLayer(loss="huber"), shares(N, 4, 3)),
    "steps on the tape": (Logarithmic, shares(N, 4, 3)),
    "steps by hand": (Heedless, shares(N, 4, 3)),
}
IMAGES = {
    "pixels' classes": (lambda: L.CnnLossLayer(activation="softmax"), classes(N, 4, 4)),
    "pixels' values": (lambda: L.CnnLossLayer(activation="sigmoid", loss="xent"), shares(N, 3, 4, 4)),
    "pixels on the tape": (Classifying, classes(N, 4, 4)),
    "boxes": (lambda: L.Yolo2OutputLayer([(1, 1)]), boxes()),
}
LENGTHS = np.array([4, 0, 2, 3, 1])


def case(name):
    """A network, its data and their mask; and the index of what is left of each example in the inputs and labels."""
    make, y = (VECTORS | SEQUENCES | IMAGES)[name]
    if name in IMAGES:
        first, shape = L.ConvolutionLayer(7 if name == "boxes" else 3, 1), (2, None, None)
        x, mask = shares(N, 2, 4, 4), np.broadcast_to(np.arange(4) < LENGTHS[:, None, None], (N, 4, 4))
        parts = [np.s_[n : n + 1, ..., :length] for n, length in enumerate(LENGTHS) if length]
    elif name in SEQUENCES:
        first, shape, x, mask = L.GRU(3), (None, 2), shares(N, 4, 2), np.arange(4) < LENGTHS[:, None]
        parts = [np.s_[n : n + 1, :length] for n, length in enumerate(LENGTHS) if length]
    else:
        first, shape, x, mask = L.DenseLayer(3), (2,), shares(N, 2), LENGTHS > 1
        parts = [mask]
    return L.MultiLayerNetwork([first, make()], input_shape=shape, dtype="float64", seed=0), x, y, mask, parts


def filled(array, parts, value):
    if array is None:
        return None
    result = np.full(array.shape, value, np.result_type(array, value))
    for part in parts:
        result[part] = array[part]
    return result


@pytest.mark.parametrize("name", VECTORS | SEQUENCES | IMAGES)
def test_a_masked_batch_is_the_sum_of_what_is_left(name):
    net, x, y, mask, parts = case(name)
    score, gradient = 0, 0
    for part in parts:
        score += net.compute_gradient_and_score(x[part], None if y is None else y[part]) * len(x[part])
        gradient = gradient + net.gradients_view()
    beside = [None] if name == "F-measure" else [None, np.ones(N)]
    for value in 1, -1, *([] if y is None or (y.dtype.kind == "i" and "tape" in name) else [np.nan, 1e300]):
        for label_mask in beside:
            data, masks = (filled(x, parts, np.nan), filled(y, parts, value)), {"mask": mask, "label_mask": label_mask}
            assert net.compute_gradient_and_score(*data, **masks) == pytest.approx(score / N)
            np.testing.assert_allclose(net.gradients_view(), gradient, 1e-9, 1e-12)
            assert training.evaluate(net, *data, **masks)["loss"] == pytest.approx(score / N)
            assert net.score_examples(*data, **masks)[1] == 0
    if name != "frozen":
        assert_gradient(lambda: net.score(*data, mask=mask), net.params(), gradient / N, np.random.default_rng(0))


def test_a_label_mask_multiplies_the_feature_mask():
    net, x, y, mask, _ = case("steps' classes")
    factors = shares(N, 4) * (np.arange(4) != 1)
    losses = -np.log(np.take_along_axis(net.output(x, mask=mask), y[..., None], 2)[..., 0])
    found = net.score(x, np.where(mask * factors, y, -100), mask=mask, label_mask=factors)
    assert found == pytest.approx((losses * factors)[mask].sum() / N)


def test_a_mask_of_channels_reaches_an_elementwise_loss():
    net = L.MultiLayerNetwork([L.CnnLossLayer(loss="l2")], input_shape=(3, 2, 2), dtype="float64")
    x, y, mask = shares(N, 3, 2, 2), shares(N, 3, 2, 2), shares(N, 3, 2, 2) > 0.5
    assert net.score(x, np.where(mask, y, np.nan), mask=mask) == pytest.approx(((x - y)[mask] ** 2).sum() / N)


@pytest.mark.parametrize("name", ["steps' values", "pixels' values"])
def test_metrics_of_every_grain_see_only_what_is_left(name):
    net, x, y, mask, parts = case(name)
    errors = [abs(net.output(x[part]) - y[part]) for part in parts]
    metrics = ["mae", lambda y, p: abs(y - p).mean(), lambda y, p: abs(y - p).reshape(len(y), -1).max(1)]
    found = training.evaluate(net, x, filled(y, parts, np.nan), mask=mask, metrics=metrics, batch_size=2)
    mean = np.concatenate([error.ravel() for error in errors]).mean()
    assert list(found.values())[1:] == pytest.approx([mean, mean, np.mean([error.max() for error in errors])])


def test_a_metric_of_one_number_sees_no_hidden_column():
    net, x, y, _, _ = case("loss layer")
    shown = shares(N, 3) > 0.4
    found = training.evaluate(net, x, np.where(shown, y, np.nan), label_mask=shown, metrics=[lambda y, p: y.mean()])
    assert found["lambda"] == pytest.approx(y[shown].mean())


def test_hidden_examples_do_not_set_the_radius_of_a_one_class_layer():
    radii = []
    for hide in True, False:
        net, x, _, mask, _ = case("one class")
        x = np.arange(2.0 * N).reshape(N, 2)
        data = {"x": x, "mask": mask} if hide else {"x": x[mask]}
        net.layers[-1].nu = 0.5
        training.fit(net, optim.SGD(net.parameters(), lr=0), **data, verbose=0)
        radii.append(net.param_table()["1_r"].item())
    assert radii[0] == pytest.approx(radii[1])


@dataclasses.dataclass(eq=False)
class EveryOther(L.SameDiffLayer):
    def define(self, x, params, mask):
        return x[:, ::2]

    def output_mask(self, x, mask):
        return mask[:, ::2]


@pytest.mark.parametrize("make", [lambda: L.Convolution1DLayer(2, 1, stride=2), EveryOther], ids=["ours", "a user's"])
def test_labels_are_checked_against_the_mask_that_reaches_them(make, monkeypatch):
    monkeypatch.setattr(presence, "_MOST_ELEMENTS", 24)
    net = L.MultiLayerNetwork([make(), L.RnnOutputLayer(3)], input_shape=(None, 2))
    x, mask, opt = shares(N, 4, 2), np.arange(4) < LENGTHS[:, None], optim.SGD(net.parameters())
    y = np.where(mask[:, ::2], classes(N, 2), -1)
    assert net.score(x, y, mask=mask) == net.score(x, y.clip(0), mask=mask, label_mask=mask[:, ::2])
    y[3, 1] = -1
    with pytest.raises(ValueError, match=r"y must be in \[0, 3\), got -1 in row 3, column 1"):
        training.fit(net, opt, x, y, mask=mask, batch_size=1, shuffle=False, verbose=0)
    assert opt.iteration == 0


def test_a_loss_that_cannot_leave_steps_out_is_refused():
    class Summed(L.SameDiffOutputLayer):
        def define_loss(self, logits, labels, params):
            return ((logits - labels) ** 2).sum((1, 2))

    net, x = L.MultiLayerNetwork([Summed()], input_shape=(None, 2)), shares(N, 4, 2)
    with pytest.raises(ValueError, match="define_loss must give a loss for each example, step or pixel"):
        net.score(x, x, mask=np.arange(4) < LENGTHS[:, None])


def test_processes_that_share_a_batch_have_the_f_measure_and_the_metrics_of_the_whole():
    """Two threads stand for the processes."""
    _, x, y, mask, _ = case("F-measure")
    slots, barrier = [None, None], threading.Barrier(2, timeout=60)

    def gathered(place, value):
        slots[place] = value
        barrier.wait()
        values = list(slots)
        barrier.wait()
        return values

    def sums(rows, place=None):
        net = case("F-measure")[0]
        running_sums = RunningSums(net, resolve(net, [lambda y, p: np.median(p - y)], None))
        with context.among(None if place is None else context.Peers(place, functools.partial(gathered, place))):
            scores = net._evaluate(net._batch(Given(x[rows], y[rows], mask[rows])), True)
            return np.concatenate([running_sums.of_batch(scores, len(x[rows])), net.gradients_view()])

    whole = sums(slice(None))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(sum(pool.map(sums, [slice(0, 1), slice(1, None)], [0, 1])), whole)
