"""Deeplearning4j's files: training settings, schedules, updaters and their state."""

import numpy as np
import pytest
from dl4j_files import STEP, chain, dense, loss, nd4j, obj, output, stream, updater, write
from support import assert_close

import hotloop
from hotloop import training
from hotloop.interop import dl4j
from hotloop.layers import constraints, initializers, noise
from hotloop.optim import schedules

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((5, 3)), RNG.standard_normal((5, 2))


def fixed(value):
    return nd4j("schedule.FixedSchedule", value=value)


NORMAL = {"type": "org.deeplearning4j.nn.conf.distribution.NormalDistribution", "mean": 0, "std": 0.1}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"idropout": obj("dropout.SpatialDropout", p=0.75)}, {"dropout": noise.SpatialDropout(0.25)}),
        ({"idropout": obj("dropout.AlphaDropout", p=0.75)}, {"dropout": noise.AlphaDropout(0.25)}),
        ({"idropout": obj("dropout.GaussianDropout", rate=0.75)}, {"dropout": noise.GaussianDropout(0.75)}),
        ({"idropout": obj("dropout.GaussianNoise", stddev=2)}, {"dropout": noise.GaussianNoise(2)}),
        ({"dropOut": 0.0}, {"dropout": None}),
        (
            {"weightNoise": obj("weightnoise.DropConnect", weightRetainProb=0.75)},
            {"weight_noise": noise.DropConnect(0.25)},
        ),
        (
            {"weightNoise": obj("weightnoise.WeightNoise", distribution=NORMAL, additive=False, applyToBias=True)},
            {
                "weight_noise": dict.fromkeys(
                    ("weights", "biases"), noise.WeightNoise(initializers.Normal(0, 0.1), False)
                )
            },
        ),
        (
            {
                "regularization": [
                    nd4j("L1Regularization", l1=fixed(0.1)),
                    nd4j("WeightDecay", coeff=STEP, applyLR=False),
                ],
                "regularizationBias": [nd4j("L2Regularization", l2=fixed(0.2))],
            },
            {
                "l1": {"weights": 0.1},
                "l2": {"biases": 0.2},
                "weight_decay": {"weights": schedules.Step(0.1, 0.5, 2, per="epoch")},
                "weight_decay_by_lr": {"weights": False},
            },
        ),
        ({"l1": "NaN", "l2": 0.0, "l2Bias": 0.3}, {"l1": None, "weight_decay": {"biases": 0.3}}),
        (
            {
                "constraints": [
                    obj("MaxNormConstraint", params=["W", "b"], dimensions=[1], maxNorm=2),
                    obj("NonNegativeConstraint", params=["b"]),
                ]
            },
            {
                "constraints": {
                    "W": (constraints.MaxNorm(2, axes=[0]),),
                    "b": (constraints.MaxNorm(2, axes=[0]), constraints.NonNegative()),
                }
            },
        ),
        (
            {"gradientNormalization": "RenormalizeL2PerParamType"},
            {"gradient_normalization": "renormalize_l2_per_param_type"},
        ),
        ({"lossFn": loss("MSE", weights={"shape": [1, 2], "data": [1, 2]})}, {"loss_options": {"weights": (1, 2)}}),
    ],
)
def test_training_settings(fields, expected, tmp_path):
    net = dl4j.load(write(tmp_path / "model", chain(output(**fields)), np.ones(8)))
    assert {name: getattr(net.layers[0], name) for name in expected} == expected


def averages(g, m, v):
    m[...], v[...] = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2


def rate(t):
    return 0.1 * np.sqrt(1 - 0.9**t) / (1 - 0.8**t)


def adam(g, t, m, v):
    averages(g, m, v)
    return rate(t) * m / (np.sqrt(v) + 0.01)


def amsgrad(g, t, m, v, peak):
    averages(g, m, v)
    return rate(t) * m / (np.sqrt(np.maximum(peak, v, out=peak)) + 0.01)


def adamax(g, t, m, w):
    m[...], w[...] = 0.8 * m + 0.2 * g, np.maximum(0.9 * w, abs(g))
    return 0.1 * m / (1 - 0.8**t) / w


def nadam(g, t, m, v):
    averages(g, m, v)
    return 0.1 * (0.8 * m + 0.2 * g) / (1 - 0.8**t) / (np.sqrt(v) + 0.01)


def adabelief(g, t, m, s):
    m[...] = 0.8 * m + 0.2 * g
    s[...] = 0.9 * s + 0.1 * (g - m) ** 2 + 0.01
    return rate(t) * m / (np.sqrt(s) + 0.01)


def nesterovs(g, t, v):
    old, v[...] = v.copy(), 0.7 * v - 0.1 * g
    return 0.7 * old - 1.7 * v


def adagrad(g, t, h):
    h += g**2
    return 0.1 * g / (np.sqrt(h) + 0.01)


def rmsprop(g, t, h):
    h[...] = 0.6 * h + 0.4 * g**2
    return 0.1 * g / (np.sqrt(h) + 0.01)


def adadelta(g, t, h, d):
    h[...] = 0.5 * h + 0.5 * g**2
    u = g * np.sqrt(d + 0.01) / np.sqrt(h + 0.01)
    d[...] = 0.5 * d + 0.5 * u**2
    return u


