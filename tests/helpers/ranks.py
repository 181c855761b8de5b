"""What test_mpi.py runs, alone and under mpiexec. Each scenario gives a dict of arrays."""

import os
import pickle
import signal
import sys

import numpy as np
from loops import Log

import hotloop
from hotloop import layers as L
from hotloop import optim, training
from hotloop.layers import noise, tape

RNG = np.random.default_rng(0)
X, Y, W = RNG.standard_normal((31, 6)), RNG.integers(3, size=31), RNG.random(31)
WORDS, MASK = RNG.integers(40, size=(31, 5)), np.arange(5) < RNG.integers(1, 6, size=(31, 1))


def chain(rank, *parts, shape=(6,), kind=optim.Adam, **options):
    """Each rank starts with other parameters."""
    net = L.MultiLayerNetwork(list(parts), input_shape=shape, dtype="float64", seed=rank, **options)
    return net, kind(net.parameters(), lr=0.02)


def mlp(rank):
    first = L.DenseLayer(8, activation="rrelu", dropout=0.2, l2=0.01, gradient_normalization="clip_l2_per_layer")
    return chain(rank, first, L.DropoutLayer(noise.GaussianNoise(0.1)), L.OutputLayer(3))


def fitted(model, comm, x, y=None, **options):
    """31 rows in batches of 10 give uneven shares, and empty ones."""
    sliced = {} if y is None else {"batch_size": 10}
    history = training.fit(*model, x, y, comm=comm, **{"epochs": 3, "verbose": 0, **sliced, **options})
    return {"params": model[0].params(), **history.history}


def dense(comm, rank):
    model, metrics = mlp(rank), {"metrics": ["accuracy"], "weighted_metrics": ["top_2_accuracy"]}
    found = fitted(model, comm, X, Y, sample_weight=W, validation_data=(X[:11], Y[:11], W[:11]), **metrics)
    scores = training.evaluate(model[0], X, Y, batch_size=10, comm=comm, **metrics)
    return found | {"scores": list(scores.values()), "outputs": training.predict(model[0], X, batch_size=10, comm=comm)}


def sparse(comm, rank):
    """Adam is lazy on row-sparse gradients, so a wrong set of rows would show."""
    parts = L.EmbeddingSequenceLayer(40, 3), L.LastTimeStepLayer(L.GRU(4)), L.OutputLayer(3)
    return fitted(chain(rank, *parts, shape=(None,)), comm, WORDS, Y, mask=MASK, metrics=["accuracy"])


def truncated(comm, rank):
    model = chain(rank, L.LSTM(4), L.RnnOutputLayer(3), shape=(None, 1), tbptt_length=2)
    return fitted(model, comm, X[:, :5, None], WORDS % 3, label_mask=MASK, metrics=["accuracy"])


def normed(rank, *more, shape=(6,), **options):
    """Biases before a batch norm would have gradients of rounding alone, which Adam would blow up."""
    first = L.DenseLayer(5, has_bias=False), L.BatchNormalization(), L.ActivationLayer("relu")
    head = (L.OutputLayer if len(shape) == 1 else L.RnnOutputLayer)(3)
    return chain(rank, *first, *more, head, shape=shape, kind=optim.SGD, **options)


def on_tape(x):
    return tape.batch_norm(x, activation="tanh")


def statistics(comm, rank):
    """The last batch has one row. With batches of two, some ranks never have any."""
    models = {
        "plain": lambda: normed(rank),
        "several": lambda: normed(
            rank, L.BatchNormalization(use_log_std=True, activation="softmax"), L.DropoutLayer(0.2)
        ),
        "frozen": lambda: normed(rank, L.FrozenLayerWithBackprop(L.BatchNormalization()), L.BatchNormalization()),
        "blocked": lambda: normed(rank, L.FrozenLayer(L.DenseLayer(4)), L.BatchNormalization(lock_gamma_beta=True)),
        "on the tape": lambda: normed(rank, L.SameDiffLambdaLayer(on_tape)),
    }
    found = {name: fitted(make(), comm, X + 100, Y)["params"] for name, make in models.items()}
    found["pairs"] = fitted(normed(rank), comm, X[:8], Y[:8], batch_size=2, epochs=1)["params"]
    images = L.ConvolutionLayer(2, 2), L.BatchNormalization(activation="tanh"), L.OutputLayer(3)
    model = chain(rank, *images, shape=(1, 2, 3), kind=optim.SGD)
    return found | fitted(model, comm, X.reshape(31, 1, 2, 3), Y)


def masked_statistics(comm, rank):
    """Some shares, and some chunks of all shares, have nothing present."""
    mask = MASK & (np.arange(31) % 10 > 3)[:, None]
    x, found = np.where(mask, X[:, :5], np.nan)[..., None], {}
    for length in None, 2:
        model = normed(rank, L.GRU(3), L.BatchNormalization(), shape=(None, 1), tbptt_length=length)
        found[f"chunks of {length}"] = fitted(model, comm, x, WORDS % 3, mask=mask, label_mask=mask, shuffle=False)[
            "params"
        ]
    return found


