import io

import numpy as np
import pytest

import hotloop
from hotloop import layers as L
from hotloop import optim, training

RNG = np.random.default_rng(0)
X = RNG.standard_normal((103, 4))
Y = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)


def model(lr=0.03):
    net = L.MultiLayerNetwork([L.DenseLayer(16, activation="tanh"), L.OutputLayer(4)], input_shape=(4,), seed=0)
    return net, optim.Adam(net.parameters(), lr=lr)


def test_fit_learns_and_records_each_epoch():
    net, opt = model()
    history = training.fit(
        net, opt, X, Y, epochs=30, validation_data=(X[:20], Y[:20]), metrics=["accuracy"], verbose=0, seed=0
    )
    assert history.epoch == list(range(30))
    assert list(history.history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history.history["accuracy"][-1] > 0.95
    held = training.evaluate(net, X[:20], Y[:20], metrics=["accuracy"])
    assert held == {key: history.history[f"val_{key}"][-1] for key in ("loss", "accuracy")}


@pytest.mark.parametrize("batch_size", [1, 10, 50, 1000])
@pytest.mark.parametrize("labels", [Y, np.eye(4)[Y]], ids=["numbers", "one-hot"])
def test_a_short_last_batch_is_weighted_by_its_rows(batch_size, labels):
    net, opt = model(lr=0)
    p = training.predict(net, X, batch_size=batch_size)
    np.testing.assert_allclose(p, net.output(X), atol=1e-6)
    expected = {"loss": -np.log(p[np.arange(103), Y]).mean(), "accuracy": (p.argmax(1) == Y).mean()}
    assert training.evaluate(net, X, labels, batch_size=batch_size, metrics=["accuracy"]) == pytest.approx(
        expected, rel=1e-5
    )
    history = training.fit(net, opt, X, labels, batch_size=batch_size, metrics=["accuracy"], verbose=0).history
    assert {key: values[0] for key, values in history.items()} == pytest.approx(expected, rel=1e-5)


def test_an_unshuffled_epoch_is_train_on_batch_in_order():
    (net, opt), (twin, twin_opt) = model(), model()
    training.fit(net, opt, X, Y, batch_size=50, shuffle=False, verbose=0)
    for start in 0, 50, 100:
        training.train_on_batch(twin, twin_opt, X[start : start + 50], Y[start : start + 50])
    assert np.array_equal(net.params(), twin.params())


def test_a_seed_fixes_the_run_at_any_thread_count():
    images = np.random.default_rng(0).standard_normal((103, 3, 16, 16))

    def run(seed, threads):
        hotloop.set_num_threads(threads)
        parts = [L.ConvolutionLayer(32, 3), L.BatchNormalization(), L.SubsamplingLayer(), L.OutputLayer(4)]
        net = L.MultiLayerNetwork(parts, input_shape=(3, 16, 16), seed=0)
        training.fit(net, optim.Adam(net.parameters()), images, Y, epochs=2, seed=seed, verbose=0)
        return net.params().tobytes()

    assert run(1, 1) == run(1, 2) == run(1, 3) == run(1, 16) != run(2, 1)


def test_predicting_no_rows():
    assert training.predict(model()[0], X[:0]).shape == (0, 4)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "verbose", "lines", "bar"),
    [(Terminal, 0, 0, False), (Terminal, 1, 2, True), (Terminal, 2, 2, False), (io.StringIO, 1, 2, False)],
)
def test_what_is_printed(stream, verbose, lines, bar, monkeypatch):
    monkeypatch.setattr("sys.stdout", out := stream())
    training.fit(*model(), X, Y, epochs=2, verbose=verbose)
    assert (out.getvalue().count("\n"), "0/4" in out.getvalue()) == (lines, bar)
    assert ("epoch 2/2  loss 0." in out.getvalue()) == (verbose > 0)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"y must be integers of shape \(103,\)", {"y": Y[:-1]}),
        (ValueError, r"got int64 of shape \(103, 1\)", {"y": Y[:, None]}),
        (ValueError, r"must be in \[0, 4\), got 4", {"y": np.append(Y[:-1], 4), "shuffle": False}),
        (ValueError, r"x must have shape \(N, 4\)", {"x": X[:, :3]}),
        (ValueError, "at least one example", {"x": X[:0], "y": Y[:0]}),
        (ValueError, "validation_data's x must have shape", {"validation_data": (X.T, Y)}),
        (TypeError, "validation_data must be a pair", {"validation_data": X}),
        (ValueError, "batch_size must be at least 1", {"batch_size": 0}),
        (TypeError, "epochs must be an integer", {"epochs": 1.5}),
        (ValueError, "metrics must be one of 'accuracy'", {"metrics": ["f1"]}),
        (TypeError, "metrics must be a list", {"metrics": "accuracy"}),
        (ValueError, "verbose must be", {"verbose": 3}),
        (TypeError, "shuffle must be", {"shuffle": "yes"}),
        (ValueError, "opt must have been made from", {"opt": model()[1]}),
    ],
)
def test_mistakes_are_refused_before_the_first_step(error, message, changes):
    net, opt = model()
    before = net.params().copy()
    with pytest.raises(error, match=message):
        training.fit(net, **{"opt": opt, "x": X, "y": Y, **changes})
    assert np.array_equal(net.params(), before)