UPDATERS = {
    "Adam": adam,
    "AMSGrad": amsgrad,
    "AdaMax": adamax,
    "Nadam": nadam,
    "AdaBelief": adabelief,
    "Nesterovs": nesterovs,
}
UPDATERS |= {
    "AdaGrad": adagrad,
    "RmsProp": rmsprop,
    "AdaDelta": adadelta,
    "Sgd": lambda g, t: 0.1 * g,
    "NoOp": lambda g, t: g,
}


@pytest.mark.parametrize("with_state", [True, False])
@pytest.mark.parametrize("name", UPDATERS)
def test_training_goes_on(name, with_state, tmp_path):
    """Two dense layers with one updater are a block, which batch norm's statistics end; the last bias has its own."""
    rng, with_updater = np.random.default_rng(1), {"iupdater": updater(name)}
    layers = (
        dense(**with_updater),
        obj("layers.BatchNormalization", **with_updater),
        output(**with_updater, biasUpdater=updater("Nesterovs")),
    )
    blocks = [(UPDATERS[name], slice(0, 18)), (UPDATERS[name], slice(24, 30)), (nesterovs, slice(30, 32))]
    blocks = [blocks[0], (nesterovs, slice(24, 32))] if name == "Nesterovs" else blocks
    states = [rng.uniform(0.1, 1, (rule.__code__.co_argcount - 2, part.stop - part.start)) for rule, part in blocks]
    entries = {"updaterState.bin": stream([np.concatenate([state.ravel() for state in states])])} if with_state else {}
    for (rule, _), state in zip(blocks, states, strict=True):
        state[...] = state if with_state else 0.01 * (rule in (adagrad, rmsprop))
    flat = rng.uniform(0.1, 1, 32)
    net, opt = dl4j.load_with_optimizer(write(tmp_path / "model", chain(*layers, iterationCount=7), flat, entries))
    for t in (8, 9, 10) if with_state else (1, 2, 3):
        hotloop.save(tmp_path / "ours", net, opt)
        net, opt = hotloop.load(tmp_path / "ours")
        net.compute_gradient_and_score(X, Y)
        g = np.concatenate([gradient.ravel() for gradient in net.gradient_table().values()])
        flat[18:24] -= g[18:24]
        for (rule, part), state in zip(blocks, states, strict=True):
            flat[part] -= rule(g[part] / 5, t, *state)
        training.apply_gradients(net, opt, 5)
        assert_close(np.concatenate([value.ravel() for value in net.param_table().values()]), flat, np.float64)


def test_states_of_pretraining_are_blocks_of_their_own_and_frozen_layers_have_none(tmp_path):
    with_updater = {"iupdater": updater("Adam")}
    layers = (
        obj("layers.misc.FrozenLayer", layer=dense(**with_updater)),
        {**dense(**with_updater), "@class": obj("layers.AutoEncoder")["@class"]},
        output(**with_updater),
    )
    path = write(tmp_path / "model", chain(*layers), np.ones(35), {"updaterState.bin": stream([np.arange(46)])})
    net, opt = dl4j.load_with_optimizer(path)
    firsts = [[opt.state[param][name].flat[0] for name in ("exp_avg", "exp_avg_sq")] for param in net.parameters()]
    assert firsts == [[0, 12], [9, 21], [24, 27], [30, 38], [36, 44]]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"@class": "ExponentialSchedule", "gamma": 0.5}, 0.125),
        ({"@class": "InverseSchedule", "gamma": 1.0, "power": 2.0}, 1 / 16),
        ({"@class": "PolySchedule", "power": 2.0, "maxIter": 6}, 0.25),
        ({"@class": "SigmoidSchedule", "gamma": 1.0, "stepSize": 3}, 0.5),
        ({"@class": "MapSchedule", "values": {"0": 1.0, "2": 0.3, "4": 0.1}}, 0.3),
        ({"@class": "RampSchedule", "baseSchedule": fixed(2.0), "numIter": 16}, 0.5),
        (
            {
                "@class": "CycleSchedule",
                "initialLearningRate": 1,
                "maxLearningRate": 5,
                "cycleLength": 10,
                "annealingLength": 2,
                "annealingDecay": 0.1,
            },
            4,
        ),
    ],
)
def test_schedules_at_iteration_3(fields, expected):
    assert dl4j.functions.schedule({"initialValue": 1.0, "scheduleType": "ITERATION"} | fields)(3, 0) == pytest.approx(
        expected
    )


def test_in_0_9_each_key_has_its_rate_and_different_rates_split_the_state(tmp_path):
    conf = {"learningRateByParam": {"W": 0.001, "b": 0.2}, "l1ByParam": {}}
    config = chain(output(iupdater=updater("Adam"), updater="ADAM"), conf=conf)
    path = write(tmp_path / "model", config, np.ones(8), {"updaterState.bin": stream([np.arange(16)])})
    with pytest.warns(UserWarning, match="divided by the batch size"):
        net, opt = dl4j.load_with_optimizer(path)
    assert [group["lr"] for group in opt.param_groups] == [0.001, 0.2]
    assert [opt.state[param]["exp_avg_sq"].flat[0] for param in net.parameters()] == [6, 14]


def test_dropout_stays_off_where_upstream_ignores_it(tmp_path):
    half = {"idropout": obj("dropout.Dropout", p=0.5)}
    layers = dense(**half), obj("layers.BatchNormalization", **half), obj("layers.LossLayer", **half)
    net = dl4j.load(write(tmp_path / "model", chain(*layers), np.ones(24)))
    assert [layer.dropout for layer in net.layers] == [noise.Dropout(0.5), None, None]