def own_statistics(comm, rank):
    """Each batch lies with other ranks: with all, with two, or with one, whose steps are then joined."""
    size, batches = 1 if comm is None else comm.size, []
    for step in range(8):
        holders = max(size - step // 2, 1)
        rows = np.array_split(np.arange(3 * step, 3 * step + 7), holders)
        if (place := size - 1 - rank) < holders:
            batches.append((X[rows[place]], Y[rows[place]]))
    return fitted(normed(rank), comm, training.OwnBatches(batches))


def spread(labels, predictions):
    return predictions.std()


def whole_batches(comm, rank):
    """A loss and a metric that are no sums over examples."""
    model = chain(rank, L.DenseLayer(4), L.OutputLayer(1, loss="fmeasure"))
    return fitted(model, comm, X, Y % 2, metrics=[spread], validation_data=(X[:11], Y[:11] % 2))


def centres(comm, rank):
    return fitted(chain(rank, L.DenseLayer(4), L.CenterLossOutputLayer(3, lambda_=0.1)), comm, X, Y)


def one_class(comm, rank):
    net, opt = chain(rank, L.OCNNOutputLayer(3))
    training.fit(net, opt, X, batch_size=10, epochs=2, verbose=0, comm=comm)
    return {"params": net.params()}


def streams(comm, rank):
    batches = [(X[i : i + 10], Y[i : i + 10]) for i in range(0, 31, 10)]
    size, rank_batches = 1 if comm is None else comm.size, []
    for x, y in batches:
        rows = np.array_split(np.arange(len(x)), size)[rank]
        rank_batches += [(x[rows], y[rows])] * bool(rows.size)
    shared = fitted(mlp(rank), comm, batches, validation_data=batches)
    return shared | {"own": fitted(mlp(rank), comm, training.OwnBatches(rank_batches))["params"]}


def stopping(comm, rank):
    last = comm is None or rank == comm.size - 1
    alone = Log(train_batch_end=lambda self, batch, _: setattr(self.model, "stop_training", last and batch == 1))
    early = training.EarlyStopping(patience=1, restore_best_weights=True)
    found = fitted(mlp(rank), comm, X[:20], Y[:20], epochs=99, validation_data=(X[20:], Y[20:]), callbacks=[early])
    assert len(found["loss"]) < 99
    return found | {"alone": fitted(mlp(rank), comm, X, Y, callbacks=[alone])["params"]}


def resumed(comm, rank):
    """Only rank 0 has the checkpoint. Then Ctrl-C reaches one rank."""
    folder = f"{1 if comm is None else comm.size}-{rank}"
    saving = [training.ModelCheckpoint(folder + "/{epoch}-{batch}", save_freq=3), training.CSVLogger(f"{folder}/log")]
    whole = fitted(mlp(rank), comm, X, Y, callbacks=saving, verbose=2)
    assert os.path.exists(folder) == (rank == 0)
    model = mlp(rank) if rank else hotloop.load(f"{folder}/2-2")
    last = comm is None or rank == comm.size - 1
    pressing = Log(train_batch_begin=lambda _, batch, logs: last and batch == 3 and signal.raise_signal(signal.SIGINT))
    try:
        fitted(model, comm, X, Y, initial_epoch="auto", callbacks=[pressing])
    except KeyboardInterrupt:
        assert model[1].iteration in (7, 8)
        assert fitted(model, comm, X, Y, initial_epoch="auto")["params"].tobytes() == whole["params"].tobytes()
        return whole


class Watched:
    def __init__(self):
        self.shape, self.rows = X.shape, []

    def __getitem__(self, rows):
        self.rows += np.arange(31)[rows].tolist()
        return X[rows]


def conduct(comm, rank):
    """What must hold of the ranks together."""
    threads, before = [], hotloop.get_num_threads()
    note = Log(epoch_begin=lambda *_: threads.append(hotloop.get_num_threads()))
    fitted(mlp(rank), comm, x := Watched(), Y, epochs=1, callbacks=[note])
    if comm is not None:
        assert np.bincount(comm.allreduce(x.rows)).tolist() == [2] * 31  # once to be checked, and once to be learnt
        assert comm.allreduce(threads[0]) <= max(len(os.sched_getaffinity(0)), comm.size)
        assert hotloop.get_num_threads() == before
        mistakes = {
            "must be in": {"y": Y + (rank == 1)},
            "batch_size must be the same on all ranks": {"y": Y, "batch_size": 5 + rank},
            "class_weight must be the same": {"y": Y, "class_weight": {0: 1, 1: 1, 2: 1 + rank}},
            "drifted": {"y": Y, "callbacks": [Log(epoch_begin=lambda self, *_: rank or self.model.params().fill(1))]},
        }
        for message, options in mistakes.items():
            try:
                fitted(mlp(rank), comm, X, **options)
            except (ValueError, RuntimeError) as error:
                threads.append(message in str(error))
        assert threads[1:] == [True] * len(mistakes)
    return {}


SCENARIOS = (
    dense, sparse, truncated, statistics, masked_statistics, own_statistics, whole_batches, centres, one_class,
    streams, stopping, resumed, conduct,
)  # fmt: skip


def results(comm):
    return {scenario.__name__: scenario(comm, 0 if comm is None else comm.rank) for scenario in SCENARIOS}


if __name__ == "__main__":
    if sys.argv[1] == "unjoined" and os.environ["PMI_RANK"] == "1":
        raise OSError("no data")
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if sys.argv[1] == "before" and world.rank == 1:
        raise OSError("no data")
    if sys.argv[1] == "shuffled":
        fitted(mlp(0), "world", [(np.roll(X, world.rank, 0), np.roll(Y, world.rank))])
    if sys.argv[1] in ("unjoined", "before", "within"):
        fitted(mlp(0), "world", X, Y, callbacks=[Log(epoch_end=lambda self, *_: 1 / (self.rank - 1))])
    with open(f"{sys.argv[1]}-{world.rank}", "wb") as file:
        pickle.dump(results(world), file)
