"""Files and pickles that an earlier version wrote still open, give that version's outputs, and go on training.

`python tests/package/test_stored_files.py FOLDER` writes such a set with the installed hotloop, and the results that it
gets from them. A set in tests/stored/ is never written again. test_pickles.py has pickles of every class.
"""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hotloop
from hotloop import kernels, optim, training
from hotloop import layers as L

STORED = Path(__file__).parents[1] / "stored" / "version-0.1"
OPTIMISERS = {
    "nadam": (optim.Nadam, {"lr": 0.05, "betas": (0.8, 0.9), "momentum_decay": 0.05}),
    "sgd": (optim.SGD, {"lr": 0.05, "momentum": 0.8, "dampening": 0.25}),
}


def waves(*shape):
    """Irregular values that do not depend on NumPy's random generators, which may change between its versions."""
    return np.sin(np.arange(np.prod(shape)) ** 2 * 0.37 + 1).reshape(shape)


IMAGES, LABELS = waves(20, 2, 6, 6), np.arange(20) % 3


def new_network():
    layers = [
        L.ConvolutionLayer(3, kernel_size=[3, 3], padding=[1, 1], has_bias=False, algorithm="winograd"),
        L.BatchNormalization(activation="relu"),
        L.SubsamplingLayer("max", kernel_size=[3, 3]),
        L.OutputLayer(
            3, dropout=0.2, l2={"W": 0.01}, constraints=[L.constraints.MaxNorm(2)], loss_options={"weights": [1, 2, 1]}
        ),
    ]
    return L.MultiLayerNetwork(layers, input_shape=(2, 6, 6), seed=0, dtype="float64")


def new_callbacks():
    """One of each class that has a state. They write into the working directory."""
    return [
        training.EarlyStopping(patience=9, restore_best_weights=True),
        training.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
        training.LearningRateScheduler(decayed),
        training.CSVLogger("log.csv"),
        training.ModelCheckpoint("best.safetensors", monitor="val_accuracy", save_best_only=True),
    ]


def decayed(epoch, lr):
    return 0.9 * lr


def fit(net, opt, callbacks, **options):
    """Four epochs of four batches."""
    options |= {"batch_size": 4, "validation_split": 0.2, "metrics": ["accuracy"], "verbose": 0}
    return training.fit(net, opt, IMAGES, LABELS, epochs=4, callbacks=callbacks, **options)


def resumed(net, opt):
    """The outputs of a network that was stopped in its third epoch, and what the rest of that run gives."""
    outputs, callbacks = net.output(IMAGES), new_callbacks()
    history = fit(net, opt, callbacks, initial_epoch="auto")
    logs = {key: history.history[key] for key in ("loss", "val_loss", "lr")}
    best = {"best_loss": callbacks[0].best, "best_accuracy": callbacks[-1].best}
    return {"outputs": outputs, "epochs": history.epoch, "params": net.params(), **logs, **best}


def stepped(opt):
    """The parameter's value after three more steps."""
    (parameter,) = opt.parameters()
    for _ in range(3):
        parameter.grad = np.cos(3 * parameter.data)
        opt.step()
    return {"params": parameter.data}


def from_optimiser_file(folder, name):
    kind, _ = OPTIMISERS[name]
    opt = kind([optim.Parameter(waves(5))])
    opt.load(folder / f"{name}.safetensors")
    return stepped(opt)


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def convolved(packed):
    return {"outputs": kernels.conv(IMAGES[:2], packed, padding=1, algorithm="winograd")}


USES = {
    "model file": lambda folder: resumed(*hotloop.load(folder / "mid-run.safetensors")),
    "network pickle": lambda folder: resumed(*unpickled(folder, "mid-run")),
    "nadam file": lambda folder: from_optimiser_file(folder, "nadam"),
    "sgd file": lambda folder: from_optimiser_file(folder, "sgd"),
    "nadam pickle": lambda folder: stepped(unpickled(folder, "nadam")),
    "sgd pickle": lambda folder: stepped(unpickled(folder, "sgd")),
    "packed pickle": lambda folder: convolved(unpickled(folder, "packed")),
}


@pytest.mark.parametrize("use", USES)
def test_a_stored_file_gives_the_results_that_it_gave_to_its_writer(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = safetensors.numpy.load_file(STORED / "results.safetensors")
    expected = {key.removeprefix(f"{use}: "): value for key, value in stored.items() if key.startswith(use)}
    actual = USES[use](STORED)
    assert actual.keys() == expected.keys()
    for key, value in actual.items():
        # All is in float64, and another CPU or algorithm rounds in another way over some ten steps.
        np.testing.assert_allclose(value, expected[key], rtol=0, atol=1e-10, err_msg=key)


def test_an_unpickled_network_can_be_saved_and_loaded(tmp_path):
    net, opt = unpickled(STORED, "mid-run")
    hotloop.save(tmp_path / "model", net, opt)
    twin, _ = hotloop.load(tmp_path / "model")
    assert twin.config == net.config == hotloop.load(STORED / "mid-run.safetensors")[0].config
    assert np.array_equal(twin.output(IMAGES), net.output(IMAGES))


def write_files(folder):
    class SaveInMidRun(training.Callback):
        def on_train_batch_end(self, batch, logs):
            if self.optimizer.iteration == 10:
                hotloop.save(folder / "mid-run.safetensors", self.model, self.optimizer)
                (folder / "mid-run.pickle").write_bytes(pickle.dumps((self.model, self.optimizer)))

    net = new_network()
    fit(net, optim.Nadam(net.parameters(), lr=0.05), [*new_callbacks(), SaveInMidRun()])
    for name, (kind, options) in OPTIMISERS.items():
        stepped(opt := kind([optim.Parameter(waves(5))], **options))
        opt.save(folder / f"{name}.safetensors")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(opt))
    convolved(packed := kernels.pack(waves(3, 2, 3, 3)))
    (folder / "packed.pickle").write_bytes(pickle.dumps(packed))

    results = {}
    for use, compute in USES.items():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            results |= {
                f"{use}: {key}": np.array(value, np.float64, order="C") for key, value in compute(folder).items()
            }
    safetensors.numpy.save_file(results, folder / "results.safetensors")


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_files(target)
