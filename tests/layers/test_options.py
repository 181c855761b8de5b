"""An option that is changed, in place or by assignment, is heeded or refused."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from layer_cases import CASES, Rig
from own_layers import CUSTOM, Highway

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import constraints, distributions, noise
from hotloop.layers import preprocessors as P
from hotloop.layers.core.config import Described, is_built_in

RNG = np.random.default_rng(0)
IMAGES, SEQUENCES, CLASSES = RNG.standard_normal((4, 2, 6, 6)), RNG.standard_normal((4, 6, 2)), np.arange(4) % 3


def network(*layers, shape=(2, 6, 6), **options):
    return L.MultiLayerNetwork(list(layers), input_shape=shape, seed=0, dtype="float64", **options)


def reloaded(net):
    """What a saved file would give."""
    return L.from_config(net.config, CUSTOM, params=net.param_table())


def assert_cannot_change(value):
    if isinstance(value, np.ndarray):
        assert not value.flags.writeable
    elif isinstance(value, dict):
        with pytest.raises(TypeError, match="in place"):
            value["key"] = 1
        assert_cannot_change(tuple(value.values()))
    elif isinstance(value, L.MultiLayerNetwork | L.ComputationGraph):
        assert_cannot_change(
            tuple(entry for name, entry in vars(value).items() if name[0] != "_" and name != "output_shapes")
        )
    elif isinstance(value, Described) and is_built_in(value):
        assert_cannot_change(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))
    else:
        assert not isinstance(value, list | set)
        for entry in value if isinstance(value, tuple) else ():
            assert_cannot_change(entry)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_no_option_can_be_changed_in_place(case):
    net = Rig(case, np.float64).net
    for each in net, reloaded(net), copy.deepcopy(net):
        assert_cannot_change(each)


def test_the_callers_objects_are_copied_and_stay_the_callers():
    dilation, scale, weights, axes, l2 = [1, 1], np.array([1.0, 2]), [1, 2, 3], [0], {"W": 0.1}
    defaults, preprocessors = {"constraints": [constraints.MaxNorm(0.5, axes=axes)]}, {0: P.Rescale(scale)}
    head = L.OutputLayer(3, loss_options={"weights": weights}, l2=l2)
    net = network(
        L.ConvolutionLayer(2, 3, padding="same", dilation=dilation),
        head,
        defaults=defaults,
        preprocessors=preprocessors,
    )
    config, score = net.config, net.score(IMAGES, CLASSES)
    dilation[0], scale[0], weights[0], axes[0], l2["W"] = 2, 5, 9, 1, 7
    defaults["constraints"].clear()
    preprocessors.clear()
    assert (net.config, net.score(IMAGES, CLASSES)) == (config, score)
    for each in net, pickle.loads(pickle.dumps(net)):
        assert_cannot_change(each)
        assert each.config == config


def test_the_options_of_distributions_are_copied_too():
    options = {"weights": [1, 2]}
    parts = [[2, distributions.LossFunctionWrapper("mse", loss_options=options)]]
    composite = distributions.Composite(parts)
    config, parts[0][0], options["weights"][0] = composite.config, 3, 5
    assert composite.config == config
    assert_cannot_change(composite)


@pytest.mark.parametrize(
    "change",
    [
        "d[1] = 2",
        "del d['l2']",
        "d |= {1: 2}",
        "d.update(a=1)",
        "d.pop('l2')",
        "d.popitem()",
        "d.clear()",
        "d.setdefault(1)",
    ],
)
def test_a_dict_refuses_every_change_but_can_be_copied(change):
    defaults = network(L.DenseLayer(2), defaults={"l2": 0.1}).defaults
    with pytest.raises(TypeError, match="in place"):
        exec(change, {"d": defaults})
    exec(change, {"d": defaults.copy()})
    assert defaults == {"l2": 0.1}


def reachable(value):
    """The layers and vertices that a user can reach through options."""
    if isinstance(value, L.Trainable):
        return [value, *reachable(tuple(value._arguments().values()))]
    return [unit for entry in value for unit in reachable(entry)] if isinstance(value, tuple) else []


def other_values(name, value):
    """Some are valid and some are not."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2, value / 2, -1]
    if isinstance(value, tuple) and all(isinstance(entry, int) for entry in value):
        return [[entry + 1 for entry in value], value[::-1]]
    words = {"activation": "softsign", "loss": "mae", "mode": "mul", "op": "max", "pooling": "avg", "masked": "reset"}
    return [words.get(name.rpartition("_")[2], "x1"), "nonsense"] if isinstance(value, str) else []


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_assigned_option_acts_as_in_a_new_network_or_changes_nothing(case):
    rig = Rig(case, np.float64)
    net = rig.net
    for unit in filter(is_built_in, reachable(rig.unit)):
        for name, old in unit._arguments().items():
            for value in other_values(name, old):
                config = net.config
                try:
                    setattr(unit, name, value)
                except (AttributeError, TypeError, ValueError):
                    assert net.config == config
                    continue
                np.testing.assert_array_equal(*(each.output(rig.x, mask=rig.mask) for each in (net, reloaded(net))))
                setattr(unit, name, old)
                assert net.config == config


