"""The loop keeps the best model, its files and its rows, however it is stopped, refused or resumed."""

import itertools
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
from loops import BATCHES, Log, X, Y, contents, epoch_in, fit, identity, scripted

import hotloop
from hotloop import layers as L
from hotloop import optim, training
from hotloop.training import CSVLogger, EarlyStopping, LearningRateScheduler, ModelCheckpoint, ReduceLROnPlateau, saving

HELD = {"validation_data": (X, Y)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# The direction of a monitored key.


def fit_two_outputs(*callbacks, **options):
    heads = {"accuracy": (L.OutputLayer(1, loss="mse"), "x"), "loss": (L.OutputLayer(3), "x")}
    net = L.ComputationGraph(heads, inputs={"x": (1,)}, outputs=list(heads), seed=0, dtype="float64")
    labels, metrics = [X, np.arange(5) % 3], {"accuracy": ["mae", "mae"], "loss": ["accuracy", "top_2_accuracy"]}
    options |= {"metrics": metrics, "weighted_metrics": metrics, "validation_data": (X, labels), "verbose": 0}
    return training.fit(net, optim.SGD(net.parameters(), lr=0), X, labels, callbacks=callbacks, **options)


FALLING = "loss", "accuracy_loss", "loss_loss", "accuracy_mae", "accuracy_mae_1", "accuracy_weighted_mae"
RISING = "loss_accuracy", "loss_top_2_accuracy", "loss_weighted_accuracy"


@pytest.mark.parametrize("prefix", ["", "val_"])
@pytest.mark.parametrize("key", FALLING + RISING)
def test_our_keys_know_their_direction_whatever_the_outputs_are_called(key, prefix):
    monitor, best = prefix + key, 3 if key in RISING else 1
    watchers = EarlyStopping(monitor, patience=9), ReduceLROnPlateau(monitor), ModelCheckpoint("best", monitor, 0, True)
    history = fit_two_outputs(scripted(2, 1, 3, 2, key=monitor), *watchers, epochs=4)
    assert monitor in history.params["metrics"]
    assert [watcher.best for watcher in watchers] == [best] * 3


def accuracy(labels, predictions):
    return abs(labels - predictions)


@pytest.mark.parametrize("monitor", ["accuracy", "val_accuracy", "weighted_accuracy", "accuracy_gap", "my_loss"])
@pytest.mark.parametrize("kind", [EarlyStopping, ReduceLROnPlateau, ModelCheckpoint])
def test_a_users_metric_or_key_needs_a_mode(kind, monitor):
    options = {"metrics": [accuracy], "weighted_metrics": [accuracy], "epochs": 2, **HELD}
    file_options = {"filepath": "best", "save_best_only": True} if kind is ModelCheckpoint else {}
    log = scripted(1, 2, key=monitor)
    with pytest.raises(ValueError, match=f"{kind.__name__}'s mode must be 'min' or 'max' to monitor '{monitor}'"):
        fit(log, kind(monitor=monitor, **file_options), **options)
    assert not log.events
    fit(log, watcher := kind(monitor=monitor, mode="max", **file_options), **options)
    assert watcher.best == 2


def test_a_callbacks_changed_options_are_seen_or_refused(tmp_path):
    saver, stopper = ModelCheckpoint("a", save_best_only=True), EarlyStopping(patience=9)

    def change(_, epoch, logs):
        if epoch == 2:
            saver.filepath, saver.mode, stopper.mode, stopper.patience = "b{val_loss}", "max", "max", 1

    history = fit(scripted(9, 8, 3, 4, 2, 7), Log(epoch_begin=change), saver, stopper, epochs=6, **HELD)
    assert (sorted(contents(tmp_path)), len(history.epoch)) == (["a", "b3", "b4"], 5)
    for name, value in {"mode": "most", "filepath": "{loss:d}", "save_freq": 0}.items():
        with pytest.raises(ValueError, match=f"{name} must"):
            setattr(saver, name, value)


def test_the_scheduler_sees_a_group_that_is_added_or_changed():
    net, opt = identity(1 / 64)
    opt.add_param_group({"params": [optim.Parameter(np.zeros(1))], "lr": 1 / 32})

    def change(_, epoch, logs):
        if epoch == 0:
            opt.param_groups[1]["lr"] = 4.0
            opt.add_param_group({"params": [optim.Parameter(np.zeros(1))], "lr": 8.0})

    fit(LearningRateScheduler(lambda epoch, lr: lr / 2), Log(epoch_end=change), model=(net, opt), epochs=3)
    assert [group["lr"] for group in opt.param_groups] == [1 / 512, 1.0, 2.0]


# Resuming.

LOSSES, ERRORS = (5, 4, 1, 3, 2, 2, 0.5), (5, 1, 4, 3, 2, 2, 3)


def savers(order=(0, 1, 2), **options):
    made = [
        ModelCheckpoint("loss", "val_loss", save_best_only=True, **options),
        ModelCheckpoint("mae", "val_mae", save_best_only=True, **options),
        ModelCheckpoint("last-{epoch}"),
    ]
    return [made[index] for index in order]


def run(callbacks, epochs, model=None, **options):
    scripts = scripted(*LOSSES), scripted(*ERRORS, key="val_mae")
    return fit(*scripts, *callbacks, model=model, epochs=epochs, metrics=["mae"], **HELD, **options)


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("way", ["auto", "steps between", "older", "new optimiser", "no epoch", "left out"])
def test_resuming_replaces_a_best_file_only_by_a_better_one(way, weights_only):
    for order in itertools.permutations(range(3)):
        run(savers(save_weights_only=weights_only), 4)  # a new run replaces the files of the last order
        assert (epoch_in("loss"), epoch_in("mae")) == (3, 2)
        (net, opt), first = hotloop.load("last-1" if way == "older" else "last-4"), "auto"
        if way == "steps between":
            training.train_on_batch(net, opt, X, Y)
        elif way == "new optimiser":
            opt, first = optim.SGD(net.parameters(), lr=0), 4
        elif way == "left out":
            run([], 5, (net, opt), initial_epoch="auto")
        elif way == "no epoch":
            first = None
        seen = set()
        written = Log(epoch_begin=lambda *_, seen=seen: seen.add((epoch_in("loss"), epoch_in("mae"))))
        run([written, *savers(order, save_weights_only=weights_only)], 7, (net, opt), initial_epoch=first)
        assert seen == {(3, 2)}
        assert (epoch_in("loss"), epoch_in("mae")) == (7, 2)


@pytest.mark.parametrize("data", [X, BATCHES], ids=["table", "iterable"])
@pytest.mark.parametrize("start", ["last-4", "loss"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_trained_network_with_a_new_optimiser_must_beat_the_best_file(weights_only, start, data):
    run(savers(save_weights_only=weights_only), 4)
    net, _ = hotloop.load(start)
    model = net, optim.SGD(net.parameters(), lr=0)
    run(savers(save_weights_only=weights_only), 2, model, x=data)
    assert epoch_in("loss") == 3


@pytest.mark.parametrize("then_all_rows", [False, True])
def test_a_run_on_other_rows_must_beat_the_best_file_too(then_all_rows):
    run(savers(), 4)
    model, callbacks = hotloop.load("last-4"), [] if then_all_rows else [scripted(9), *savers([0])]
    training.fit(*model, X[:3], Y[:3], callbacks=callbacks, verbose=0, **HELD)
    if then_all_rows:
        run(savers([0]), 1, model)
    assert epoch_in("loss") == 3


def as_version_0_1(path):
    """Rewrite a file without what that version did not record."""
    header, tensors = saving.read_header(path), safetensors.numpy.load_file(path)
    del header["logs"]
    if header["training"]:
        header["training"].pop("fingerprint", None)
        for state in header["training"]["states"].values():
            for key in "mode", "file":
                state.pop(key, None)
    text = json.dumps(header)
    safetensors.numpy.save_file(tensors, path, {"hotloop": text, "hotloop.sha256": saving._checksum(text, tensors)})


@pytest.mark.parametrize(("last", "weights_only"), [("last-1", False), ("last-4", True)])
def test_best_files_of_version_0_1_are_kept_too(last, weights_only, tmp_path):
    run(savers(save_weights_only=weights_only), 4)
    for path in tmp_path.iterdir():
        as_version_0_1(path)
    before = contents(tmp_path)
    run(savers((1, 0), save_weights_only=weights_only), 6, hotloop.load(last), initial_epoch="auto")
    assert contents(tmp_path) == before


def test_a_best_file_of_unknown_worth_is_copied_before_it_is_replaced(tmp_path):
    hotloop.save("loss", identity()[0])
    before = contents(tmp_path)["loss"]
    with pytest.warns(UserWarning, match="loss does not record its val_loss"):
        run(savers([0]), 5, initial_epoch=3)
    assert (contents(tmp_path)["loss.previous-1"], len(contents(tmp_path)), epoch_in("loss")) == (before, 2, 5)


def test_a_best_value_from_an_older_checkpoint_does_not_stand_for_the_files(tmp_path):
    run(savers(save_weights_only=True), 4)
    as_version_0_1("loss")
    before = contents(tmp_path)["loss"]
    with pytest.warns(UserWarning, match="loss does not record its val_loss"):
        run(savers([0], save_weights_only=True), 2, hotloop.load("last-1"), initial_epoch="auto")
    assert contents(tmp_path)["loss.previous-1"] == before


def test_early_stopping_finds_its_own_state_after_further_steps_and_in_another_order():
    def stoppers():
        return [EarlyStopping(patience=9), EarlyStopping("val_mae", patience=9, restore_best_weights=True)]

    run(stoppers(), 4, model := identity(0.01))
    training.train_on_batch(*model, X, Y)
    hotloop.save("model", *model)
    run(resumed := stoppers()[::-1], 6, model := hotloop.load("model"), initial_epoch="auto")
    assert ([stopper.best for stopper in resumed], model[0].params()[0]) == ([1, 1], 2)


@pytest.mark.parametrize("last", ["last-2", "last-4"])
def test_a_resumed_log_has_each_epoch_once(last, tmp_path):
    run([*savers([2]), CSVLogger("a"), CSVLogger("b")], 4)
    net, opt = hotloop.load(last)
    training.train_on_batch(net, opt, X, Y)
    run([CSVLogger("b")], 6, (net, opt), initial_epoch="auto")
    assert [line.split(",")[0] for line in (tmp_path / "b").read_text().split()] == ["epoch", *"012345"]


@pytest.mark.parametrize("append", [False, True])
def test_a_log_whose_last_line_has_no_end_is_continued_on_a_new_line(append, tmp_path):
    (tmp_path / "log").write_text("epoch,loss\n0,12")
    fit(CSVLogger("log", append=append), epochs=2, initial_epoch=1)
    assert (tmp_path / "log").read_text().split() == ["epoch,loss", "0,12", "1,11.0"]


def rows_seen(net, opt, batches, **options):
    """Each row of the data is one-hot, so a weight of the network moves only in the steps that have its row."""
    seen, before = [], net.params().copy()

    def note(*_):
        seen.extend(np.flatnonzero(net.params() != before).tolist())
        before[...] = net.params()

    training.fit(net, opt, batches, verbose=0, callbacks=[Log(train_batch_end=note)], initial_epoch="auto", **options)
    return seen


def checkpointed(batches, rows, **options):
    """Train for two epochs, with a checkpoint after each batch."""
    net = L.MultiLayerNetwork([L.OutputLayer(1, loss="mse", has_bias=False)], input_shape=(rows,), seed=0)
    saver = ModelCheckpoint("{epoch}-{batch}", save_freq=1)
    training.fit(net, optim.SGD(net.parameters(), lr=0.1), batches, epochs=2, verbose=0, callbacks=[saver], **options)
    return net


def loader(rows, shuffle, seed=0):
    data = torch.utils.data.TensorDataset(torch.eye(rows), torch.full((rows, 1), 9.0))
    return torch.utils.data.DataLoader(data, rows // 5, shuffle, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("old", [False, True], ids=["", "version 0.1"])
@pytest.mark.parametrize("rows", [20, 600])
def test_an_epoch_resumed_on_a_data_loader_sees_all_its_rows(rows, old):
    for shuffle in True, False:
        whole = checkpointed(loader(rows, shuffle), rows)
        if old:
            as_version_0_1("2-3")
        net, opt = hotloop.load("2-3")
        seen = rows_seen(net, opt, loader(rows, shuffle, seed=1), epochs=2)
        assert sorted(seen) == list(range(0 if shuffle else rows * 3 // 5, rows))
        assert shuffle or np.array_equal(net.params(), whole.params())
        assert rows_seen(*hotloop.load("2-5"), loader(rows, shuffle, seed=1), epochs=2) == []


def test_a_pass_of_several_epochs_goes_back_only_to_the_start_of_the_resumed_one():
    def noisy(seed):
        """The rows come in one order, with labels that differ from run to run."""
        return [(np.eye(10)[[row]], np.array([[9.0 + seed]])) for row in range(10)]

    checkpointed(noisy(0), 10, steps_per_epoch=5)
    for path in "2-3", "1-5":
        assert rows_seen(*hotloop.load(path), noisy(1), epochs=2, steps_per_epoch=5)[-5:] == [5, 6, 7, 8, 9]


def test_an_epoch_resumed_on_a_generator_sees_all_its_rows():
    def endless(seed):
        rng = np.random.default_rng(seed)
        while True:
            for row in rng.permutation(10):
                yield np.eye(10)[[row]], np.array([[9.0]])

    options = {"epochs": 2, "steps_per_epoch": 10}
    whole = checkpointed(endless(0), 10, steps_per_epoch=10)
    assert sorted(rows_seen(*hotloop.load("2-3"), endless(1), **options)) == list(range(10))
    assert rows_seen(*hotloop.load("2-10"), endless(1), **options) == []

    started = endless(0)
    for _ in range(13):
        next(started)
    for in_place in started, itertools.islice(endless(0), 13, None):
        net, opt = hotloop.load("2-3")
        assert len(rows_seen(net, opt, in_place, **options)) == 7
        assert np.array_equal(net.params(), whole.params())


@pytest.mark.parametrize(
    "wrapped",
    [iter, itertools.cycle, lambda batches: map(tuple, batches), lambda batches: itertools.chain(batches, batches)],
    ids=["iter", "cycle", "map", "chain"],
)
def test_an_epoch_resumed_on_a_new_iterator_sees_all_its_rows(wrapped):
    options = {"epochs": 2, "steps_per_epoch": 5}
    checkpointed(itertools.cycle(loader(20, True)), 20, steps_per_epoch=5)
    assert sorted(rows_seen(*hotloop.load("2-3"), wrapped(loader(20, True, seed=1)), **options)) == list(range(20))


def test_an_epoch_resumed_on_its_own_iterator_takes_only_the_rest():
    def interrupt(_, batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    net = L.MultiLayerNetwork([L.OutputLayer(1, loss="mse", has_bias=False)], input_shape=(20,), seed=0)
    opt, batches = optim.SGD(net.parameters(), lr=0.1), itertools.cycle(loader(20, False))
    with pytest.raises(KeyboardInterrupt):
        training.fit(net, opt, batches, steps_per_epoch=5, verbose=0, callbacks=[Log(train_batch_end=interrupt)])
    assert not hasattr(pickle.loads(pickle.dumps(net))._resume_state, "iterator")
    assert rows_seen(net, opt, batches, steps_per_epoch=5) == list(range(12, 20))
    assert net._resume_state.iterator is None


# What must replace no file.


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_parameters_that_are_not_finite_replace_no_file(value, tmp_path):
    net, opt = identity()
    writers = {"whole": lambda path: hotloop.save(path, net, opt), "net": lambda path: hotloop.save(path, net)}
    writers["opt"] = opt.save
    for name, write in writers.items():
        write(name)
    before, net.params()[0] = contents(tmp_path), value
    for name, write in writers.items():
        with pytest.raises(ValueError, match=f"only a finite model may replace {name}, but the parameters hold"):
            write(name)
    assert contents(tmp_path) == before
    hotloop.save("new", net)
    np.testing.assert_equal(epoch_in("new"), value)


def test_a_state_with_nan_replaces_no_file():
    opt = optim.Adam([param := optim.Parameter(np.zeros(2), np.ones(2))])
    opt.step()
    opt.save("state")
    opt.state[param]["exp_avg"][1] = np.nan
    with pytest.raises(ValueError, match="state holds NaN"):
        opt.save("state")


@pytest.mark.parametrize("weight", [np.nan, 1e200], ids=["parameters", "only the loss"])
@pytest.mark.parametrize(
    "options", [{}, {"save_weights_only": True}, {"save_freq": 1}, {"save_best_only": True, "monitor": "val_loss"}]
)
def test_a_diverged_model_is_no_checkpoint(options, weight):
    def spoil(self, epoch, logs):
        self.model.params()[0] = weight if epoch else 7

    improving = Log(epoch_end=lambda _, epoch, logs: logs.update(val_loss=-epoch))
    with pytest.warns(UserWarning, match="epoch 2: last is not written, because the"):
        fit(Log(epoch_begin=spoil), improving, ModelCheckpoint("last", **options), epochs=2, **HELD)
    assert epoch_in("last") == 7


def test_early_stopping_restores_no_diverged_model():
    spoil = Log(epoch_end=lambda self, epoch, _: epoch and self.model.params().fill(np.nan))
    fit(scripted(2, 1), spoil, EarlyStopping(restore_best_weights=True), epochs=2)
    assert spoil.model.params()[0] == 1


def refuse(*_):
    raise ValueError("refused")


REFUSALS = {
    "a folder as the checkpoint": lambda: {"callbacks": [ModelCheckpoint(".")]},
    "a log with another separator": lambda: {"callbacks": [CSVLogger("log", ";", append=True)]},
    "no mode": lambda: {"callbacks": [Log(), EarlyStopping("f1")]},
    "a user's callback": lambda: {"callbacks": [Log(train_begin=refuse)]},
    "a schedule": lambda: {"callbacks": [LearningRateScheduler(refuse)]},
    "a metric": lambda: {"callbacks": [LearningRateScheduler(lambda epoch: 0.5)], "metrics": [refuse]},
}


@pytest.mark.parametrize("first", [None, "auto"])
@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
def test_a_refused_fit_changes_neither_a_file_nor_the_network(refusal, first, tmp_path):
    net = L.MultiLayerNetwork([L.OutputLayer(1, loss="mse", dropout=0.5)], input_shape=(1,), seed=0)
    opt, options = optim.Adam(net.parameters()), refusal()
    history = fit(
        CSVLogger("log"), ModelCheckpoint("last"), EarlyStopping("loss", patience=9), model=(net, opt), epochs=3
    )
    before, (header, _) = contents(tmp_path), saving.contents(net, opt)
    writers = CSVLogger("log"), CSVLogger("new/log"), ModelCheckpoint("last", save_freq=1)
    with pytest.raises(ValueError, match=r"must|refused"):
        fit(*writers, *options.pop("callbacks"), model=(net, opt), epochs=5, initial_epoch=first, **options)
    assert contents(tmp_path) == before
    assert (saving.contents(net, opt)[0], net.history) == (header, history)
