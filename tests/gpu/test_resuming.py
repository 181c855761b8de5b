"""Checkpoints of a network on the GPU, and resuming on batches that are there too."""

import cupy
import numpy as np

import hotloop
from hotloop import layers as L
from hotloop import optim, training


def test_batches_on_the_gpu_are_recognised_when_a_run_is_resumed(tmp_path):
    inputs = np.random.default_rng(0).standard_normal((3, 4, 3), np.float32)
    batches = [(cupy.asarray(x), cupy.asarray(x[:, :1].copy())) for x in inputs]
    net = L.MultiLayerNetwork([L.OutputLayer(1, loss="mse")], input_shape=(3,), seed=0, device="cuda")
    opt = optim.Nadam(net.parameters())
    for _ in range(2):  # the second run replaces the files
        saver = training.ModelCheckpoint(tmp_path / "{batch}", save_freq=1)
        training.fit(net, opt, batches, verbose=0, callbacks=[saver])
    for given, steps in (batches, 6), (batches[::-1], 7):
        net, opt = hotloop.load(tmp_path / "1")
        training.fit(net, opt, given, verbose=0, initial_epoch="auto")
        assert opt.iteration == steps
