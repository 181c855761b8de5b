"""Hostile arguments for all that is public in `layers`, `optim` and `training`, and for the networks' methods.

Each call must work, or raise an error that names the argument and leaves the arrays and the model as they were.
"""

import dataclasses
import inspect
import math
import re
import resource
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from layer_cases import CASES, Rig
from recurrences import odd_cell
from support import LAYOUTS, assert_close, place, run_python

from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import activations, constraints, distributions, initializers, noise, preprocessors, tape
from hotloop.layers.networks.network import Network
from hotloop.optim import schedules

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
F, RNG = np.float32, np.random.default_rng(0)
ODD = [None, True, -1, 0, 1.5, math.nan, math.inf, "?", b"?", 1j, object(), [], [None], [[1], [2, 3]], {"?": 1}]
ODD += [np.zeros((2, 3)), np.zeros(0)]
ABSURD = [2**40, 2**70, (2**40, 2**40)]
SECONDS = 300  # for one call, which may have to compile
X, Y = RNG.standard_normal((4, 3, 5)).astype(F), RNG.integers(2, size=(4, 3))
DATA = {"x": X, "y": Y, "mask": np.ones((4, 3), F), "label_mask": np.ones((4, 3), F), "sample_weight": np.ones(4, F)}
BY_KIND = {type(case.make()): case for case in reversed(CASES.values())}
# What a message may call an argument, beside its name.
ALIASES = {
    "layers": "layer", "name": "layer", "steps": "steps_per_epoch", "loss_options": "the loss", "low": "high",
    "validation_mask": "validation_data's mask", "validation_label_mask": "validation_data's label_mask",
    "input_shape": "the input", "shape": "inputs", "mask_input": "inputs", "input_name": "inputs", "batches": "x",
    "data": "grad", "padding": "blocks", "append": "filename", "x": "y",
    "kernel_size": "window|outputs on each axis", "dilation": "window", "index": "stack_size", "first": "last",
    "block": "blocks",
}  # fmt: skip


def fault(name, call, watched=()):
    """What is wrong with the way in which the call ends, if anything."""
    before = [array.tobytes() for array in watched]
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"{name}: {call} hangs"))
    signal.alarm(SECONDS)
    try:
        call()
    except Exception as error:
        clear = isinstance(error, TypeError | ValueError | MemoryError) or (
            type(error) is KeyError and " must " in str(error)
        )
        if not clear or not re.search(rf"(?<![a-z])({name}|{ALIASES.get(name, name)})(?![a-z])", str(error)):
            return f"{error!r:.160}"
        return "it changed something" if before != [array.tobytes() for array in watched] else None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def network(first=None, **options):
    layers = [first or L.AutoEncoder(3, activation="sigmoid"), L.LSTM(4), L.RnnOutputLayer(2)]
    return L.MultiLayerNetwork(**{"layers": layers, "input_shape": (3, 5), "seed": 0} | options)


def graph(**options):
    given = {"vertices": {"out": (L.RnnOutputLayer(2), "in")}, "inputs": {"in": (3, 5)}, "outputs": "out"}
    return L.ComputationGraph(**given | options)


class Stop(training.Callback):
    def on_train_batch_end(self, batch, logs):
        self.model.stop_training = batch > 1 or self.optimizer.epoch > 1


def trained(net=None, lr=0.1, **options):
    net = net or network()
    training.fit(net, optim.SGD(net.parameters(), lr), X, Y, validation_data=(X, Y), verbose=0, **options)


def stepped(opt):
    for param in opt.parameters():
        param.grad = np.ones(param.data.shape, F)
    opt.step()


def variational(distribution):
    network(L.VariationalAutoencoder(3, distribution=distribution)).compute_pretrain_gradient_and_score(X % 1, 0)


def dense(**settings):
    trained(network(L.DenseLayer(3, **settings)))


