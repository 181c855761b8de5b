"""Objects of every kind that a user may pickle, and for each a use that gives numbers.

tests/stored/version-0.1/objects.pickle.xz has their pickles by that version, and the numbers that it got from them.
With a checkout of that version in $OLD, whose own `layer_cases` is then taken, it was written by

    PYTHONPATH=$OLD:$OLD/tests:tests/helpers python -P -m pickled_objects FILE
"""

import contextlib
import dataclasses
import functools
import io
import lzma
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from layer_cases import CASES, Rig
from own_layers import N
from torch import nn

import hotloop
from hotloop import kernels, optim, training
from hotloop import layers as L
from hotloop.interop import torch as ht
from hotloop.kernels import math

OBJECTS = {}  # by name: a function that makes the object, and the name of its use
USES = {}


def use(function):
    USES[function.__name__] = function
    return function


def used_as(use_name):
    def register(make):
        OBJECTS[make.__name__] = make, use_name
        return make

    return register


def waves(*shape):
    """Irregular values that do not depend on NumPy's random generators, which may change between its versions."""
    return np.sin(np.arange(np.prod(shape)) ** 2 * 0.37 + 1).reshape(shape)


def digest(array):
    """One number that depends on all elements, which keeps the stored file small."""
    array = np.asarray(array, np.float64)
    return float(np.sum(array * waves(array.size).reshape(array.shape)))


def coarsen(net):
    """Leave few bits in the network's vectors, so that its pickle can be compressed."""
    net.params()[...] = np.round(net.params() * 8) / 8
    net.gradients_view()[...] = np.sign(net.gradients_view()) * (np.arange(net.num_params()) % 16 == 0)
    return net


# Each layer and vertex: new, in a graph that has made a backward pass, and cloned from there.


def _layer_case(case):
    rig = Rig(case, "float64")
    rig.net.compute_gradient_and_score(rig.x, rig.y)
    return case.make(), coarsen(rig.net), rig.unit.clone(), rig.y if case.labels else None, case.indices


def _graph_round(unit, net):
    vertices = {name: (type(net.layer(name))(), sources) for name, sources in net.vertex_inputs.items() if name != "it"}
    vertices["it"] = unit, net.vertex_inputs["it"]
    return L.ComputationGraph(vertices, inputs=net.input_shapes, outputs=net.outputs, dtype="float64", seed=1)


@use
def layer(objects):
    new, net, clone, labels, indices = objects
    x = [waves(N, *shape) for shape in net.input_shapes.values()]
    x = [(4 * values + 4).astype(int) for values in x] if indices else x
    outputs, old_gradients = net.output(x), digest(net.gradients_view())
    score = net.compute_gradient_and_score(x, waves(*outputs.shape) if labels is None else labels)
    others = [_graph_round(unit, net).output(x) for unit in (new, clone)]
    return [score, old_gradients, *map(digest, [outputs, net.gradients_view(), *others])]


for name in CASES.keys() - {"cell"}:  # that case's function cannot be pickled; `Classifier` has two that can
    OBJECTS[f"layer {name}"] = functools.partial(_layer_case, CASES[name]), "layer"


# Networks in the middle of their work.

X, Y = waves(12, 5, 3), np.arange(12) % 2


def squared(x):
    return math.relu(x) ** 2


def halved(epoch, lr):
    return lr / 2


@kernels.cell(params=1)
def leaky(x, r, h, state, p):
    return math.tanh(x[0] + r[0]) + p[0] * h


def _gated(x, r, h, state, p):
    return math.sigmoid(x[0]) * math.tanh(x[1] + r[1]) + 0 * r[0]


class ScaledDense(L.DenseLayer):
    """A user's subclass that is no dataclass, and has a private attribute that is named like one of ours."""

    def __init__(self, n_out, factor):
        super().__init__(n_out, activation=squared)
        self._steps = factor

    def forward(self, x, training=False):
        return super().forward(x, training) * self._steps

    def backward(self, dy, needs_dx=True):
        return super().backward(dy * self._steps, needs_dx)


