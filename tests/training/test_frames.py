"""A network that was fitted on data frames knows their columns, and rows in different orders are refused."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import hotloop
from hotloop import layers as L
from hotloop import optim, training

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.standard_normal((24, 4)).astype(np.float32), columns=["age", "size", "rate", "gap"])
Y = pd.DataFrame(RNG.standard_normal((24, 3)), columns=["low", "mid", "high"])
OTHER_X, OTHER_Y = X[["rate", "age", "gap", "size"]], Y[["mid", "high", "low"]]


def network():
    return L.MultiLayerNetwork([L.AutoEncoder(5), L.OutputLayer(3, loss="mse")], input_shape=(4,), seed=0)


def fit(net, *data, **options):
    return training.fit(net, optim.SGD(net.parameters(), lr=0.01), *data, verbose=0, **options).history


def fitted(x=X, y=Y):
    fit(net := network(), x, y)
    return net


def pretrained(net, x):
    return training.pretrain(net, optim.SGD(net.parameters()), x, verbose=0)["0"].history["loss"]


def halves(x, y, later_x, later_y):
    return [(x[:12], y[:12]), (later_x[12:], later_y[12:])]


CALLS = {
    "output": lambda net, x, y: net.output(x),
    "feed_forward": lambda net, x, y: net.feed_forward(x)["0"],
    "rnn_time_step": lambda net, x, y: net.rnn_time_step(x),
    "score": lambda net, x, y: net.score(x, y),
    "score_examples": lambda net, x, y: net.score_examples(x, y),
    "gradient": lambda net, x, y: net.compute_gradient_and_score(x, y),
    "train_on_batch": lambda net, x, y: training.train_on_batch(net, optim.SGD(net.parameters()), x, y),
    "predict": lambda net, x, y: training.predict(net, x),
    "predict on frames": lambda net, x, y: training.predict(net, [X[:12], x[12:]]),
    "rows as series": lambda net, x, y: net.output([row for _, row in x.iterrows()]),
    "evaluate": lambda net, x, y: training.evaluate(net, x, y, metrics=["mae"])["mae"],
    "fit": lambda net, x, y: fit(net, x, y)["loss"],
    "validation": lambda net, x, y: fit(net, X, Y, validation_data=(x, y))["val_loss"],
    "iterable": lambda net, x, y: fit(net, halves(X, Y, x, y))["loss"],
    "pretrain": lambda net, x, y: pretrained(net, x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_another_order_gives_the_same_bits_and_other_names_are_refused(call):
    np.testing.assert_array_equal(call(fitted(), OTHER_X, OTHER_Y), call(fitted(), X, Y))
    net = fitted()
    for x, message in [
        (X.drop(columns="rate"), "lacks 'rate'"),
        (X.rename(columns={"gap": "Gap"}), "lacks 'gap' and also has 'Gap'"),
        (X.assign(extra=1), "also has 'extra'"),
        (X.rename(columns={"gap": "age"}), "'age' more than once"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(net, x, Y)


@pytest.mark.parametrize("name", ["validation", "iterable"])
def test_the_first_frame_of_the_first_fit_sets_the_order(name):
    assert CALLS[name](network(), OTHER_X, OTHER_Y) == CALLS[name](network(), X, Y)


@pytest.mark.parametrize("name", CALLS)
def test_only_training_teaches_the_columns(name):
    CALLS[name](net := network(), X, Y)
    trains = name in ("gradient", "train_on_batch", "fit", "validation", "iterable")
    assert net.input_columns == ({"input": list(X)} if trains or name == "pretrain" else {})
    assert net.label_columns == ({"1": list(Y)} if trains else {})


def test_arrays_go_by_position_and_leave_the_names():
    net = fitted()
    fit(net, X.to_numpy(), Y.to_numpy())
    np.testing.assert_array_equal(net.output(OTHER_X), net.output(np.ascontiguousarray(X)))


@pytest.mark.parametrize(
    "names",
    [
        X.columns,
        pd.RangeIndex(4),
        [0.5, "0.5", np.int64(3), np.nan],
        pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
        pd.date_range("2020-01-01", periods=4),
        pd.interval_range(0, 4),
    ],
    ids=["text", "numbered", "mixed", "two levels", "dates", "intervals"],
)
def test_the_names_are_saved_pickled_and_copied(names, tmp_path):
    net = fitted(x := X.set_axis(names, axis=1))
    hotloop.save(tmp_path / "model", net)
    for twin in hotloop.load(tmp_path / "model")[0], pickle.loads(pickle.dumps(net)), copy.deepcopy(net):
        assert twin.input_columns == net.input_columns
        assert twin.score(x.iloc[:, [2, 0, 3, 1]], OTHER_Y) == net.score(x, Y)
    assert network().input_columns == {}


class Refusing(training.Callback):
    def on_train_begin(self, logs):
        raise ValueError("not today")


@pytest.mark.parametrize(
    "changes",
    [
        {"y": Y[:5]},
        {"x": X.rename(columns={"gap": "age"})},
        {"x": X.where(X < 1)},
        {"validation_data": (X.rename(columns={"gap": "other"}), Y)},
        {"callbacks": [Refusing()]},
    ],
)
def test_a_refused_fit_leaves_no_names(changes):
    net = network()
    with pytest.raises(ValueError, match=r"must|not today"):
        fit(net, **{"x": X, "y": Y} | changes)
    assert net.input_columns == net.label_columns == {}


def test_each_input_and_output_of_a_graph_has_its_own_columns():
    nodes = {"both": (L.MergeVertex(), "a", "b")} | {name: (L.OutputLayer(3, loss="mse"), "both") for name in "uv"}
    net = L.ComputationGraph(nodes, inputs={"a": (4,), "b": (4,)}, outputs=["u", "v"])
    fit(net, [X, OTHER_X], {"v": Y, "u": OTHER_Y})
    assert net.input_columns == {"a": list(X), "b": list(OTHER_X)}
    assert net.score([OTHER_X, X], [Y, OTHER_Y]) == net.score([X.values, OTHER_X.values], [OTHER_Y.values, Y.values])


def test_sequences_that_are_frames_and_frames_of_indices():
    net = L.MultiLayerNetwork([L.LastTimeStepLayer(L.GRU(3)), L.OutputLayer(2)], input_shape=(None, 4))
    fit(net, [X[:12], OTHER_X[12:]], [0, 1])
    np.testing.assert_array_equal(net.output([OTHER_X[:12], X[12:]]), net.output(X.to_numpy().reshape(2, 12, 4)))
    layers = [L.EmbeddingSequenceLayer(5, 2), L.GlobalPoolingLayer(), L.OutputLayer(2)]
    net, words = L.MultiLayerNetwork(layers, input_shape=(None,)), pd.DataFrame(RNG.integers(5, size=(2, 6)))
    fit(net, words, [0, 1])
    assert net.output(words.iloc[:, :4]).shape == (2, 2)  # numbered steps are no names


def test_a_label_mask_follows_the_columns_of_its_labels():
    net, y = fitted(), Y.where(Y < 0.5)
    expected, other = net.score(X, y, label_mask=y.notna()), y[OTHER_Y.columns]
    for labels, mask in (other, other.notna()), (y, other.notna()), (other, other.notna().to_numpy()):
        assert net.score(X, labels, label_mask=mask) == expected
    with pytest.raises(ValueError, match=f"row {y['high'].isna().argmax()}, column 'high'"):
        net.score(X, other.fillna({"low": 0, "mid": 0}))


@pytest.mark.parametrize("argument", ["y", "mask", "label_mask", "sample_weight"])
def test_the_same_index_in_another_order_is_refused(argument):
    net, data = network(), {"x": X, "y": Y, argument: Y if argument == "y" else X["age"] > 0}
    shuffled = data | {argument: data[argument].sample(frac=1, random_state=0)}
    for call in (
        lambda: fit(net, **shuffled),
        lambda: training.evaluate(net, [shuffled]),
        lambda: training.train_on_batch(net, optim.SGD(net.parameters()), **shuffled),
    ):
        with pytest.raises(ValueError, match=f"{argument} must have its rows in the order of x"):
            call()


def test_other_indexes_go_by_position():
    net = network()
    assert net.score(X[:-1], Y[1:]) == net.score(X[:-1].set_axis(list("abcdefghijklmnopqrstuvw")), Y[1:])
    assert net.score(X[:-1], Y[1:]) == net.score(X[:-1].to_numpy(), Y[1:].to_numpy())


@pytest.mark.parametrize("names", [["age", "size", "rate", "gap"], ["age", "size in m", "rate", "gap"]])
def test_named_tuples_go_by_name(names):
    net = fitted(x := X.set_axis(names, axis=1))
    rows = list(x.iloc[:, [2, 1, 3, 0]].itertuples(index=False))
    np.testing.assert_array_equal(net.output(rows), net.output(x))
    np.testing.assert_array_equal(training.predict(net, rows), net.output(x))
    with pytest.raises(ValueError, match="also has 'Index'"):
        net.output(list(x.iloc[:, :1].itertuples()))


def test_a_series_with_a_name_is_a_frame_of_one_column():
    net = L.MultiLayerNetwork([L.OutputLayer(3, loss="mse")], input_shape=(1,), seed=0)
    fit(net, X[["age"]], Y)
    for series in X["age"], X["age"].rename(None):
        np.testing.assert_array_equal(net.output(series), net.output(X[["age"]]))
    with pytest.raises(ValueError, match="lacks 'age' and also has 'size'"):
        net.output(X["size"])


ROWS = {"iterrows": lambda x: [row for _, row in x.iterrows()], "itertuples": lambda x: list(x.itertuples(index=False))}


@pytest.mark.parametrize("rows_of", ROWS.values(), ids=ROWS)
def test_the_rows_of_a_frame_teach_its_columns_and_other_names_are_refused(rows_of):
    net = fitted(rows_of(X), rows_of(Y))
    assert net.input_columns == {"input": list(X.columns)}
    assert net.score(OTHER_X, OTHER_Y) == net.score(X.to_numpy(), Y.to_numpy())
    np.testing.assert_array_equal(net.output([X.to_numpy()[0], *rows_of(OTHER_X)[1:]]), net.output(X))
    with pytest.raises(ValueError, match="lacks 'age'"):
        net.output(rows_of(X.set_axis(list("abcd"), axis=1)))
    np.testing.assert_array_equal(net.output(rows_of(pd.DataFrame(X.to_numpy()))), net.output(X))


def test_without_known_columns_the_examples_of_a_list_follow_the_first():
    net = network()
    np.testing.assert_array_equal(net.output([X.iloc[0], OTHER_X.iloc[1]]), net.output(X[:2]))
    net = L.MultiLayerNetwork([L.DenseLayer(2)], input_shape=(None, 4))
    np.testing.assert_array_equal(net.output([X[:5], OTHER_X[5:10]]), net.output(X[:10].to_numpy().reshape(2, 5, 4)))


def test_the_steps_of_a_sequence_in_another_order_are_refused():
    net = L.MultiLayerNetwork([L.RnnOutputLayer(1, loss="mse")], input_shape=(None, 4))
    x, y = [X[:5], X[5:10]], [Y["low"][:5], Y["low"][5:10]]
    assert net.score(x, y) == net.score(np.array(x), np.array(y))
    with pytest.raises(ValueError, match=r"y\[1\] must have its rows in the order of x\[1\]"):
        net.score(x, [y[0], y[1][::-1]])


@pytest.mark.parametrize("kind", [pd.Timestamp, str])
def test_windows_of_a_series_go_by_position(kind):
    series = pd.Series(np.arange(27.0) / 27, [kind(day) for day in pd.date_range("2020-01-01", periods=27)])
    net = fitted(windows := [series.iloc[start : start + 4] for start in range(24)])
    assert not net.input_columns
    np.testing.assert_array_equal(net.output(windows), net.output(np.array(windows)))
