"""The order of events, the worked figures, steps, shuffling and stopping."""

import itertools

import numpy as np
import pytest
from loops import BATCHES, Log, X, Y, fit, identity

from hotloop import training
from hotloop.training.data import ordering


def test_the_events_of_training_and_their_logs():
    history = fit(log := Log(), metrics=["mae"], validation_data=(X[:2], Y[:2]))
    assert log.events == [
        ("train_begin", {}),
        ("epoch_begin", 0, {}),
        ("train_batch_begin", 0, {"batch": 0, "size": 2}),
        ("train_batch_end", 0, {"batch": 0, "size": 2, "loss": 2.5, "mae": 1.5}),
        ("train_batch_begin", 1, {"batch": 1, "size": 2}),
        ("train_batch_end", 1, {"batch": 1, "size": 2, "loss": 12.5, "mae": 2.5}),
        ("train_batch_begin", 2, {"batch": 2, "size": 1}),
        ("train_batch_end", 2, {"batch": 2, "size": 1, "loss": 25, "mae": 3}),
        ("test_begin", {}),
        ("test_batch_begin", 0, {"batch": 0, "size": 2}),
        ("test_batch_end", 0, {"batch": 0, "size": 2, "loss": 2.5, "mae": 1.5}),
        ("test_end", {}),
        ("epoch_end", 0, {"loss": 11, "mae": 3, "val_loss": 2.5, "val_mae": 1.5}),
        ("train_end", {}),
    ]
    keys = ["loss", "mae", "val_loss", "val_mae"]
    sizes = {"batch_size": 2, "epochs": 1, "steps": 3, "samples": 5}
    assert log.params == history.params == {**sizes, "verbose": 0, "do_validation": True, "metrics": keys}
    assert log.model.history is history


def test_the_events_of_the_other_modes():
    net, test, predict = identity()[0], Log(), Log()
    assert training.evaluate(net, X, Y, batch_size=3, callbacks=[test]) == {"loss": 11}
    assert training.predict(net, X, batch_size=3, callbacks=[predict]).tolist() == X[:, None].tolist()
    for mode, log in ("test", test), ("predict", predict):
        names = ["begin", *["batch_begin", "batch_end"] * 2, "end"]
        assert [event[0] for event in log.events] == [f"{mode}_{name}" for name in names]
    logs = predict.named("predict_batch_end")[1][1]
    assert (logs.pop("outputs").tolist(), logs) == ([[4], [5]], {"batch": 1, "size": 2})


def test_older_hook_names_and_a_key_that_reaches_later_callbacks():
    class Older(training.Callback):
        def on_batch_end(self, batch, logs):
            logs["mine"] = batch

    history = fit(Older(), first := Log(epoch_end=lambda _, epoch, logs: logs.update(own=7)), second := Log())
    assert [logs["mine"] for _, logs in first.named("train_batch_end")] == [0, 1, 2]
    assert second.named("epoch_end") == [[0, {"loss": 11, "own": 7}]]
    assert history.history == {"loss": [11], "own": [7]}


def test_an_exception_skips_the_end_hooks():
    with pytest.raises(ZeroDivisionError):
        fit(log := Log(train_batch_end=lambda *_: 1 / 0))
    assert log.events[-1][0] == "train_batch_end"


@pytest.mark.parametrize("batch_size", [1, 2, 3, 5, 32])
def test_the_loss_is_11_at_every_batch_size_and_from_batches(batch_size):
    batches = [(X[i : i + batch_size], Y[i : i + batch_size]) for i in range(0, 5, batch_size)]
    assert fit(batch_size=batch_size).history == fit(x=batches).history == {"loss": [11]}
    assert training.evaluate(identity()[0], iter(batches), metrics=["mae", "mse"]) == {"loss": 11, "mae": 3, "mse": 11}


@pytest.mark.parametrize(
    ("options", "epochs", "validated"),
    [
        ({"epochs": 3, "initial_epoch": 3}, [], []),
        ({"epochs": 4, "validation_freq": 2}, [0, 1, 2, 3], [1, 3]),
        ({"epochs": 4, "validation_freq": {1, 3}}, [0, 1, 2, 3], [0, 2]),
        ({"epochs": 6, "initial_epoch": 2, "validation_freq": 3}, [2, 3, 4, 5], [2, 5]),
    ],
)
def test_epochs_and_validation_are_counted_absolutely(options, epochs, validated):
    history = fit(log := Log(), validation_data=(X, Y), **options)
    assert history.epoch == epochs
    assert [epoch for epoch, logs in log.named("epoch_end") if "val_loss" in logs] == validated
    assert history.history.get("val_loss", []) == [11] * len(validated)


def test_the_split_takes_the_tail_with_its_weights_and_yields_to_validation_data():
    history = fit(validation_split=0.3, shuffle=True, sample_weight=[1, 1, 1, 0, 2], epochs=2).history
    assert history == {"loss": [14 / 3] * 2, "val_loss": [25] * 2}
    assert fit(validation_split=0.3, validation_data=(X[:1], Y[:1], [3])).history == {"loss": [11], "val_loss": [3]}


def losses(log, mode="train"):
    return [logs["loss"] for _, logs in log.named(f"{mode}_batch_end")]