# By module or class: what to do with a new object. By name: working values for the arguments without a default.
USES = {
    activations: lambda it: None,  # each number would be compiled
    constraints: lambda it: dense(constraints=it),
    distributions: variational,
    initializers: lambda it: network(L.DenseLayer(3, weight_init=it)),
    noise: lambda it: dense(
        **{"weight_noise" if type(it) in (noise.DropConnect, noise.WeightNoise) else "dropout": it}
    ),
    schedules: lambda it: trained(lr=it, batch_size=2),
    optim: lambda it: dense(updater=it) if isinstance(it, optim.Updater) else stepped(it),
    training: lambda it: trained(callbacks=[it]),
}
WORKING = {
    "limit": 2, "low": 0.5, "std": 0.1, "value": 0.1, "gamma": 0.5, "step": 2, "power": 2, "peak": 1, "length": 4,
    "steps": 2, "values": {0: 0.1}, "base": 0.1, "trials": 2, "probability": 0.5, "kind": "SGD", "filepath": "file",
    "filename": "file", "schedule": lambda epoch: 0.1, "distribution": initializers.Normal(),
    "parts": [(5, distributions.Gaussian())], "x": X, "y": Y, "batch_size": 4, "verbose": 0, "layer": 1, "name": 1,
    "key": "1_W", "path": "file", "state": [np.ones((4, 4), F)] * 2,
}  # fmt: skip


def arguments(function, **overrides):
    """The names of its arguments, and working values for those that need one."""
    named = [
        p for p in inspect.signature(function).parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    needed = [p.name for p in named if p.default is p.empty or p.name in ("y", "verbose", *overrides)]
    return [p.name for p in named], {name: (WORKING | overrides)[name] for name in needed}


def built(kind, use, **changes):
    use(kind(**arguments(kind, params=[optim.Parameter(np.ones(3, F))])[1] | changes))


def rigged(case, **changes):
    Rig(case._replace(make=lambda: dataclasses.replace(case.make(), **changes)), F).score()


def model_arguments(function, net):
    overrides = {"net": net, "opt": optim.Adam(net.parameters()), "callbacks": [Stop()]}
    overrides |= {"validation_data": (X, Y)} | ({"layer": 0} if "pretrain" in function.__name__ else {})
    return arguments(function, **overrides)


def methods(thing):
    names = [name for name in dir(type(thing)) if name[0] != "_" and inspect.isfunction(getattr(type(thing), name))]
    return [getattr(thing, name) for name in names]


def public(module):
    return [it for name in module.__all__ if callable(it := getattr(module, name)) and not inspect.isabstract(it)]


def functions(net):
    return [*methods(net), *filter(inspect.isfunction, public(training))]


def targets():
    """For each: what it tests, the names of its arguments, a call that takes changes to them, and arrays to watch."""
    settings = {field.name for field in dataclasses.fields(L.Layer)}
    for kind, case in BY_KIND.items():
        names = [f.name for f in dataclasses.fields(kind) if kind is L.DenseLayer or f.name not in settings]
        yield kind, names * kind.__module__.startswith("hotloop"), partial(rigged, case), ()
    for kind, given, make in [
        (L.InputVertex, {"shape": (3, 5)}, lambda it: graph(inputs={"in": it})),
        (L.ParamSpec, {"shape": (3, 5)}, lambda it: network(Declaring(it))),
        (L.from_config, {"config": L.DenseLayer(3).config}, network),
        (optim.Parameter, {"data": np.ones(3, F)}, lambda it: stepped(optim.SGD([it]))),
        (training.OwnBatches, {"batches": [(X, Y)]}, lambda it: training.evaluate(network(), it)),
        (preprocessors.CnnToFeedForward, {}, lambda it: L.MultiLayerNetwork([it], input_shape=(2, 2, 2))),
        (preprocessors.CnnToRnn, {}, lambda it: L.MultiLayerNetwork([it], input_shape=(2, 2, 2))),
        (preprocessors.FeedForwardToRnn, {}, lambda it: None),
    ]:
        names = [name for name in arguments(kind, **given)[0] if name not in settings]
        yield kind, names, lambda k=kind, g=given, m=make, **changes: m(k(**g | changes)), ()
    options = arguments(Network, topology=None)[0][1:]
    yield L.MultiLayerNetwork, ["layers", "input_shape", "preprocessors", *options], network, ()
    yield L.ComputationGraph, ["vertices", "inputs", "outputs"], graph, ()
    for module, use in USES.items():
        for kind in public(module):
            if isinstance(kind, type) and kind not in (optim.Parameter, training.OwnBatches):
                yield kind, arguments(kind, params=None)[0], partial(built, kind, use), ()
    net = network()
    opt = optim.Adam(net.parameters())
    overrides = {"params": [], "state_dict": opt.state_dict(), "iteration": 1}
    opt.save("file")
    for function in functions(net):
        names, given = model_arguments(function, net)
        yield function, names, partial(function, **given), (X, Y, net.params())
    for function in *methods(opt)[::-1], schedules.Exponential(1, 2).__call__:  # `add_param_group` comes late
        names, given = arguments(function, group={"params": []}, **overrides)
        yield function, names, partial(function, **given), (net.params(),)


@dataclasses.dataclass(eq=False)
class Declaring(L.SameDiffLayer):
    spec: L.ParamSpec

    def declare(self, input_shape):
        return {"W": self.spec}

    def define(self, x, params, mask):
        return x


def sweep(values, endless=()):
    faults = []
    for target, names, call, watched in targets():
        call()
        for name in names:
            for value in values(name) if (target, name) not in endless else ():
                if found := fault(name, partial(call, **{name: value}), watched):
                    faults.append(f"{target.__qualname__}({name}={str(value).splitlines()[0]:.30}): {found}")
    assert not faults, "\n".join(faults)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_public_name_has_a_case():
    modules = [it for top in (L, optim, training) for name in top.__all__ if inspect.ismodule(it := getattr(top, name))]
    names = {it for module in (L, optim, training, *modules) for it in public(module)}
    kinds = {target for target, *_ in targets()} | {getattr(tape, name) for name in TAPE}
    assert names - kinds == {L.Trainable}  # the base class of the layers and the networks


def test_wrong_types_and_values():
    sweep(lambda name: ODD)


def absurd_sizes():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (3 << 30),) * 2)

    def values(name):
        return [np.broadcast_to(DATA[name][:1], (2**40, *DATA[name].shape[1:]))] if name in DATA else ABSURD

    sweep(values, endless=[(training.pretrain, "epochs")])
    x, y, net = values("x")[0], values("y")[0], network()
    assert not fault("x", lambda: training.fit(net, optim.SGD(net.parameters()), x, y), [net.params()])
    assert not fault("0_W", lambda: network(L.DenseLayer(2**20), input_shape=(3, 2**19)))
    trained(epochs=2**40, validation_freq=2, callbacks=[Stop()])


