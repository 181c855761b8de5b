import io
import re
import sys
import time
import types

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


def test_the_bar_shows_the_running_means_and_is_closed_by_an_error(monkeypatch):
    class Failing(training.Callback):
        def on_batch_begin(self, batch, logs):
            time.sleep(0.11)
            if batch == 3:
                raise KeyError

    monkeypatch.setattr("sys.stdout", out := Terminal())
    with pytest.raises(KeyError):
        training.fit(*model(), X, Y, metrics=["accuracy"], callbacks=[Failing()])
    assert re.search(r"epoch 1/1.*[23]/4.*loss \d\.\d{4}  accuracy", out.getvalue())
    assert out.getvalue().endswith(" \r")


def test_a_notebook_gets_a_bar_and_evaluate_a_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    found = training.evaluate(model()[0], X, Y, verbose=1)
    printed = capsys.readouterr().out
    assert "0/4" in printed
    assert printed.endswith(f"evaluate  loss {found['loss']:.4f}\n")


def test_the_plot_puts_validation_at_its_own_epochs(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    options = {"validation_split": 0.2, "validation_freq": 2, "metrics": ["accuracy"], "verbose": 0}
    history = training.fit(*model(), X, Y, epochs=5, initial_epoch=1, **options)
    panels = history.plot().axes
    assert [panel.get_title() for panel in panels] == ["loss", "accuracy"]
    assert [line.get_xdata().tolist() for line in panels[0].lines] == [[2, 3, 4, 5], [2, 4]]
    assert panels[1].lines[1].get_ydata().tolist() == history.history["val_accuracy"]
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"hotloop\[plot\]"):
        history.plot()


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
        (ValueError, "y must have 103 rows like x, got 102", {"y": Y[:-1]}),
        (ValueError, r"got int64 of shape \(103, 2\)", {"y": np.stack([Y, Y], 1)}),
        (ValueError, r"must be in \[0, 4\), got 4", {"y": np.append(Y[:-1], 4), "shuffle": False}),
        (ValueError, r"x must have shape \(N, 4\)", {"x": X[:, :3]}),
        (ValueError, "at least one example", {"x": X[:0], "y": Y[:0]}),
        (ValueError, "validation_data's x must have shape", {"validation_data": (X[:, :2], Y)}),
        (TypeError, r"validation_data must be \(x, y\) or an iterable", {"validation_data": X}),
        (ValueError, "batch_size must be at least 1", {"batch_size": 0}),
        (TypeError, "epochs must be an integer", {"epochs": 1.5}),
        (ValueError, "each of metrics must be 'accuracy'", {"metrics": ["f1"]}),
        (TypeError, "metrics must be a list", {"metrics": "accuracy"}),
        (ValueError, "verbose must be", {"verbose": 3}),
        (ValueError, "shuffle must be", {"shuffle": "yes"}),
        (TypeError, "unexpected keyword argument 'nb_epoch'", {"nb_epoch": 1}),
        (ValueError, "initial_epoch must be at least 0", {"initial_epoch": -1}),
        (ValueError, "steps_per_epoch must be at least 1", {"steps_per_epoch": 0}),
        (ValueError, "validation_steps needs validation_data", {"validation_steps": 2}),
        (ValueError, "validation_mask needs validation_data", {"validation_mask": Y}),
        (ValueError, "validation_data must be .* got 4 entries", {"validation_data": (X, Y, Y, Y)}),
        (ValueError, "validation_data's y must be in", {"validation_data": (X, Y + 1)}),
        (ValueError, "validation_data's y must be in", {"validation_data": [(X, Y + 1)]}),
        (ValueError, "validation_freq must be at least 1", {"validation_freq": 0}),
        (ValueError, "validation_freq must be an integer or a collection", {"validation_freq": 1.5}),
        (ValueError, "each of validation_freq must be at least 1", {"validation_freq": [0, 1]}),
        (ValueError, r"validation_split must be in \[0, 1\)", {"validation_split": 1.5}),
        (ValueError, "validation_split must leave some of the 103 rows", {"validation_split": 0.999}),
        (ValueError, "sample_weight must have 103 rows", {"sample_weight": np.ones(5)}),
        (ValueError, "sample_weight must have shape", {"sample_weight": np.ones((103, 3))}),
        (ValueError, "sample_weight must have one value for all columns", {"sample_weight": np.ones((103, 4))}),
        (ValueError, "sample_weight must hold finite numbers", {"sample_weight": np.full(103, np.nan)}),
        (
            ValueError,
            "class_weight must have a weight for each class in y, got none for 2",
            {"class_weight": {0: 1, 1: 1, 3: 1}},
        ),
        (ValueError, r"each key of class_weight must be a class in \[0, 4\)", {"class_weight": {7: 1}}),
        (TypeError, "class_weight must be a dict", {"class_weight": "balanced"}),
        (ValueError, "x must have the key 'input'", {"x": {"other": X}}),
        (ValueError, "x must have an array for each of", {"x": [X, X]}),
        (TypeError, "x must be an array", {"x": "data.csv"}),
        (TypeError, "y must be a NumPy array", {"y": None}),
        (ValueError, "y must be left out where x is an iterable", {"x": [(X, Y)]}),
        (ValueError, "batch_size must be left out", {"x": [(X, Y)], "y": None, "batch_size": 5}),
        (ValueError, "validation_split must be left out", {"x": [(X, Y)], "y": None, "validation_split": 0.5}),
        (ValueError, "x must be read 2 times, got an iterator", {"x": iter([(X, Y)]), "y": None, "epochs": 2}),
        (ValueError, "validation_data must be read 2 times", {"validation_data": iter([(X, Y)]), "epochs": 2}),
        (ValueError, "x must have at least one batch", {"x": iter([]), "y": None}),
        (ValueError, "each batch of x must be", {"x": [(X, Y, Y, Y)], "y": None}),
        (ValueError, "mae needs labels like the outputs", {"metrics": ["mae"]}),
        (ValueError, "the metric lambda must give one number", {"metrics": [lambda y, p: p[:2]]}),
        (TypeError, r"callbacks\[0\] must be an instance", {"callbacks": [training.History]}),
        (TypeError, "callbacks must be a list", {"callbacks": training.History()}),
        (TypeError, "comm must be 'world'", {"comm": 2}),
        (ValueError, "opt must have been made from", {"opt": model()[1]}),
    ],
)
def test_mistakes_are_refused_before_the_first_step(error, message, changes):
    net, opt = model()
    before = net.params().copy()
    with pytest.raises(error, match=message):
        training.fit(net, **{"opt": opt, "x": X, "y": Y, **changes})
    assert np.array_equal(net.params(), before)
