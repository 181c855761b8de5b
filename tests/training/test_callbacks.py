"""The standard callbacks."""

import csv

import numpy as np
import pytest
from loops import Log, X, Y, fit, identity, scripted

import hotloop
from hotloop import optim
from hotloop.training import (
    Callback,
    CSVLogger,
    EarlyStopping,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TerminateOnNaN,
)

HELD = {"validation_data": (X, Y)}


@pytest.mark.parametrize(
    ("values", "options", "epochs"),
    [
        ([5, 4, 4, 4.5, 3], {"patience": 1}, 3),
        ([5, 4, 4, 4.5, 3], {"patience": 2}, 4),
        ([5, 4, 3, 3.5, 3], {"patience": 0}, 4),
        ([5, 4.9, 4.8, 1, 1], {"patience": 2, "min_delta": -0.5}, 3),
        ([5, 4, 3, 1, 0], {"patience": 3, "baseline": 2}, 3),
        ([5, 1, 0.5, 0.2, 0], {"patience": 1, "baseline": 2}, 5),
        ([1, 2, 3, 2, 9], {"patience": 1, "monitor": "val_acc"}, 4),
        ([1, 2, 3, 2, 9], {"patience": 1, "mode": "max"}, 4),
        ([np.nan] * 5, {"patience": 2}, 2),
    ],
)
def test_early_stopping(values, options, epochs):
    stopper = EarlyStopping(**options)
    for _ in range(2):  # it starts anew
        assert len(fit(scripted(*values, key=stopper.monitor), stopper, epochs=5).epoch) == epochs


@pytest.mark.parametrize("patience", [1, 5])
def test_the_best_weights_are_restored_also_when_the_epochs_run_out(patience):
    fit(log := scripted(3, 1, 2), EarlyStopping(patience=patience, restore_best_weights=True), epochs=3)
    assert log.model.params()[0] == 2


def test_a_missing_key_warns_but_an_epoch_without_validation_does_not(recwarn):
    assert len(fit(EarlyStopping(patience=2), epochs=9, validation_freq=2, **HELD).epoch) == 6
    assert not recwarn
    with pytest.warns(UserWarning, match=r"EarlyStopping monitors 'val_loss', but the logs have only \['loss'\]"):
        assert len(fit(EarlyStopping(), Callback(), epochs=3).epoch) == 3


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (EarlyStopping(), "EarlyStopping's monitor must use keys that are logged.* needs validation_data"),
        (ReduceLROnPlateau("los"), r"monitor must use keys that are logged, which are \['loss', 'lr'\]; got"),
        (ModelCheckpoint("{los}"), "filepath must use keys that are logged"),
    ],
)
def test_a_key_that_nothing_can_log_is_refused_before_the_first_step(callback, message):
    model = identity(lr=0.1)
    with pytest.raises(ValueError, match=message):
        fit(callback, model=model)
    assert model[1].iteration == 0


def test_a_path_that_cannot_be_formatted_is_refused():
    with pytest.raises(ValueError, match="filepath must be a format"):
        ModelCheckpoint("{loss:d}")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_checkpoints_by_epoch_by_batches_and_of_the_best(tmp_path):
    fit(ModelCheckpoint(tmp_path / "a" / "{epoch:02d}-{val_loss:.1f}"), epochs=4, validation_freq=2, **HELD)
    assert names(tmp_path / "a") == ["02-11.0", "04-11.0"]
    fit(ModelCheckpoint(tmp_path / "b" / "{epoch}-{batch}-{loss}", save_freq=2, save_weights_only=True), epochs=2)
    assert names(tmp_path / "b") == ["1-2-12.5", "2-1-2.5", "2-3-25.0"]
    assert hotloop.load(tmp_path / "b" / "2-1-2.5")[1] is None
    best = ModelCheckpoint(tmp_path / "c" / "{val_loss}", save_best_only=True)
    fit(scripted(3, 1, 2), best, epochs=3, **HELD)
    fit(scripted(1.5, 0.5), best, epochs=2, **HELD)
    assert names(tmp_path / "c") == ["0.5", "1", "3"]
    assert hotloop.load(tmp_path / "c" / "1")[0].params()[0] == 2


def rows(path, **options):
    with path.open() as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(("frequency", "column"), [(2, ["NA", "11.0", "NA"]), ([1, 3], ["11.0", "NA", "11.0"])])
