"""Data as people bring them: the forms that are taken, and the values that are refused."""

import decimal

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.layers import tape
from hotloop.layers.core import screening

RNG = np.random.default_rng(0)
X, Y = RNG.integers(4, size=(40, 3)).astype(float), RNG.choice([0, 2], size=40)
NAMES = ["age", "size", "rate"]


def network(last=None, shape=(3,), **options):
    return L.MultiLayerNetwork([last or L.OutputLayer(3)], input_shape=shape, seed=0, **options)


def fit(net, *data, **options):
    return training.fit(net, optim.Adam(net.parameters(), lr=0.05), *data, verbose=0, **options)


def results(x, y):
    """Of every call that takes data."""
    net, stepped = network(), network()
    found = [net.output(x), net.feed_forward(x)["0"], training.predict(net, x), net.score(x, y)]
    found += [net.score_examples(x, y), net.score_and_output(x, y).score, training.evaluate(net, x, y)["loss"]]
    found += [net.compute_gradient_and_score(x, y), net.gradients_view().copy()]
    found += [training.train_on_batch(stepped, optim.SGD(stepped.parameters()), x, y), stepped.params()]
    found += [fit(net, x, y, validation_data=(x, y)).history["val_loss"], net.params()]
    return np.concatenate([np.ravel(each) for each in found])


INPUTS = {
    "lists": X.tolist,
    "tuples": lambda: tuple(map(tuple, X)),
    "list of arrays": lambda: list(X),
    "list of tensors": lambda: list(torch.tensor(X, requires_grad=True)),
    "objects": lambda: X.astype(object),
    "decimals": lambda: [[decimal.Decimal(value) for value in row] for row in X],
    "series of rows": lambda: pd.Series(list(X)),
    "mixed frame": lambda: pd.DataFrame(X, columns=NAMES).astype({"age": "Int8", "size": object, "rate": "category"}),
    "nullable floats": lambda: pd.DataFrame(X, dtype="Float32"),
    "sparse frame": lambda: pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
    "sparse matrix": lambda: scipy.sparse.dok_array(X),
    "masked array": lambda: np.ma.array(X, mask=False),
}
LABELS = {
    "list": Y.tolist,
    "list of NumPy's numbers": lambda: list(Y),
    "floats": lambda: Y.astype(np.float32),
    "column of floats": lambda: Y[:, None] * 1.0,
    "objects": lambda: pd.Series(Y, dtype=object),
    "categories": lambda: pd.Series(Y, dtype="category"),  # whose codes are 0 and 1
    "categorical": lambda: pd.Categorical(Y, categories=[2, 1, 0]),
    "nullable": lambda: pd.array(Y, "UInt8"),
    "index": lambda: pd.Index(Y),
    "frame": lambda: pd.DataFrame({"kind": Y * 1.0}),
}


@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
def test_every_call_takes_every_form_of_input(make):
    np.testing.assert_allclose(results(make(), Y), results(X, Y), 1e-5, 1e-6)  # the order of a sum follows strides


@pytest.mark.parametrize("make", LABELS.values(), ids=LABELS)
def test_every_call_takes_every_form_of_class_numbers(make):
    np.testing.assert_array_equal(results(X, make()), results(X, Y))