def test_arrays_with_steps_are_sliced_and_carry_on():
    history = fit(log := Log(), steps_per_epoch=2, epochs=3, validation_data=(X, Y), validation_steps=1)
    assert losses(log) == [2.5, 12.5, 25] * 2
    assert history.history == {"loss": [7.5, 10, 50 / 3], "val_loss": [2.5] * 3}
    assert training.predict(identity()[0], X, batch_size=2, steps=2).ravel().tolist() == [1, 2, 3, 4]


def test_an_endless_iterator_carries_on_and_is_read_no_further():
    stream = ((X[i % 5 : i % 5 + 1], Y[:1]) for i in itertools.count())
    history = fit(x=stream, steps_per_epoch=2, epochs=2, validation_data=BATCHES, validation_steps=2)
    assert history.history == {"loss": [2.5, 12.5], "val_loss": [7.5, 7.5]}
    assert next(stream)[0] == 5


@pytest.mark.parametrize(("steps", "expected"), [(2, [7.5, 25]), (3, [11])])
def test_running_dry_warns_and_stops_without_made_up_figures(steps, expected):
    with pytest.warns(UserWarning, match=f"steps_per_epoch is {steps}, but the data ran out"):
        history = fit(log := Log(), x=BATCHES, steps_per_epoch=steps, epochs=5, validation_data=(X, Y))
    assert history.history == {"loss": expected, "val_loss": [11]}
    assert [event[0] for event in log.events[-2:]] == ["epoch_end" if steps == 2 else "epoch_begin", "train_end"]
    assert len(history.epoch) == len(expected)
    assert len(log.named("train_batch_begin")) == len(log.named("train_batch_end")) == 3
    with pytest.warns(UserWarning, match="steps is 6, but the data ran out after 3"):
        assert training.evaluate(log.model, BATCHES, steps=6) == {"loss": 11}


def stop(self, *_):
    self.model.stop_training = True


def test_stopping_within_an_epoch_skips_validation_and_gives_the_mean_so_far():
    log, model = Log(train_batch_end=lambda self, batch, _: batch and stop(self)), identity()
    assert fit(log, model=model, epochs=3, validation_data=(X, Y)).history == {"loss": [7.5]}
    assert [event[0] for event in log.events[-3:]] == ["train_batch_end", "epoch_end", "train_end"]
    assert training.evaluate(model[0], X, Y, batch_size=1) == {"loss": 11}
    assert fit(model=model, epochs=2).epoch == [0, 1]


def test_stopping_during_validation_cuts_it_short():
    history = fit(Log(test_batch_end=stop), epochs=3, validation_data=(X, Y))
    assert history.history == {"loss": [11], "val_loss": [2.5]}


def test_a_callback_may_evaluate():
    log = Log(
        epoch_end=lambda self, _, logs: (stop(self), logs.update(own=training.evaluate(self.model, X, Y)["loss"]))
    )
    assert fit(log, epochs=3).history == {"loss": [11], "own": [11]}


def test_shuffling_is_new_in_each_epoch_and_leaves_validation_and_numpys_generator_alone():
    def order(**options):
        before = np.random.get_state()[1].copy()
        fit(log := Log(), batch_size=1, epochs=4, shuffle=True, validation_data=(X, Y), **options)
        assert losses(log, "test") == [1, 4, 9, 16, 25] * 4
        assert np.array_equal(np.random.get_state()[1], before)
        return [tuple(losses(log)[i : i + 5]) for i in range(0, 20, 5)]

    assert order(seed=1) == order(seed=1) != order(seed=2) != order() == order()
    assert len(set(order())) > 2
    assert all(sorted(epoch) == [1, 4, 9, 16, 25] for epoch in order())


@pytest.mark.parametrize("shuffle", [False, True, "batch"])
@pytest.mark.parametrize(
    ("rows", "size"), [(1, 3), (12, 4), (103, 10), (2**15 + 1, 1), (100_003, 700), (70_000, 40_000)]
)
def test_a_pass_has_each_row_once_from_wherever_it_is_taken_up(shuffle, rows, size):
    everything = np.arange(rows + 7)
    batches = [everything[b] for b in ordering.batches(range(7, rows + 7), size, shuffle, [5])]
    assert np.array_equal(np.sort(np.concatenate(batches)), everything[7:])
    assert [len(batch) for batch in batches] == [size] * (rows // size) + [rows % size] * (rows % size > 0)
    if shuffle is not True:
        assert all(batch[-1] - batch[0] == len(batch) - 1 and (batch[0] - 7) % size == 0 for batch in batches)
    if rows > 10 * size:
        assert np.array_equal(np.concatenate(batches), everything[7:]) == (not shuffle)
    for done in 1, len(batches) - 1, len(batches):
        rest = [everything[b].tolist() for b in ordering.batches(range(7, rows + 7), size, shuffle, [5], done)]
        assert rest == [batch.tolist() for batch in batches[done:]]


def test_a_large_permutation_looks_random():
    order, other = (np.concatenate([*ordering.batches(range(300_000), 1000, True, [key])]) for key in (1, 2))
    for a, b in (order, np.arange(300_000)), (order[1:], order[:-1]), (order, other):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.01  # five standard errors
    assert np.bincount(order[:30_000] // 30_000).std() < 100  # a binomial count's is 52