def test_absurd_sizes_are_refused_under_a_memory_cap():
    run_python(f"import runpy; runpy.run_path({__file__!r})['absurd_sizes']()")


def alike(array, rng):
    """The same values, stored in other ways."""
    unaligned = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)
    unaligned[...] = array
    yield from (place(array, rng, layout) for layout in LAYOUTS)
    yield from (unaligned, array.astype(array.dtype.newbyteorder()), np.broadcast_to(array, array.shape))
    yield array.astype(np.longdouble if array.dtype.kind == "f" else np.uint8)


def unlike(array):
    yield from (array[:0], array[:1], array[..., :0], array[..., :-1], array[None], array[0], -array)
    yield from (array.astype(dtype) for dtype in (complex, object, str, bool, np.float16))
    yield from (np.full(array.shape, value, F) for value in (math.nan, math.inf, -math.inf, 1e30))
    yield from (np.ma.array(array), np.broadcast_to(array[:1], array.shape))


def test_arrays_at_every_kind_of_layer():
    rng, faults = np.random.default_rng(1), []
    for kind, case in BY_KIND.items():
        rig = Rig(case, F)
        (x, *rest), net = rig.x, rig.net
        inputs = dict(zip(rig.names, case.shapes, strict=True))
        read = rig.names[: 1 if isinstance(rig.unit, L.DuplicateToTimeSeriesVertex) else None]
        bare = graph(vertices={"out": (case.make(), read)}, inputs=inputs)
        score, gradient = rig.score(), net.gradients_view().copy()
        for rig.x[0] in alike(x, rng):
            assert_close(np.array(rig.score(), F), score, F, 256)
            assert_close(net.gradients_view(), gradient, F, 256)
            assert (rig.x[0] == x).all()
        for odd in unlike(x):
            if found := fault("x|the batch", partial(bare.output, [odd, *rest]), [odd, bare.params()]):
                faults.append(f"{kind.__name__}, {odd.dtype} {odd.shape}: {found}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", DATA)
