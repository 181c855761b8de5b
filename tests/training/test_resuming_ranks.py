"""Resuming on iterables under MPI, where only the first rank has the checkpoint. Each rank runs this file."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import hotloop
from hotloop import layers as L
from hotloop import optim, training


def test_ranks_agree_on_whether_their_batches_repeat(tmp_path):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, __file__]
    job = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert job.returncode == 0, job.stderr


class Counting(training.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs):
        self.steps += 1


def model():
    net = L.MultiLayerNetwork([L.OutputLayer(1, loss="mse")], input_shape=(3,), seed=0, dtype="float64")
    return net, optim.Nadam(net.parameters(), lr=0.1)


def resume_on_each_rank(comm):
    def fit(net, opt, batches, callback):
        training.fit(net, opt, batches, epochs=2, initial_epoch="auto", callbacks=[callback], verbose=0, comm=comm)
        return net.params()

    def resume(batches):
        params = fit(*(hotloop.load("2-3") if comm.rank == 0 else model()), batches, counter := Counting())
        return params, counter.steps

    shared = [(rows, rows[:, 0]) for rows in np.random.default_rng(0).standard_normal((5, 4, 3))]
    mine = [(x + comm.rank, y) for x, y in shared]
    reordered_on_one = training.OwnBatches(mine[::-1] if comm.rank else mine)
    for batches, reordered in (shared, shared[::-1]), (training.OwnBatches(mine), reordered_on_one):
        whole = fit(*model(), batches, training.ModelCheckpoint("{epoch}-{batch}", save_freq=1))
        params, steps = resume(batches)
        assert (steps, params.tobytes()) == (2, whole.tobytes())
        assert resume(reordered)[1] == 5


if __name__ == "__main__":
    from mpi4py import MPI

    resume_on_each_rank(MPI.COMM_WORLD)
