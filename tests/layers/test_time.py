"""Masks through a network, truncated BPTT, and stepping."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from recurrences import odd_cell
from support import assert_close, leaves

from hotloop import layers as L
from hotloop import optim, training

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((3, 7, 2)), RNG.integers(4, size=(3, 7))
LENGTHS = 7, 2, 5
MASK = np.arange(7) < np.array(LENGTHS)[:, None]


def network(*layers, shape=(None, 2), **options):
    return L.MultiLayerNetwork(list(layers), input_shape=shape, seed=0, dtype="float64", **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [L.DenseLayer(3), L.ActivationLayer("sigmoid"), L.BidirectionalLayer(L.GRU(3)), L.RnnOutputLayer(4)],
        lambda: [L.LSTM(4), L.RnnLossLayer(activation="softmax")],
        lambda: [L.MaskLayer(), L.Convolution1DLayer(3, 2, padding="causal"), L.RnnOutputLayer(4)],
        lambda: [L.GravesBidirectionalLSTM(3), L.GlobalPoolingLayer("avg"), L.OutputLayer(4)],
        lambda: [L.LastTimeStepLayer(L.SimpleRnn(3)), L.OutputLayer(4)],
    ],
)
def test_a_padded_batch_is_the_sum_of_its_sequences_whatever_the_padding(make):
    net = network(*make())
    timed, score, gradient = len(net.output_shape) == 2, 0, 0
    for n, length in enumerate(LENGTHS):
        score += net.compute_gradient_and_score(
            X[n : n + 1, :length], Y[n : n + 1, :length] if timed else Y[n : n + 1, 0]
        )
        gradient = gradient + net.gradients_view()
    x, y = np.where(MASK[..., None], X, np.nan), np.where(MASK, Y, -1) if timed else Y[:, 0]
    label_mask = MASK if isinstance(net.layers[-1], L.RnnOutputLayer) else None
    assert net.compute_gradient_and_score(x, y, mask=MASK * 1.0, label_mask=label_mask) == pytest.approx(score / 3)
    assert_close(net.gradients_view(), gradient, np.float64)


def test_a_mask_shrinks_with_the_windows_and_is_joined_by_vertices():
    vertices = {
        "a": (L.Convolution1DLayer(1, 3, stride=2), "x"),
        "b": (L.Subsampling1DLayer("max", 3, stride=2), "y"),
        "both": (L.MergeVertex(), "a", "b"),
        "ones": (L.SameDiffLambdaLayer(lambda x: 0 * x + 1), "both"),
        "shown": (L.MaskLayer(), "ones"),
    }
    net = L.ComputationGraph(vertices, inputs={"x": (7, 2), "y": (7, 2)}, outputs="shown")
    masks = np.arange(7) < np.array([[3], [6], [0]]), np.arange(7) >= np.array([[4], [7], [4]])
    assert net.output([X, X], mask=masks)[..., 0].tolist() == [[1, 0, 1], [1, 1, 0], [0, 0, 1]]
    assert net.output([X, X], mask={"x": masks[0]}).all()


def test_mask_zero_finds_the_padding_for_its_layer_alone():
    net, plain = network(L.MaskZeroLayer(L.LSTM(3), -9)), network(L.LSTM(3))
    x = np.where(MASK[..., None], X, -9)
    x[0, 0, 0] = -9
    assert np.array_equal(net.output(x), plain.output(x, mask=MASK))


@pytest.mark.parametrize("pooling", ["max", "avg", "sum", "pnorm"])
def test_pooling_nothing_gives_zero_and_no_gradient(pooling):
    net = network(L.DenseLayer(4), L.GlobalPoolingLayer(pooling), L.LossLayer(loss="l2"))
    assert net.compute_gradient_and_score(X, np.ones((3, 4)), mask=np.zeros((3, 7))) == 0
    assert not net.output(X, mask=np.zeros((3, 7))).any()
    assert not net.gradients_view().any()


def test_a_label_mask_weights_examples_steps_or_single_outputs():
    net, y = network(L.RnnOutputLayer(2, loss="l2")), RNG.standard_normal(X.shape)
    squares = (net.output(X) - y) ** 2
    for shape in (3,), (3, 1), (3, 7), (3, 7, 2):
        weights = RNG.random(shape)
        each = (squares * weights.reshape(shape + (1,) * (3 - len(shape)))).sum((1, 2))
        assert_close(net.score_examples(X, y, label_mask=weights), each, np.float64)


def test_the_loop_slices_masks_and_leaves_masked_steps_out_of_accuracy():
    net, masks = network(L.LSTM(3), L.RnnOutputLayer(4)), {"mask": MASK, "label_mask": MASK}
    right = training.predict(net, X, mask=MASK, batch_size=2).argmax(2) == Y
    expected = {"loss": net.score(X, Y, **masks), "accuracy": right[MASK].mean()}
    assert training.evaluate(net, X, Y, batch_size=2, metrics=["accuracy"], **masks) == pytest.approx(expected)
    held = {"validation_data": (X, Y), "validation_mask": MASK, "validation_label_mask": MASK}
    history = training.fit(
        net, optim.SGD(net.parameters(), lr=0), X, Y, batch_size=2, verbose=0, **masks, **held
    ).history
    assert [*history["loss"], *history["val_loss"]] == pytest.approx([expected["loss"]] * 2)


@pytest.mark.parametrize("back", [None, 2])
@pytest.mark.parametrize("by_fit", [False, True])
def test_truncated_bptt_agrees_with_pytorch(back, by_fit):
    net = network(L.DenseLayer(2), L.LSTM(3), L.RnnOutputLayer(4), tbptt_length=3, tbptt_back_length=back)
    p = dict(zip(net.param_table(), leaves(*net.param_table().values()), strict=True))
    ours, theirs = optim.SGD(net.parameters(), lr=0.5), torch.optim.SGD(p.values(), lr=0.5)
    for _ in range(2):  # each batch starts from no state
        state, total = (torch.zeros(3, 3, dtype=torch.float64),) * 2, 0
        for steps in range(3), range(3, 6), range(6, 7):
            state, loss = [s.detach() for s in state], 0
            for t in steps:
                with torch.set_grad_enabled(back is None or t >= steps.stop - back):
                    x = F.linear(torch.tensor(X[:, t]), p["0_W"], p["0_b"])
                    state = torch.lstm_cell(x, state, p["1_W"], p["1_RW"], p["1_b"], torch.zeros_like(p["1_b"]))
                losses = F.cross_entropy(
                    F.linear(state[0], p["2_W"], p["2_b"]), torch.tensor(Y[:, t]), reduction="none"
                )
                loss = loss + (losses * torch.tensor(MASK[:, t])).mean()
            theirs.zero_grad()
            loss.backward()
            theirs.step()
            total += loss.item()
        if by_fit:
            (found,) = training.fit(net, ours, X, Y, mask=MASK, label_mask=MASK, verbose=0).history["loss"]
        else:
            found = training.train_on_batch(net, ours, X, Y, mask=MASK, label_mask=MASK)
        assert found == pytest.approx(total)
    assert ours.iteration == 6
    for key, value in net.param_table().items():
        assert_close(value, p[key], np.float64)


@dataclasses.dataclass(eq=False)
class RunningSum(L.RecurrentLayer):
    def scan(self, x, state, training, mask):
        y = x.cumsum(1) + (0 if state is None else state[0][:, None])
        return y, (y[:, -1],), None

    def scan_backward(self, dy, saved, needs_dx):
        return dy[:, ::-1].cumsum(1)[:, ::-1]


@pytest.mark.parametrize("data_format", [None, "NFT"])
def test_stepping_gives_the_outputs_of_one_pass(data_format):
    layers = L.GravesLSTM(3), L.FrozenLayer(L.GRU(3)), L.CellLayer(3, odd_cell), RunningSum(3), L.RnnOutputLayer(4)
    net = network(*layers, shape=(2, 7) if data_format else (7, 2), data_format=data_format)
    turned = (lambda a: a.swapaxes(1, 2)) if data_format else np.asarray
    whole = turned(net.output(turned(X)))
    for _ in range(2):
        assert_close(turned(net.rnn_time_step(turned(X[:, :4]))), whole[:, :4], np.float64)
        training.train_on_batch(net, optim.SGD(net.parameters(), lr=0), turned(X), Y)  # has states of its own
        for t in range(4, 7):
            assert_close(net.rnn_time_step(X[:, t]), whole[:, t], np.float64)
        with pytest.raises(ValueError, match="x must have 3 examples like the state"):
            net.rnn_time_step(X[:1, 0])
        net.rnn_clear_previous_state()


def test_stepping_by_indices_and_setting_the_state():
    net = network(L.EmbeddingSequenceLayer(4, 2), L.LSTM(3, name="memory"), L.RnnOutputLayer(4), shape=(None,))
    assert net.rnn_get_previous_state("memory") is None
    net.rnn_time_step(Y[:, :6])
    state = net.rnn_get_previous_state("memory")
    for _ in range(2):
        assert_close(net.rnn_time_step(Y[:, 6]), net.output(Y)[:, 6], np.float64)
        net.rnn_set_previous_state(1, state)


@pytest.mark.parametrize("wrap", [L.FrozenLayer, L.MaskZeroLayer, lambda inner: L.MaskZeroLayer(L.FrozenLayer(inner))])
def test_a_wrapper_inside_the_last_step_runs_once_and_shows_its_mask(wrap):
    net, plain = network(L.LastTimeStepLayer(wrap(L.LSTM(3)))), network(L.LastTimeStepLayer(L.LSTM(3)))
    net.rnn_time_step(X[:, :1], mask=MASK[:, :1])
    assert_close(net.rnn_time_step(X[:, 1:], mask=MASK[:, 1:]), plain.output(X, mask=MASK), np.float64)


def test_stepping_inputs_that_share_a_layer():
    vertices = {"both": (L.StackVertex(), "a", "b"), "read": (L.GRU(2), "both")}
    net = L.ComputationGraph(vertices, inputs={"a": (7, 2), "b": (7, 2)}, outputs="read", dtype="float64")
    net.rnn_time_step([X[:, :6], -X[:, :6]])
    assert_close(net.rnn_time_step([X[:, 6], -X[:, 6]]), net.output([X, -X])[:, 6], np.float64)


@pytest.mark.parametrize("before", [None, {0: L.preprocessors.RnnToFeedForward, 1: L.preprocessors.FeedForwardToRnn}])
def test_a_bad_label_in_the_last_batch_is_found_before_the_first(before):
    net = network(
        L.DenseLayer(4),
        L.RnnLossLayer(activation="softmax"),
        preprocessors={i: make() for i, make in (before or {}).items()},
    )
    opt, y = optim.SGD(net.parameters()), Y.copy()
    y[2, 0] = 7
    with pytest.raises(ValueError, match=r"y must be in \[0, 4\), got 7"):
        training.fit(net, opt, X, y, mask=MASK, batch_size=1, shuffle=False, verbose=0)
    assert opt.iteration == 0


def stepped_from(state):
    net = tagger()
    net.rnn_set_previous_state(0, state)
    return net.rnn_time_step(X)


def tagger(**options):
    return network(L.LSTM(3), L.RnnOutputLayer(4), **options)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"mask must have shape \(3, 7\)", lambda: tagger().output(X, mask=MASK.T)),
        ("mask must hold only 0 and 1, got 2", lambda: tagger().output(X, mask=2 * MASK)),
        (r"label_mask must have shape \(3, 7\)", lambda: tagger().score(X, Y, label_mask=MASK[:, :3])),
        ("label_mask must hold finite", lambda: tagger().score(X, Y, label_mask=np.full(3, np.nan))),
        ("one value for all columns", lambda: tagger().score(X, Y, label_mask=np.ones((3, 7, 4)))),
        (
            r"y must be integers of shape \(3, 7\) or probabilities of shape \(3, 7, 4\)",
            lambda: tagger().score(X, Y[:, 1:]),
        ),
        ("needs an output_mask", lambda: network(L.SameDiffLambdaLayer(lambda x: x[:, ::2])).output(X, mask=MASK)),
        ("the state must have 2 arrays, got 1", lambda: stepped_from([np.ones((3, 3))])),
        ("tbptt_length needs", lambda: network(L.LastTimeStepLayer(L.GRU(1)), L.OutputLayer(2), tbptt_length=2)),
        ("tbptt_back_length needs a tbptt_length", lambda: tagger(tbptt_back_length=2)),
        ("forwards only, got a BidirectionalLayer", lambda: network(L.BidirectionalLayer(L.GRU(1))).rnn_time_step(X)),
        ("forwards only", lambda: network(L.GravesBidirectionalLSTM(1)).rnn_time_step(X)),
        ("layer must be recurrent", lambda: tagger().rnn_get_previous_state(1)),
        ("activation must be a fixed function", lambda: L.LSTM(2, activation="softmax")),
    ],
)
def test_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()