@dataclasses.dataclass(eq=False)
class NamedOutput(L.OutputLayer):
    classes: list = dataclasses.field(default_factory=list)


class Classifier(L.MultiLayerNetwork):
    def __init__(self):
        self._mine = "kept"
        schedule = optim.schedules.Step(0.1, 0.5, 2)
        layers = [
            L.BidirectionalLayer(L.CellLayer(2, leaky)),
            L.CellLayer(2, kernels.cell(gates=2)(_gated), updater=optim.Updater("SGD", lr=schedule)),
            L.GlobalPoolingLayer("avg"),
            L.FrozenLayerWithBackprop(L.DenseLayer(3, activation=math.tanh)),
            L.BatchNormalization(),
            ScaledDense(3, 0.5),
            NamedOutput(2, classes=["no", "yes"], weight_init=L.initializers.Normal(), l2={"W": 0.01}),
        ]
        defaults = {"dropout": L.noise.GaussianDropout(0.1), "constraints": [L.constraints.MaxNorm(3)]}
        super().__init__(layers, input_shape=(None, 3), seed=0, dtype="float64", defaults=defaults)


def _fit(net, opt, callbacks, **options):
    options |= {"batch_size": 4, "validation_data": (X, Y), "verbose": 0}
    return training.fit(net, opt, X, Y, callbacks=callbacks, **options)


@used_as("resumed")
def user_classes():
    net = Classifier()
    opt = optim.Adam(net.parameters(), lr=0.05)
    net.note = opt.note = net.layers[0].note = "kept"
    _fit(net, opt, [], epochs=1)
    assert (net._mine, net.layers[-1].classes) == ("kept", ["no", "yes"])
    return [], opt, net


@used_as("resumed")
def network_with_callbacks():
    layers = [L.LSTM(2), L.DenseLayer(2, dropout=0.2), L.OutputLayer(2)]
    preprocessors = {1: L.preprocessors.Composable([L.preprocessors.Rescale(2.0, 0.5)]), 2: L.GlobalPoolingLayer()}
    net = L.MultiLayerNetwork(layers, input_shape=(5, 3), preprocessors=preprocessors, seed=0, dtype="float64")
    opt = optim.SGD(net.parameters(), lr=0.5, momentum=0.9)
    callbacks = [
        training.EarlyStopping(patience=9, restore_best_weights=True),
        training.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
        training.LearningRateScheduler(halved),
        training.CSVLogger("log.csv"),
        training.ModelCheckpoint("{epoch}.safetensors", "loss", save_best_only=True, save_freq=4),
        training.TerminateOnNaN(),
    ]
    _fit(net, opt, callbacks, epochs=2)
    return callbacks, opt, net


@use
def resumed(objects):
    callbacks, opt, net = objects
    if isinstance(net, Classifier):
        assert net._mine == net.note == opt.note == net.layers[0].note == "kept"
        assert net.layers[-1].classes == ["no", "yes"]
    assert all(callback.model is net and callback.optimizer is opt for callback in callbacks)
    numbers = [*net.history.history["loss"], *net.history.epochs_of("val_loss"), digest(net.output(X))]
    for callback in callbacks:
        kept = callback.state_dict()
        numbers += [digest(kept[key]) for key in ("best", "wait", "best_weights", "ratios", "_batches") if key in kept]
    history = _fit(net, opt, callbacks, epochs=4, initial_epoch="auto")
    return [*numbers, *history.epoch, *history.history["val_loss"], opt.param_groups[0]["lr"], digest(net.params())]


@used_as("stepped_through_time")
def recurrent_state():
    net = L.MultiLayerNetwork([L.LSTM(2), L.GRU(2)], input_shape=(None, 3), seed=0, dtype="float64")
    net.rnn_time_step(X)
    return net


@use
def stepped_through_time(net):
    return [digest(net.rnn_time_step(X))]


