"""A run that is broken off and taken up again has the bits of an unbroken one."""

import contextlib
import itertools
import os
import signal
import threading

import numpy as np
import pytest
from loops import Log, fit, scripted

import hotloop
from hotloop import layers as L
from hotloop import optim, training

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((53, 6)), RNG.integers(3, size=53)


def model(seed=0, kind=optim.Adam):
    parts = [L.DenseLayer(16, activation="relu", dropout=0.2), L.BatchNormalization(), L.DropoutLayer(0.3)]
    net = L.MultiLayerNetwork([*parts, L.OutputLayer(3)], input_shape=(6,), seed=seed)
    return net, kind(net.parameters(), lr=0.05)


def run(net, opt, *first, **options):
    callbacks = [
        *first,
        training.LearningRateScheduler(lambda epoch, lr: lr * 0.9),
        training.ReduceLROnPlateau(patience=2, factor=0.5, cooldown=1),
        training.EarlyStopping(patience=7, restore_best_weights=True),
    ]
    data = {} if "x" in options else {"x": X[:43], "y": Y[:43], "batch_size": 10}
    usual = {"epochs": 6, "validation_data": (X[43:], Y[43:]), "metrics": ["accuracy"], "verbose": 0}
    return training.fit(net, opt, callbacks=callbacks, **data | usual | options)


def state(net, opt):
    arrays = [value for state in opt.state.values() for value in state.values()]
    return [np.asarray(a).tobytes() for a in (net.params(), *arrays)], opt.iteration, opt.param_groups[0]["lr"]


STREAM = [(X[i : i + 5], Y[i : i + 5]) for i in range(0, 40, 5)]
WAYS = {
    "plain": {},
    "seeded": {"seed": 3},
    "blocks": {"shuffle": "batch"},
    "steps": {"steps_per_epoch": 3},
    "stream": {"x": STREAM},
    "stream with steps": {"x": STREAM * 3, "steps_per_epoch": 4},
}


@pytest.mark.parametrize("save_freq", ["epoch", 3])
@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
def test_every_checkpoint_resumes_to_the_same_bits(options, save_freq, tmp_path):
    whole = model(None)
    expected = run(*whole, training.ModelCheckpoint(tmp_path / "{epoch}-{batch}", save_freq=save_freq), **options)
    paths = list(tmp_path.iterdir())
    assert len(paths) >= 6
    for number, path in enumerate(paths):
        net, opt = hotloop.load(path)
        history = run(net, opt, initial_epoch="auto" if number % 2 else opt.epoch, **options)
        assert state(net, opt) == state(*whole), path.name
        assert history.history == {k: v[6 - len(history.epoch) :] for k, v in expected.history.items() if history.epoch}


def test_the_test_above_depends_on_the_callbacks_states():
    rates = run(*model()).history["lr"]
    assert min(later / earlier for earlier, later in itertools.pairwise(rates)) == pytest.approx(0.45)


def test_epochs_one_at_a_time_are_one_run_and_a_plain_fit_starts_its_epoch_anew(tmp_path):
    whole, parts = model(), model()
    saver = training.ModelCheckpoint(tmp_path / "{epoch}-{batch}", save_freq=1)
    training.fit(*whole, X, Y, epochs=3, verbose=0, callbacks=[saver])
    for _ in range(3):
        training.fit(*parts, X, Y, verbose=0)
    assert state(*whole) == state(*parts)
    for options, batches in ({}, 2), ({"initial_epoch": "auto"}, 1), ({"initial_epoch": "auto", "batch_size": 20}, 3):
        with pytest.warns(UserWarning, match="epoch 1 starts again") if batches == 3 else contextlib.nullcontext():
            training.fit(*hotloop.load(tmp_path / "1-1"), X, Y, verbose=0, callbacks=[log := Log()], **options)
        assert len(log.named("train_batch_end")) == batches
    net = parts[0]
    assert training.fit(net, optim.SGD(net.parameters(), lr=0.1), X, Y, verbose=0, initial_epoch="auto").epoch == [0]


def test_a_resumed_run_keeps_its_best_checkpoint_its_log_and_its_early_stop(tmp_path):
    def go(epochs, model=None):
        callbacks = [
            scripted(3, 1, 2, 2, 0),
            training.ModelCheckpoint(tmp_path / "last"),
            training.ModelCheckpoint(tmp_path / "best", save_best_only=True),
            training.CSVLogger(tmp_path / "log"),
            training.EarlyStopping(patience=2),
        ]
        return fit(*callbacks, model=model, epochs=epochs, initial_epoch="auto", validation_split=0.4).epoch

    assert go(2) == [0, 1]
    assert go(5, hotloop.load(tmp_path / "last")) == [2, 3]
    assert go(5, hotloop.load(tmp_path / "last")) == []
    assert hotloop.load(tmp_path / "best")[0].params()[0] == 2
    assert [line.split(",")[0] for line in (tmp_path / "log").read_text().split()] == ["epoch", *"0123"]


def interrupt(times=1):
    for _ in range(times):
        os.kill(os.getpid(), signal.SIGINT)


class Interrupting(optim.Adam):
    at = 7

    def step(self, closure=None):
        interrupt(2 * (self.iteration == self.at))
        super().step()


def test_ctrl_c_within_an_update_waits_for_its_end_and_the_run_can_go_on():
    whole, (net, opt) = model(), model(kind=Interrupting)
    run(*whole)
    with pytest.raises(KeyboardInterrupt):
        run(net, opt)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (opt.iteration, net.history.epoch) == (8, [0])
    run(net, opt, initial_epoch="auto")
    assert state(net, opt) == state(*whole)


def test_ctrl_c_at_any_moment():
    whole, (net, opt), breaks = model(), model(), 0
    run(*whole, epochs=7)
    for delay in np.random.default_rng(1).uniform(0, 0.004, 300):
        timer = threading.Timer(delay, interrupt)
        try:
            run(net, opt, Log(train_begin=lambda *_, t=timer: t.start()), initial_epoch="auto", epochs=7)
            timer.join()
            break
        except KeyboardInterrupt:
            breaks += 1
            timer.join()
    run(net, opt, initial_epoch="auto", epochs=7)
    assert breaks
    assert state(net, opt) == state(*whole)


def test_ctrl_c_in_train_on_batch_and_outside_the_main_thread():
    whole, (net, opt) = model(), model(kind=Interrupting)
    opt.at = 0
    with pytest.raises(KeyboardInterrupt):
        training.train_on_batch(net, opt, X, Y)
    thread = threading.Thread(target=training.train_on_batch, args=(*whole, X, Y))
    thread.start()
    thread.join()
    assert state(net, opt) == state(*whole)
