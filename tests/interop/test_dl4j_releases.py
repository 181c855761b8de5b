"""Files that hold the same numbers mean different things in different releases of Deeplearning4j."""

import numpy as np
import pytest
from dl4j_files import act, chain, graph, layer_vertex, obj, output, stream, updater, write
from support import assert_close

import hotloop
from hotloop.interop import dl4j

UP_TO_BETA2 = {"l1ByParam": {}, "l2ByParam": {}, "pretrain": False}
# By release: the header of its arrays, and fields of the network, of what surrounds each layer, and of batch norm.
RELEASES = {
    "beta": ("JAVACPP", {"backprop": True}, UP_TO_BETA2, {}),
    "beta on the heap": ("HEAP", {"backprop": True}, UP_TO_BETA2, {}),
    "beta2": ("LONG_SHAPE", {"backprop": True}, UP_TO_BETA2, {}),
    "beta2 without the maps of penalties": ("LONG_SHAPE", {"backprop": True}, {}, {}),
    "beta3": ("LONG_SHAPE", {"legacyBatchScaledL2": False}, {}, {"cudnnAllowFallback": True}),
    "beta4": ("MIXED_DATA_TYPES", {"dataType": "DOUBLE"}, {}, {"cudnnAllowFallback": True, "useLogStd": False}),
}
EPS = 1e-3
GAMMA, BETA, MEAN, VARIANCE = np.array([[2, -1, 0.5], [0.1, 0, 3], [1, -2, 0], [1e-3, 2e-3, 0.7]])
X = np.random.default_rng(0).standard_normal((4, 3))


def written_by(release, path, layer, params, entries=None, **variant):
    mode, network, conf, _ = RELEASES[release]
    return write(path / "model", chain(layer, conf=conf, **network), params, entries, **{"mode": mode} | variant)


def batch_norm(release):
    return obj("layers.BatchNormalization", nin=3, nout=3, eps=EPS, **RELEASES[release][3])


def statistics(variance=VARIANCE):
    return np.concatenate([GAMMA, BETA, MEAN, variance])


def normalised(divisor_squared):
    return GAMMA * (X - MEAN) / np.sqrt(divisor_squared) + BETA


@pytest.mark.parametrize("release", RELEASES)
def test_batch_norm_adds_eps_once_whichever_release_wrote_it(release, tmp_path):
    net = dl4j.load(written_by(release, tmp_path, batch_norm(release), statistics()))
    expected = normalised(VARIANCE if release.split()[0] == "beta" else VARIANCE + EPS)
    assert_close(net.output(X), expected, np.float64)
    hotloop.save(tmp_path / "ours", net)
    assert_close(hotloop.load(tmp_path / "ours")[0].output(X), expected, np.float64)


def test_so_does_a_frozen_one_in_a_graph_of_float32(tmp_path):
    frozen = layer_vertex(obj("layers.misc.FrozenLayer", layer=batch_norm("beta")))
    path = write(tmp_path / "model", graph(["x"], ["n"], n=(frozen, "x")), statistics(), mode="JAVACPP", kind="FLOAT")
    assert_close(dl4j.load(path).output(X), normalised(VARIANCE), np.float32)


@pytest.mark.parametrize(
    ("release", "mode", "variance", "reason"),
    [
        ("beta", "JAVACPP", VARIANCE / 10, "0_var, .* only 0.0001, as after training with cuDNN"),
        ("beta", "MIXED_DATA_TYPES", VARIANCE, "no release writes both the field l1ByParam"),
        ("beta4", "JAVACPP", VARIANCE, "no release writes both the field cudnnAllowFallback"),
    ],
)
def test_a_variance_of_unknown_meaning_is_refused_until_an_option_says_which(release, mode, variance, reason, tmp_path):
    path = written_by(release, tmp_path, batch_norm(release), statistics(variance), mode=mode)
    with pytest.raises(ValueError, match=f"{reason}.*variance_includes_eps=True"):
        dl4j.load(path)
    assert_close(dl4j.load(path, variance_includes_eps=True).output(X), normalised(variance), np.float64)
    assert_close(dl4j.load(path, variance_includes_eps=False).output(X), normalised(variance + EPS), np.float64)