@pytest.mark.parametrize(
    ("place", "name", "value"),
    [
        (0, "dilation", [2, 1]),
        (1, "eps", 0.5),
        (2, "rate", noise.GaussianNoise(0)),
        (3, "loss_options", {"weights": [1, 2, 3]}),
        (3, "loss", "mse"),
    ],
)
def test_training_heeds_an_assignment_after_its_pass_has_been_planned(place, name, value):
    layers = L.ConvolutionLayer(2, 3, padding="same"), L.BatchNormalization(), L.DropoutLayer(0.5 * (place == 2))
    net, labels = network(*layers, L.OutputLayer(3)), np.eye(3)[CLASSES]
    before = [net.compute_gradient_and_score(IMAGES, labels) for _ in range(4)][-1]
    setattr(net.layers[place], name, value)
    after = net.compute_gradient_and_score(IMAGES, labels)
    assert after == reloaded(net).compute_gradient_and_score(IMAGES, labels) != before


@pytest.mark.parametrize(
    ("make", "name", "value", "message"),
    [
        (lambda: L.DenseLayer(3), "n_out", 4, "would change the parameters"),
        (lambda: L.Subsampling1DLayer(), "stride", 1, "would change the outputs' shape"),
        (lambda: L.BatchNormalization(), "gamma", 2, "would change the initial values"),
        (lambda: L.LSTM(3), "forget_gate_bias_init", 2, "write to param_table"),
        (lambda: L.GravesBidirectionalLSTM(3), "activation", "relu", "make a new one"),
        (lambda: L.LastTimeStepLayer(L.GRU(3)), "layer", L.GRU(3), "cannot be replaced"),
    ],
)
def test_what_cannot_take_effect_is_refused(make, name, value, message):
    network(layer := make(), shape=(None, 2))
    with pytest.raises(AttributeError, match=message):
        setattr(layer, name, value)


@pytest.mark.parametrize(
    ("make", "name", "value"), [(lambda: L.GRU(2), "activation", "softsign"), (Highway, "gain", 3.0)]
)
def test_both_directions_follow_the_wrapped_layer(make, name, value):
    def wrapped(layer):
        return network(L.BidirectionalLayer(L.BidirectionalLayer(layer, "add")), shape=(None, 2))

    expected = wrapped(dataclasses.replace(make(), **{name: value})).output(SEQUENCES)
    for net in wrapped(make()), copy.deepcopy(wrapped(make())):
        setattr(net.layers[0].layer.layer, name, value)
        assert np.array_equal(net.output(SEQUENCES), expected)


def test_a_layer_can_be_changed_freely_until_it_is_built():
    layer = L.OutputLayer(2, loss="mse")
    layer.n_out, layer.loss, layer.l2 = 3, "mae", 0.1
    expected = network(L.OutputLayer(3, loss="mae", l2=0.1))
    assert network(layer).score(IMAGES, np.eye(3)[CLASSES]) == expected.score(IMAGES, np.eye(3)[CLASSES])
    with pytest.raises(ValueError, match="rate"):
        L.DropoutLayer().rate = 2


def test_a_users_own_fields_are_left_alone():
    @dataclasses.dataclass(eq=False)
    class Counting(L.ActivationLayer):
        calls: list = dataclasses.field(default_factory=list)

        def forward(self, x, training=False, mask=None):
            self.calls.append(len(x))
            return super().forward(x, training, mask)

    network(Counting(calls=(calls := []))).output(IMAGES)
    assert calls == [4]


def test_a_networks_options_are_checked_or_refused():
    net = network(L.GRU(2), L.RnnOutputLayer(3), shape=(None, 2))
    for name, value in {
        "dtype": "float32",
        "defaults": {"l2": 1},
        "data_format": "NFT",
        "layers": (),
        "seed": 1,
    }.items():
        with pytest.raises(AttributeError, match=f"{name} is read when the network is built"):
            setattr(net, name, value)
    for name, value in {"tbptt_length": 0, "tbptt_back_length": 2, "mini_batch": "no"}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            setattr(net, name, value)
    net.tbptt_length, opt = 2, optim.SGD(net.parameters())
    training.train_on_batch(net, opt, SEQUENCES, np.zeros((4, 6), int))
    assert opt.iteration == 3
