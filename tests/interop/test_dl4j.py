"""Deeplearning4j's files: real ones, every stream, whole networks, normalisers, and damage."""

import copy
import json
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from dl4j_files import (
    STEP,
    act,
    buffer,
    chain,
    dense,
    graph,
    layer_vertex,
    loss,
    nd4j,
    obj,
    output,
    stream,
    updater,
    utf,
    write,
)
from fuzz import normalizer, places
from own_layers import Highway
from support import assert_close, peak_bytes

from hotloop import layers as L
from hotloop import training
from hotloop.interop import dl4j

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 3))


@pytest.fixture
def real():
    if not (folder := os.environ.get("HOTLOOP_TEST_VECTORS")):
        pytest.skip("HOTLOOP_TEST_VECTORS is not set")
    return Path(folder, "dl4j")


@pytest.mark.parametrize("name", ["SyntheticCNN", "SyntheticBidirectionalRNNGraph"])
def test_real_models_of_beta6_give_their_outputs(real, name):
    net, opt = dl4j.load_with_optimizer(real / f"100b6/{name}_100b6.bin")
    x, y = (dl4j.read_array(real / f"100b6/{name}_{part}_100b6.bin") for part in ("Input", "Output"))
    np.testing.assert_allclose(net.output(x), y, rtol=0, atol=1e-6)
    labels = (y == y.max(1, keepdims=True)).astype(np.float32)
    losses = [training.train_on_batch(net, opt, x, labels) for _ in range(10)]
    assert losses[-1] < losses[0]


def test_a_real_model_of_alpha_gives_its_output_and_gradient(real, tmp_path):
    folder = real / "100a/upsampling"
    x, y, labels, gradient = (dl4j.read_array(folder / f"{name}.bin") for name in ("in", "out", "labels", "gradient"))
    net = dl4j.load(folder / "net.bin")
    np.testing.assert_allclose(net.output(x), y, rtol=0, atol=1e-6)
    net.compute_gradient_and_score(x, labels)
    flat, table = gradient.ravel(), net.gradient_table()
    ours = np.concatenate([table[key].ravel() for key in ("0_b", "0_W", "2_b", "2_W", "3_W", "3_b")])
    np.testing.assert_allclose(ours, flat, rtol=0, atol=2e-6)


def test_a_real_model_of_0_8(real):
    with pytest.warns(UserWarning, match="up to 1.0.0-beta2, DL4J divided"):
        net, opt = dl4j.load_with_optimizer(real / "080/080_ModelSerializer_Regression_LSTM_1.zip")
    assert [type(layer) for layer in net.layers] == [L.GravesLSTM, L.GravesBidirectionalLSTM, L.RnnOutputLayer]
    p, first = net.param_table(), net.layers[0]
    assert sorted(net.params()) == list(range(1, 478))
    assert p["0_W"][::4].tolist() == [[37, 38, 39], [13, 14, 15], [1, 2, 3], [25, 26, 27]]
    assert p["0_RW"][16:, 0].tolist() == [121, 113, 117]
    assert all(np.array_equal(opt.state[param]["square_avg"], param.data) for param in net.parameters())
    assert [opt.param_groups[0][name] for name in ("lr", "alpha", "eps")] == [0.15, 0.96, 1e-8]
    assert (first.dropout, first.l1, first.weight_decay, first.gradient_threshold) == (
        0.4,
        {"weights": 0.1},
        {"weights": 0.2},
        1.5,
    )
    assert net.output(np.ones((2, 3, 7))).shape == (2, 5, 7)