def convolution(name, kernel, **fields):
    ones, zeros = [1] * len(kernel), [0] * len(kernel)
    window = {"kernelSize": kernel, "stride": ones, "padding": zeros}
    return obj(f"layers.{name}", hasBias=False, activationFn=act("Identity"), **window, **fields)


@pytest.mark.parametrize("release", RELEASES)
def test_depthwise_weights_have_their_taps_last_up_to_beta2(release, tmp_path):
    rng = np.random.default_rng(0)
    x, flat = rng.standard_normal((2, 3, 4, 5)), rng.standard_normal(2 * 3 * 4 * 5)
    layer = convolution("DepthwiseConvolution2D", [4, 5], nin=3, nout=6, depthMultiplier=2)
    if release in ("beta3", "beta4"):
        expected = np.einsum("nchw,hwcm->ncm", x, flat.reshape(4, 5, 3, 2))
    else:
        expected = np.einsum("nchw,mchw->ncm", x, flat.reshape(2, 3, 4, 5))
    net = dl4j.load(written_by(release, tmp_path, layer, flat))
    assert_close(net.output(x), expected.reshape(2, 6, 1, 1), np.float64)


def test_a_1d_convolution_from_beta7_on_is_refused_until_an_option_gives_its_layout(tmp_path):
    rng = np.random.default_rng(0)
    x, flat = rng.standard_normal((5, 3, 4)), rng.standard_normal(2 * 3 * 4)
    layer = convolution("Convolution1DLayer", [4, 1], nin=3, nout=2, rnnDataFormat="NCW")
    path = write(tmp_path / "model", chain(layer), flat)
    with pytest.raises(ValueError, match=r"in layer 0, .* conv1d_layout='beta7' or conv1d_layout='M1'"):
        dl4j.load(path)
    for layout, axes, shape in ("beta7", "oit", (2, 3, 4)), ("M1", "tio", (4, 3, 2)):
        expected = np.einsum(f"nit,{axes}->no", x, flat.reshape(shape))[..., None]
        assert_close(dl4j.load(path, conv1d_layout=layout).output(x), expected, np.float64)


@pytest.mark.parametrize("load", [dl4j.load, dl4j.load_with_optimizer])
@pytest.mark.parametrize("option", ["variance_includes_eps", "conv1d_layout"])
def test_a_bad_option_is_named_before_the_file_is_opened(load, option, tmp_path):
    with pytest.raises((TypeError, ValueError), match=f"{option} must be"):
        load(tmp_path / "absent", **{option: "beta"})


@pytest.mark.filterwarnings("error")
def test_a_velocity_of_summed_gradients_gives_a_warning(tmp_path):
    layer, state = output(iupdater=updater("Nesterovs")), {"updaterState.bin": stream([np.ones(8)])}
    dl4j.load_with_optimizer(written_by("beta3", tmp_path, layer, np.ones(8), state))
    with pytest.warns(UserWarning, match="divided by the batch size"):
        dl4j.load_with_optimizer(written_by("beta2 without the maps of penalties", tmp_path, layer, np.ones(8), state))


@pytest.mark.parametrize(
    ("layer", "params"),
    [
        (batch_norm("beta4") | {"lockGammaBeta": True, "gamma": 2.0}, np.ones(6)),
        (obj("layers.Subsampling1DLayer", kernelSize=[2, 1], convolutionMode="Causal"), ()),
    ],
)
def test_a_layer_that_upstream_gets_wrong_gives_a_warning(layer, params, tmp_path):
    with pytest.warns(UserWarning, match="outputs will differ"):
        dl4j.load(write(tmp_path / "model", chain(layer), params), input_shape=(3, 5))