@used_as("finished_epoch")
def one_class_layer_in_mid_epoch():
    net = L.MultiLayerNetwork([L.OCNNOutputLayer(2, nu=0.5)], input_shape=(3,), seed=0, dtype="float64")
    opt = optim.SGD(net.parameters(), lr=0.1)
    training.train_on_batch(net, opt, 5 * X[0])
    return net, opt


@use
def finished_epoch(objects):
    training.fit(*objects, X[1, :2], verbose=0)
    return [digest(objects[0].params())]


# Optimisers on their own.


def _stepped_optimiser(kind):
    params = [optim.Parameter(waves(2)), optim.Parameter(waves(3))]
    opt = kind([{"params": params[:1]}, {"params": params[1:], "lr": optim.schedules.Exponential(0.1, 0.9)}])
    stepped((opt, params))
    return opt, params


@use
def stepped(objects):
    opt, params = objects
    for _ in range(2):
        for param in params:
            param.grad = np.cos(3 * param.data)
        opt.step()
    return [opt.iteration, *(digest(param.data) for param in params)]


for name in optim.__all__:
    if isinstance(kind := getattr(optim, name), type) and optim.Optimizer in kind.__mro__[1:]:
        OBJECTS[f"optimiser {name}"] = functools.partial(_stepped_optimiser, kind), "stepped"


# Smaller values.


@used_as("called")
def operands():
    sparse = kernels.RowSparse(np.array([1]), waves(1, 2), (3, 2))
    softmax = functools.partial(kernels.softmax, axis=0)
    return kernels.pack(waves(3, 2)), softmax, sparse, L.ParamSpec((2, 3)), training.OwnBatches([1, 2])


@use
def called(objects):
    packed, softmax, sparse, spec, wrapper = objects
    return [digest(softmax(kernels.matmul(X[0], packed))), digest(sparse.to_dense()), spec.size, *wrapper.batches]


# PyTorch's modules, saved by `torch.save`.


def _ignore_loading(module, *args):
    pass


@used_as("torch_step")
def torch_model():
    torch.manual_seed(0)
    convolution = nn.Sequential(nn.Conv1d(5, 2, 2), nn.BatchNorm1d(2), nn.MaxPool1d(1))
    convolution[0].register_load_state_dict_pre_hook(_ignore_loading)  # which refers to its module
    recurrent = nn.LSTM(2, 2), ht.PeepholeLSTM(2, 2), ht.Recurrent(leaky, 2, 2)
    model = ht.accelerate(nn.ModuleList([convolution, *recurrent]).double())
    optimisers = ht.Adam(model[0].parameters()), ht.ProximalGradientDescent(model[1:].parameters())
    torch_step((model, optimisers))
    return model, optimisers


@use
def torch_step(objects):
    model, optimisers = objects
    model.load_state_dict(model.state_dict())
    assert not any("not been accelerated" in (entry.reason or "") for entry in ht.report(model))
    y = model[0](torch.from_numpy(X))
    for recurrent in model[1:]:
        y = recurrent(y)[0]
    y.square().sum().backward()
    for optimiser in optimisers:
        optimiser.step()
        optimiser.zero_grad()
    return [digest(y.detach()), digest(model[0][0].weight.detach()), digest(model[3].params_l0.detach())]


def dumps(use_name, value):
    if use_name != "torch_step":
        return pickle.dumps(value)
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loads(use_name, data):
    return pickle.loads(data) if use_name != "torch_step" else torch.load(io.BytesIO(data), weights_only=False)


def write(path):
    """By name: the use, the pickle, and the numbers that the unpickled object gives."""
    stored = {}
    for name, (make, use_name) in sorted(OBJECTS.items()):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            data = dumps(use_name, make())
            stored[name] = use_name, data, [float(number) for number in USES[use_name](loads(use_name, data))]
    path.write_bytes(lzma.compress(pickle.dumps(stored)))
    print(f"{len(stored)} pickles by hotloop {hotloop.__version__} in {Path(hotloop.__file__).parent}")


if __name__ == "__main__":
    import pickled_objects  # the pickles must name this module, and not `__main__`

    pickled_objects.write(Path(sys.argv[1]).resolve())
