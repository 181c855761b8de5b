"""What the tests of the loop share. The worked example has x = 1..5, y = 0, the prediction x, and the loss MSE."""

import numpy as np

import hotloop
from hotloop import layers as L
from hotloop import optim, training

X, Y = np.arange(1.0, 6), np.zeros(5)
BATCHES = [(X[i : i + 2], Y[i : i + 2]) for i in (0, 2, 4)]


def identity(lr=0.0):
    layer = L.OutputLayer(1, loss="mse", has_bias=False, weight_init=1.0)
    net = L.MultiLayerNetwork([layer], input_shape=(1,), dtype="float64", seed=0)
    return net, optim.SGD(net.parameters(), lr=lr)


def fit(*callbacks, x=X, y=Y, model=None, **options):
    sliced = {"y": y, "batch_size": 2} if x is X else {}
    options = {"shuffle": False, "verbose": 0, "callbacks": callbacks, **sliced, **options}
    return training.fit(*(model or identity()), x, **options)


class Log(training.Callback):
    """Notes each event with its arguments, and calls the function that it was given for that event."""

    def __init__(self, **actions):
        self.events, self._actions = [], actions

    def named(self, name):
        return [arguments for event, *arguments in self.events if event == name]


def _noting(name):
    def hook(self, *arguments):
        self.events.append((name, *arguments[:-1], dict(arguments[-1])))
        self._actions.get(name, lambda *_: None)(self, *arguments)

    return hook


for _name in dir(training.Callback):
    if _name.startswith("on_") and not _name.startswith("on_batch"):
        setattr(Log, _name, _noting(_name[3:]))


def scripted(*values, key="val_loss"):
    """Puts these in the epochs' logs, and sets the one weight to the epoch's number from 1."""

    def replace(self, epoch, logs):
        logs[key], self.model.params()[0] = values[epoch], epoch + 1

    return Log(epoch_end=replace)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def epoch_in(path):
    """`scripted` sets the one weight to the epoch's number, from 1."""
    return hotloop.load(path)[0].params()[0]