def test_booleans_are_classes_or_a_yes_or_a_no():
    for columns in 1, 2:
        net = network(L.OutputLayer(columns))
        for y in Y > 0, pd.Series(Y > 0, dtype="boolean"), (Y > 0).tolist():
            assert net.score(X, y) == net.score(X, Y // 2)


def test_a_list_of_one_array_is_a_row_or_a_batch_by_its_shape():
    net, one_hot = network(), np.eye(3)[Y]
    assert net.score([X[0]], [one_hot[0]]) == net.score([X[:1]], [one_hot[:1]]) == net.score(X[:1], one_hot[:1])
    assert training.predict(net, [X[0]]).shape == (1, 3)
    assert network(shape=(1,)).output(list(X[:, :1])).shape == (40, 3)


def test_each_input_of_a_graph_may_be_a_list_of_rows():
    nodes = {"both": (L.MergeVertex(), "a", "b"), "out": (L.OutputLayer(3), "both")}
    net = L.ComputationGraph(nodes, inputs={"a": (3,), "b": (3,)}, outputs="out")
    for x in [X.tolist(), list(X)], [list(X), list(X)], {"a": list(X), "b": X.tolist()}:
        assert net.score(x, Y) == net.score([X, X], Y)
        assert training.evaluate(net, x, Y) == training.evaluate(net, [X, X], Y)


def spoilt(array, place, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[place] = value
    return array


def frame_with(value, dtype):
    frame = pd.DataFrame(X, columns=NAMES, index=[f"r{row}" for row in range(40)]).astype({"rate": dtype})
    frame.loc["r17", "rate"] = value
    return frame


HOLE = spoilt(np.zeros(X.shape, bool), (17, 2), True)
MISSING = {
    "NaN": (lambda: spoilt(X, HOLE, np.nan), "row 17, column 2"),
    "infinity": (lambda: spoilt(X, HOLE, -np.inf), "got -inf in row 17, column 2"),
    "too large for float32": (lambda: spoilt(X, HOLE, 1e300), "row 17, column 2"),
    "None": (lambda: spoilt(X, HOLE, None, object).tolist(), "row 17, column 2"),
    "masked integer": (lambda: np.ma.array(X.astype(int), mask=HOLE), "row 17, column 2"),
    "masked rows": (lambda: list(np.ma.array(X, mask=HOLE)), "row 17, column 2"),
    "masked entries": (lambda: [list(row) for row in np.ma.array(X, mask=HOLE)], "row 17, column 2"),
    "sparse": (lambda: scipy.sparse.csr_array(spoilt(X, HOLE, np.nan)), "row 17, column 2"),
    **{
        f"{value} among {dtype}": (lambda v=value, d=dtype: frame_with(v, d), r"row 17 \(index 'r17'\), column 'rate'")
        for value, dtype in [(np.nan, float), (pd.NA, "Int64"), (pd.NA, object), (pd.NaT, object), (None, "category")]
    },
}


@pytest.mark.parametrize(("make", "place"), MISSING.values(), ids=MISSING)
def test_a_missing_input_is_refused_with_its_place(make, place):
    net, x = network(), make()
    before, opt = net.params().copy(), optim.SGD(net.parameters())
    for call in (
        lambda: net.output(x),
        lambda: net.score(x, Y),
        lambda: training.predict(net, x, batch_size=5),
        lambda: training.evaluate(net, x, Y, batch_size=5),
        lambda: training.train_on_batch(net, opt, x, Y),
        lambda: fit(net, x, Y, batch_size=5, shuffle=False, validation_split=0.7),
        lambda: fit(net, X, Y, validation_data=(x, Y)),
    ):
        with pytest.raises(ValueError, match=f"x must .*{place}"):
            call()
    assert np.array_equal(net.params(), before)
    shown = ~HOLE.any(1)
    assert training.evaluate(net, x, Y, mask=shown) == pytest.approx(training.evaluate(net, X, Y, label_mask=shown))


def test_rows_that_are_read_by_the_batch_keep_their_numbers(tmp_path, monkeypatch):
    class Filled:
        """Gives masked integers, as a netCDF variable with a fill value does."""

        shape = X.shape

        def __getitem__(self, rows):
            return np.ma.array(X.astype(int), mask=HOLE)[rows]

    monkeypatch.setattr(training.data.sources, "_CHECKED_AT_ONCE", 200)
    np.save(tmp_path / "x.npy", x := spoilt(X, HOLE, np.nan))
    np.save(tmp_path / "clean.npy", X)
    mapped, clean = (np.load(tmp_path / name, mmap_mode="r") for name in ("x.npy", "clean.npy"))
    net = network()
    before = net.params().copy()
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for lazy in file.create_dataset("x", data=x), mapped, np.ma.array(clean, mask=HOLE), Filled():
            with pytest.raises(ValueError, match="row 17, column 2"):
                fit(net, lazy, Y, batch_size=4)
            with pytest.raises(ValueError, match="row 17, column 2"):
                training.predict(net, lazy, batch_size=5)
        with pytest.raises(ValueError, match=r"y must .* in row 31"):
            fit(net, clean, file.create_dataset("y", data=spoilt(Y, 31, np.nan, float)))
    assert np.array_equal(net.params(), before)


def test_an_iterable_names_the_batch():
    x = spoilt(X, HOLE, np.nan)
    net, batches = network(), [(pd.DataFrame(x, columns=NAMES)[i : i + 5], Y[i : i + 5]) for i in range(0, 40, 5)]
    with pytest.raises(ValueError, match=r"row 2 of batch 3 \(index 17\), column 'rate'"):
        fit(net, batches)
    assert np.isfinite(net.params()).all()


def test_a_table_is_screened_once(tmp_path, monkeypatch):
    seen, holds = [], screening.Domain.holds
    monkeypatch.setattr(screening.Domain, "holds", lambda self, values: seen.append(values) or holds(self, values))
    np.save(tmp_path / "x.npy", X)
    for x in X, np.load(tmp_path / "x.npy", mmap_mode="r"):
        seen.clear()
        fit(network(), x, Y, epochs=3, batch_size=4)
        assert sum(len(values) for values in seen if values.ndim == 2) == len(X)


def test_steps_and_pixels_are_named():
    with pytest.raises(ValueError, match="row 2999, column 1"):
        network().output(spoilt(np.ones((3000, 3), np.float32), (2999, 1), np.nan))
    with pytest.raises(ValueError, match="row 1, step 4, column 2"):
        network(L.RnnOutputLayer(2), (None, 3)).output(spoilt(np.ones((2, 5, 3)), (1, 4, 2), np.nan))
    with pytest.raises(ValueError, match=r"row 1, channel 2, position \(3, 0\)"):
        network(shape=(4, 4, 3), data_format="NHWC").output(spoilt(np.ones((2, 4, 4, 3)), (1, 3, 0, 2), np.nan))


@pytest.mark.parametrize(
    ("last", "y", "message"),
    [
        (L.OutputLayer(3), pd.Series(spoilt(Y, 9, None, object), name="kind"), "missing value.*row 9, column 'kind'"),
        (L.OutputLayer(3), np.ma.masked_equal(spoilt(Y, 9, 1), 1), "missing value.*row 9"),
        (L.OutputLayer(3), spoilt(Y, 9, 0.5, float), "got 0.5 in row 9: only whole numbers"),
        (L.OutputLayer(3), spoilt(np.eye(3)[Y], (9, 1), np.nan), "row 9, column 1"),
        (L.OutputLayer(3, loss="mse"), spoilt(X, (9, 1), np.inf), "got inf in row 9, column 1"),
        (L.OutputLayer(1), Y, rf"\[0, 1\], got 2 in row {Y.argmax()}"),
        (L.OutputLayer(3, loss="xent"), -np.eye(3)[Y], r"\[0, 1\], got -1.0 in row 0"),
        (L.LossLayer(loss="multilabel"), X, r"\[0, 1\]"),
        (L.OutputLayer(1, loss="fmeasure"), Y - 1, r"\[0, 1\], got -1"),
        (L.OutputLayer(1, loss="hinge"), Y // 2, "-1 for no and 1 for yes, got 0"),
    ],
)
def test_a_label_that_the_loss_cannot_take_is_refused(last, y, message):
    net = network(last)
    for call in net.score, lambda *data: training.evaluate(net, *data, batch_size=7):
        with pytest.raises(ValueError, match=f"y must .*{message}"):
            call(X, y)


def test_a_missing_label_with_a_weight_of_zero_counts_nowhere():
    net, shown = network(L.OutputLayer(1, loss="mse")), np.arange(40) != 9
    found = training.evaluate(net, X, np.where(shown, Y, np.nan), sample_weight=shown, metrics=["mae"])
    assert found == training.evaluate(net, X, Y, label_mask=shown, metrics=["mae"])


@pytest.mark.parametrize("argument", ["mask", "label_mask", "sample_weight"])
def test_masks_and_weights_may_lack_no_value(argument):
    with pytest.raises(ValueError, match=f"{argument} must .* in row 9"):
        training.evaluate(network(), X, Y, **{argument: np.ma.array(np.ones(40, bool), mask=np.arange(40) == 9)})


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (pd.DataFrame({"a": [1], "b": ["2"], "c": [3]}), TypeError, "got '2' in the column 'b'"),
        (pd.DataFrame({"a": [1], "b": pd.Categorical(["u"]), "c": [3]}), TypeError, "in the column 'b'"),
        (pd.DataFrame({"a": [1], "b": pd.to_datetime([None]), "c": [3]}), TypeError, "datetime64.* in the column 'b'"),
        ([[1, 2, 3], [1, 2]], ValueError, r"rows of one shape, got \(3,\) and \(2,\)"),
    ],
)
def test_what_is_no_table_of_numbers_is_refused(x, error, message):
    with pytest.raises(error, match=message):
        network().output(x)


MASKED = np.ma.array([[1.0, 2.0]], mask=[[0, 1]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: kernels.matmul(MASKED, np.ones((2, 2))),
        lambda: kernels.embedding(np.ones((3, 2)), list(MASKED.astype(int))),
        lambda: tape.Variable(np.ones((1, 2))) * MASKED,
        lambda: L.RepeatVector(2).forward(MASKED),
        lambda: L.OutputLayer(2, loss="mse", loss_options={"weights": MASKED[0]}),
        lambda: L.Yolo2OutputLayer(MASKED),
        lambda: network(L.OutputLayer(1, weight_init=lambda rng, shape: MASKED), (2,)),
        lambda: L.MaskLayer().forward(MASKED, mask=np.ones((1, 1), bool)),
        lambda: training.evaluate(network(), X, Y, metrics=[lambda y, p: np.ma.masked_less(p, 0.5)]),
    ],
)
def test_a_masked_array_is_refused_where_its_mask_would_be_dropped(call):
    with pytest.raises(TypeError, match="masked array"):
        call()


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [L.OutputLayer(1)], (3,)),
        (lambda: [L.OutputLayer(1, activation="sigmoid")], (3,)),
        (lambda: [L.CenterLossOutputLayer(1, lambda_=0)], (3,)),
        (lambda: [L.DenseLayer(1, activation="sigmoid"), L.LossLayer()], (3,)),
        (lambda: [L.RnnOutputLayer(1)], (2, 3)),
        (lambda: [L.DenseLayer(1), L.RnnLossLayer(activation="sigmoid")], (2, 3)),
        (lambda: [L.ConvolutionLayer(1, 1), L.CnnLossLayer(activation="sigmoid")], (3, 2, 2)),
    ],
)
def test_one_column_learns_yes_or_no(layers, shape):
    net = L.MultiLayerNetwork(layers(), input_shape=shape, seed=0)
    x = np.random.default_rng(1).standard_normal((200, *shape))
    y = (x[..., 0] if len(shape) == 2 else x[:, 0]) > 0
    assert fit(net, x, y, epochs=15, metrics=["accuracy"]).history["accuracy"][-1] > 0.93
    said = torch.tensor(net.output(x)).double().reshape(y.shape)
    expected = F.binary_cross_entropy(said, torch.tensor(y * 1.0), reduction="sum").item() / 200
    assert net.score(x, y) == pytest.approx(expected, rel=1e-3)


def test_a_softmax_over_one_column_runs_but_is_not_trained():
    """Version 0.1 saved `OutputLayer(1)` with these options."""
    net = network(L.from_config({"class": "OutputLayer", "n_out": 1, "activation": "softmax", "loss": "mcxent"}))
    assert (net.output(X) == 1).all()
    with pytest.raises(ValueError, match="for a yes or a no, use activation='sigmoid' and loss='xent'"):
        fit(net, X, Y[:, None] // 2)