def test_arrays_at_methods_and_loops(name):
    def prepared(index, array):
        function = functions(net := network())[index]
        return partial(function, **model_arguments(function, net)[1] | {name: array}), net.params()

    rng = np.random.default_rng(2)
    for index in [i for i, it in enumerate(functions(network())) if name in inspect.signature(it).parameters]:
        call, params = prepared(index, DATA[name])
        expected = call()
        for call, new_params in (prepared(index, array) for array in alike(DATA[name], rng)):
            if isinstance(found := call(), np.ndarray | float):
                assert_close(np.asarray(found, F), expected, F)
            assert_close(new_params, params, F, 1024)
        for array in unlike(DATA[name]):
            call, new_params = prepared(index, array)
            assert not fault(name, call, [array, new_params]), (call.func, array)


V, W = (tape.Variable(RNG.standard_normal(shape).astype(F)) for shape in [(2, 2, 2), (2, 2)])
TAPE = {
    **dict.fromkeys(["erf", "exp", "expm1", "log", "log1p", "relu", "sigmoid", "sign", "softplus", "sqrt"], (V,)),
    **dict.fromkeys(["sin", "cos", "tanh", "softmax", "stop_gradient", "layer_norm", "rms_norm", "batch_norm"], (V,)),
    "group_norm": (V, 1),
    **dict.fromkeys(["maximum", "minimum", "matmul", "conv", "conv_transpose", "huber_loss"], (V, V)),
    **dict.fromkeys(["avg_pool", "max_pool", "upsample", "local_response_norm"], (V, 1)),
    "clip": (V, V, V), "where": (V, V, V), "lp_pool": (V, 2, 1), "activate": (V, "tanh"), "loss": ("mse", V, V),
    "concatenate": ([V, V], 0), "stack": ([V, V], 0), "pad": (W, [(0, 1), (1, 0)]), "elementwise": (abs, V),
    "embedding": (W, np.arange(2)), "softmax_cross_entropy": (W, np.arange(2)), "Variable": (X,), "rnn": (V, W, W),
    "gru": (V, *[np.ones((6, 2), F)] * 2), "lstm": (V, *[np.ones((8, 2), F)] * 2),
    "recurrent": (odd_cell, V, *[np.ones((2 * odd_cell.gates, 2), F)] * 2), "selective_scan": (V, V, W, V, V),
    "rowwise": (lambda row, x: row.sum(x), V),
}  # fmt: skip


def test_the_tape():
    """Operands have no names of their own, so any message will do."""
    faults = []
    for name, given in TAPE.items():
        for i in range(len(given)):
            for value in ODD:
                if found := fault(".*", partial(getattr(tape, name), *given[:i], value, *given[i + 1 :]), [V.value]):
                    faults.append(f"{name}, argument {i} = {str(value).splitlines()[0]:.30}: {found}")
    assert not faults, "\n".join(faults)


def test_negative_weights_and_unsuited_metrics_are_refused_before_the_first_step():
    opt = optim.SGD((net := network()).parameters())
    with pytest.raises(ValueError, match="sample_weight must not be negative"):
        training.fit(net, opt, X, Y, sample_weight=np.array([1, 1, 1, -1]), batch_size=1, shuffle=False)
    for data in (X, Y), [(X, Y)]:
        with pytest.raises(ValueError, match=r"mse needs labels like .* validation_data's y"):
            training.fit(net, opt, X, np.eye(2)[Y], metrics=["mse"], validation_data=data)
    assert opt.iteration == 0