def test_the_log_keeps_its_validation_column(tmp_path, frequency, column):
    fit(CSVLogger(path := tmp_path / "log.csv"), epochs=3, validation_freq=frequency, **HELD)
    assert rows(path) == [["epoch", "loss", "val_loss"], *([str(i), "11.0", v] for i, v in enumerate(column))]


def test_a_nan_ends_training_and_is_logged(tmp_path, capsys):
    spoil = Log(epoch_begin=lambda self, epoch, _: epoch and self.model.params().fill(np.nan))
    fit(spoil, TerminateOnNaN(), CSVLogger(path := tmp_path / "log.csv"), epochs=3, **HELD)
    assert rows(path)[1:] == [["0", "11.0", "11.0"], ["1", "nan", "NA"]]
    assert len(spoil.named("train_batch_end")) == 4
    assert "batch 0: the loss is nan" in capsys.readouterr().out


def test_appending_writes_no_second_header_and_adds_columns(tmp_path):
    path = tmp_path / "log.csv"
    flushed = Log(epoch_end=lambda _, epoch, logs: logs.update(lines=len(rows(path))))
    assert fit(CSVLogger(path, ";", append=True), flushed).history["lines"] == [2]
    fit(CSVLogger(path, ";", append=True), epochs=2, initial_epoch=1, metrics=["mae"])
    assert rows(path, delimiter=";") == [["epoch", "loss", "mae"], ["0", "11.0", "NA"], ["1", "11.0", "3.0"]]
    with pytest.raises(ValueError, match="filename must be a log with this separator"):
        fit(CSVLogger(path, append=True))
    fit(CSVLogger(path))
    assert rows(path) == [["epoch", "loss"], ["0", "11.0"]]


@pytest.mark.parametrize(
    "schedule",
    [lambda epoch: 2.0**-epoch / 64, lambda epoch, lr: lr / 2, optim.schedules.Exponential(1 / 64, 0.5)],
    ids=["one", "two", "schedule"],
)
def test_the_scheduler_sets_the_rate_and_keeps_the_groups_ratios(schedule):
    net, opt = identity(1 / 32)
    opt.add_param_group({"params": [optim.Parameter(np.zeros(1))], "lr": 1 / 8})
    assert fit(LearningRateScheduler(schedule), model=(net, opt), epochs=3).history["lr"] == [1 / 64, 1 / 128, 1 / 256]
    assert opt.param_groups[1]["lr"] == 1 / 64


def test_a_schedules_own_type_error_is_not_hidden():
    with pytest.raises(TypeError, match="unsupported operand"):
        fit(LearningRateScheduler(lambda epoch, lr: lr + None))


def test_a_flat_loss_cuts_the_rate_after_epochs_3_and_6_down_to_its_floor():
    reducer = ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2, min_lr=0.0002)
    history = fit(scripted(*[1] * 13), reducer, model=identity(0.001), epochs=13)
    assert history.history["lr"] == [0.001] * 3 + [0.0005] * 3 + [0.00025] * 3 + [0.0002] * 4


@pytest.mark.parametrize(
    ("message", "make"),
    [
        (r"factor must be in \[0, 1\)", lambda _: ReduceLROnPlateau(factor=1)),
        ("mode must be one of", lambda _: EarlyStopping(mode="best")),
        ("patience must be at least 0", lambda _: EarlyStopping(patience=-1)),
        ("save_freq must be one of 'epoch'", lambda folder: ModelCheckpoint(folder / "a", save_freq="batch")),
        ("filepath must use keys .* got 'val_loss'", lambda folder: ModelCheckpoint(folder / "{val_loss}")),
        ("monitor must use keys .* got 'val_loss'", lambda folder: ModelCheckpoint(folder / "a", save_best_only=True)),
        ("filepath must name a file that can be written", ModelCheckpoint),
        ("filename must name a file that can be written", CSVLogger),
        ("schedule must give a rate", lambda _: LearningRateScheduler(lambda epoch: "fast")),
    ],
)
def test_mistakes_are_refused_before_the_first_step(message, make, tmp_path):
    net, opt = identity(0.1)
    with pytest.raises(ValueError, match=message):
        fit(make(tmp_path), model=(net, opt))
    assert opt.iteration == 0


@pytest.mark.parametrize("callback", [ReduceLROnPlateau(), LearningRateScheduler(lambda epoch: 0.1)])
def test_two_owners_of_the_rate_are_refused(callback):
    with pytest.raises(ValueError, match="needs an optimiser whose lr is a number"):
        fit(callback, **HELD, model=identity(optim.schedules.Fixed(0.1)))