@pytest.mark.parametrize("order", "cf")
@pytest.mark.parametrize("kind", ["HALF", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("mode", ["DIRECT", "HEAP", "JAVACPP", "LONG_SHAPE", "MIXED_DATA_TYPES"])
def test_every_stream(mode, kind, order, tmp_path):
    values, variant = np.arange(24.0).reshape(2, 1, 3, 4), {"kind": kind, "mode": mode, "order": order}
    (tmp_path / "array").write_bytes(stream(values, **variant))
    array = dl4j.read_array(tmp_path / "array")
    assert (array.tolist(), array.dtype.isnative, array.flags.writeable) == (values.tolist(), True, True)
    net = dl4j.load(write(tmp_path / "model", chain(output()), np.arange(8), **variant))
    assert (net.param_table()["0_W"].tolist(), net.dtype == np.float64) == ([[0, 1, 2], [3, 4, 5]], kind == "DOUBLE")


@pytest.mark.parametrize(
    ("kind", "data", "expected"), [("BFLOAT16", b"\x3f\xc0", 1.5), ("BOOL", b"\1", True), ("SHORT", b"\xff\xfe", -2)]
)
def test_scalars_of_other_types(kind, data, expected, tmp_path):
    (tmp_path / "array").write_bytes(
        buffer([0, 0, 1, 99], "LONG", "LONG_SHAPE") + utf("HEAP") + b"\0\0\0\1" + utf(kind) + data
    )
    assert dl4j.read_array(tmp_path / "array").tolist() == expected


def test_a_graph_without_a_stored_order_is_laid_out_by_a_queue(tmp_path):
    vertices = {"c": (layer_vertex(dense()), "b"), "b": (layer_vertex(dense()), "x"), "a": (layer_vertex(dense()), "x")}
    config = graph(["x"], ["c", "a"], **vertices)
    for stored, order in (None, "bac"), (["x", "b", "c", "a"], "bca"):
        p = dl4j.load(write(tmp_path / "model", config | {"topologicalOrderStr": stored}, np.arange(36))).param_table()
        assert [p[f"{name}_W"][0, 0] for name in order] == [0, 12, 24]


def test_a_dense_layer_between_recurrent_ones_with_truncated_bptt(tmp_path):
    layers = (
        dense(),
        {
            **output(lossFn=loss("SparseMCXENT"), activationFn=act("Softmax")),
            "@class": obj("layers.RnnOutputLayer")["@class"],
        },
    )
    before = {"0": {"rnnToFeedForward": {}}, "1": {"feedForwardToRnn": {}}}
    config = chain(
        *({**layer, "iupdater": updater("Sgd")} for layer in layers), before=before, tbpttFwdLength=4, tbpttBackLength=2
    )
    net, opt = dl4j.load_with_optimizer(
        write(tmp_path / "model", config | {"backpropType": "TruncatedBPTT"}, RNG.standard_normal(20))
    )
    x, y, mask = (
        RNG.standard_normal((2, 3, 10)),
        RNG.integers(2, size=(2, 1, 10)).astype(float),
        RNG.random((2, 10)) < 0.7,
    )
    chosen = np.take_along_axis(net.output(x), y.astype(int), 1)[:, 0]
    assert net.score(x, y, mask=mask, label_mask=mask) == pytest.approx(-np.log(chosen[mask]).sum() / 2)
    training.fit(net, opt, x, y, mask=mask, label_mask=mask, metrics=["accuracy"], verbose=0)
    assert (opt.iteration, net.input_shape, net.tbptt_back_length) == (3, (3, None), 2)


def test_a_custom_layer_comes_from_its_hook(tmp_path):
    custom = {"@class": "com.example.DenseLayer", "nin": 3, "gain": 2.0, "l1": 0.5}
    path = write(tmp_path / "model", chain(custom), np.arange(12))
    with pytest.raises(ValueError, match=r"layer 0, hotloop cannot map the layer com\.example\.DenseLayer"):
        dl4j.load(path)
    (layer,) = dl4j.load(path, custom_layers={"DenseLayer": lambda fields: Highway(fields["gain"])}).layers
    assert (layer.gain, layer.l1, layer.param_table()["b"].tolist()) == (2, {"weights": 0.5}, [9, 10, 11])
    storage = {"b": np.reshape, "W": lambda flat, shape: flat.reshape(shape, order="F")}
    net = dl4j.load(path, custom_layers={"com.example.DenseLayer": lambda fields: (Highway(), storage)})
    assert net.param_table()["0_W"][0].tolist() == [3, 6, 9]


LOW, HIGH = np.array([1.0, -2, 3]), np.array([2.0, 2, 3])


@pytest.mark.parametrize(
    ("entries", "normalised"),
    [
        (normalizer("STANDARDIZE", b"\0" + stream([LOW]) + stream([HIGH])), (X - LOW) / HIGH),
        (
            normalizer("MIN_MAX", struct.pack(">?dd", 0, -1, 1) + stream([LOW]) + stream([HIGH + 1])),
            (X - LOW) / (HIGH + 1 - LOW) * 2 - 1,
        ),
        (normalizer("IMAGE_MIN_MAX", struct.pack(">ddd", 1, 3, 255)), X / 255 * 2 + 1),
    ],
    ids=["standardize", "min-max", "image"],
)
@pytest.mark.parametrize(
    "config", [chain(output()), graph(["x"], ["y"], y=(layer_vertex(output()), "x"))], ids=["chain", "graph"]
)
def test_a_normaliser_is_applied_unless_it_is_skipped(config, entries, normalised, tmp_path):
    path = write(tmp_path / "model", config, np.arange(8), entries)
    assert_close(dl4j.load(path).output(X), dl4j.load(path, normalizer="skip").output(normalised), np.float64)


def test_a_normaliser_subtracts_before_it_scales(tmp_path):
    x = np.array([[1013.7, 1.6e9 + 1024, 0]], np.float32)
    body = b"\0" + stream([[x[0, 0], 1.6e9, 0]], "FLOAT") + stream([[0, 1e3, 1]], "FLOAT")
    path = write(tmp_path / "model", chain(obj("layers.MaskLayer")), entries=normalizer("STANDARDIZE", body))
    assert_close(dl4j.load(path, input_shape=(3,)).output(x), [[0, 1.024, 0]], np.float32)


def test_an_early_files_variance_has_eps_in_it(tmp_path):
    var = np.array([1e-5, 1e-4, 1e-2])
    path = write(tmp_path / "model", chain({"batchNormalization": {"nin": 3, "eps": 1e-5}}), [1, 1, 1, *[0] * 6, *var])
    assert_close(dl4j.load(path).output(np.sqrt(var)[None]), np.ones((1, 3)), np.float64)


def test_a_function_that_upstream_gets_wrong_gives_a_warning(tmp_path):
    for activation in act("GELU", precise=True), act("RReLU"):
        with pytest.warns(UserWarning, match="outputs will differ"):
            dl4j.load(write(tmp_path / "model", chain(dense(activationFn=activation)), np.ones(12)))


HUGE = (
    buffer([2, 1, 8, 8, 1, 0, 1, 99], "LONG", "LONG_SHAPE")
    + utf("LONG_SHAPE")
    + struct.pack(">q", 2**50)
    + utf("FLOAT")
)
POOLING = obj("layers.SubsamplingLayer", poolingType="SUM", kernelSize=[1, 1])


@pytest.mark.parametrize(
    ("config", "entries", "message"),
    [
        (chain(output(activationFn={"@class": "com.x.Own"})), {}, r"cannot map the activation com\.x\.Own"),
        (chain(output(lossFn=loss("Novel"))), {}, "cannot map the loss .*LossNovel"),
        (
            chain(output(), before={"0": obj("ZeroMeanPrePreProcessor")}),
            {},
            "cannot map the preprocessor .*ZeroMean|give input_shape",
        ),
        (chain(output(idropout=obj("Dropout", p="NaN", pschedule=STEP))), {}, "cannot map the pSchedule"),
        (chain(output(iupdater=nd4j("Lion"))), {}, "cannot map the updater .*Lion"),
        (chain(output(updater="SGD"), conf={"learningRatePolicy": "Score"}), {}, "learningRatePolicy Score"),
        (chain(POOLING, obj("layers.ConvolutionLayer", nin=1)), {}, "layer 0, pooling must be one of .* 'sum'"),
        (chain(obj("layers.ActivationLayer")), {}, "give input_shape"),
        (chain(dense(), output(nin=4)), {}, "layer 1, its nIn must be the 3"),
        (chain(output(rnnDataFormat="NWC"), output(rnnDataFormat="NCW")), {}, "mixes the formats"),
        (graph(["x"], ["y"], y=(layer_vertex(output()), "y")), {}, "'y' is in a cycle"),
        (chain(output(nout=10**7)), {}, "must have the 40000000 parameters of the layers, got 8"),
        (chain(output(nout=10**12)), {}, "must have the 4000000000000 parameters|more memory than there is"),
        (chain(output()), {"coefficients.bin": HUGE}, "declares 4503599627370496 more bytes"),
        (chain(output()), {"coefficients.bin": bytes(10**7)}, "can have at most 4160 bytes"),
        (
            chain(output()),
            {"coefficients.bin": buffer([1, 8, 9, 0, 1, 99], "INT", "HEAP") + buffer([0] * 8, "FLOAT", "HEAP")},
            "cannot lie in 8",
        ),
        (
            chain(output()),
            {"coefficients.bin": stream([[0] * 8]).replace(utf("DOUBLE"), utf("COMPRESSED"))},
            "got 'COMPRESSED'",
        ),
        (chain(output(iupdater=updater("Adam"))), {"updaterState.bin": stream([[0] * 8])}, "must have the 16 values"),
        (chain(output()), {"configuration.json": "[" * 10**5}, "malformed"),
        (chain(output()), normalizer("STANDARDIZE", b"\1"), "of the labels too.*normalizer='skip'"),
        (chain(output()), normalizer("MULTI_HYBRID", b""), "cannot apply the normaliser MULTI_HYBRID"),
        (chain(output()), {"preprocessor.bin": b"\xac\xed"}, "serialised Java object"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_is_refused_by_name_and_without_allocating(config, entries, message, tmp_path):
    path = write(tmp_path / "model", config, np.ones(8), entries)

    def refused():
        with pytest.raises(ValueError, match=message):
            dl4j.load_with_optimizer(path)

    assert peak_bytes(refused) < 1 << 20


def test_a_damaged_zip_is_refused_or_gives_the_same_network(tmp_path):
    path, rng = write(tmp_path / "model", chain(output()), np.arange(8)), np.random.default_rng(2)
    content, refused = path.read_bytes(), 0
    for at in range(len(content)):
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 1 << rng.integers(8)]) + content[at + 1 :]:
            path.write_bytes(damaged)
            try:
                assert dl4j.load(path).param_table()["0_W"].ravel().tolist() == list(range(6))
            except ValueError:
                refused += 1
    assert refused > 1.5 * len(content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["100b6/SyntheticCNN_100b6.bin", "100b6/SyntheticBidirectionalRNNGraph_100b6.bin"])
def test_a_changed_field_ends_in_a_network_or_a_clear_error(real, name, tmp_path):
    with zipfile.ZipFile(real / name) as file:
        config, entries = (
            json.loads(file.read("configuration.json")),
            {"coefficients.bin": file.read("coefficients.bin")},
        )
    rng, odd, refused = np.random.default_rng(3), [None, -1, 0, 2**70, 1.5, "x", [], [0], {}, {"a": 1}, True], 0
    for _ in range(200):
        spots = list(places(changed := copy.deepcopy(config)))
        owner, key = spots[rng.integers(len(spots))]
        owner[key] = odd[rng.integers(len(odd))]
        try:
            dl4j.load_with_optimizer(write(tmp_path / "model", changed, entries=entries))
        except ValueError:
            refused += 1
    assert 40 < refused < 200
