"""Every kind of data trains to the same bits as arrays do, and what is large is streamed."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from support import run_python
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from hotloop import layers as L
from hotloop import optim, training

RNG = np.random.default_rng(0)
X, Y, W = RNG.integers(3, size=(45, 6)).astype(np.uint8), RNG.integers(3, size=45), RNG.integers(1, 4, size=45)


def trained(x, y=None, shape=(6,), **options):
    net = L.MultiLayerNetwork([L.DenseLayer(5, activation="tanh"), L.OutputLayer(3)], input_shape=shape, seed=0)
    history = training.fit(net, optim.Adam(net.parameters()), x, y, epochs=2, verbose=0, **options)
    return (
        net.params().tobytes(),
        history.history,
        training.predict(net, x, batch_size=options.get("batch_size")).tolist(),
    )


@pytest.fixture
def kinds(tmp_path):
    index = RNG.permutation(45)
    with h5py.File(tmp_path / "data.h5", "w") as file:

        def mapped(array):
            np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
            return np.load(path, mmap_mode="r")

        def table(array, dtype=None):
            return (pd.DataFrame if array.ndim > 1 else pd.Series)(array, index=index, dtype=dtype)

        yield {
            "hdf5": lambda array: file.create_dataset(str(len(file)), data=array),
            "map": mapped,
            "frame": table,
            "nullable frame": lambda array: table(array, "Int64"),
            "categorical frame": lambda array: table(array, "category"),
            "frame of objects": lambda array: table(array, object),
            "masked array": np.ma.array,
            "list of arrays": list,
            "tensor": torch.tensor,
            "list": lambda array: array.tolist(),
            "float64": lambda array: array.astype(float, order="F") if array.ndim > 1 else array,
            **{
                kind: lambda array, kind=kind: getattr(scipy.sparse, kind)(array) if array.ndim > 1 else array
                for kind in ("csr_matrix", "csc_array", "coo_matrix")
            },
        }


@pytest.mark.parametrize("shuffle", [False, True, "batch"])
def test_tables(kinds, shuffle):
    options = {"batch_size": 8, "shuffle": shuffle, "class_weight": {0: 1, 1: 2, 2: 3}}
    split = trained(X.astype(np.float32), Y, sample_weight=W, validation_split=0.2, **options)
    held = trained(X.astype(np.float32), Y, validation_data=(X, Y, W), **options)
    for name, kind in kinds.items():
        assert trained(kind(X), kind(Y), sample_weight=kind(W), validation_split=0.2, **options) == split, name
        assert trained(kind(X), Y, validation_data=(kind(X), kind(Y), kind(W)), **options) == held, name


def test_integer_images_and_a_group_for_a_dict(tmp_path):
    images = X.reshape(45, 2, 1, 3)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({"input": images, "1": Y, "other": W})
        assert trained(file, file, (2, 1, 3)) == trained(images.astype(np.float32), Y, (2, 1, 3))


def test_a_bad_label_at_the_end_of_a_file_is_found_before_the_first_step(kinds):
    net = L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(6,))
    opt = optim.Adam(net.parameters())
    with pytest.raises(ValueError, match=r"y must be in \[0, 3\), got 3"):
        training.fit(net, opt, kinds["hdf5"](X), kinds["hdf5"](np.append(Y[1:], 3)), shuffle=False)
    with pytest.raises(TypeError, match=r"x must hold real numbers, got .* in the column 'name'"):
        training.fit(net, opt, pd.DataFrame({"name": ["a"] * 45}), Y)
    assert opt.iteration == 0


def test_a_table_that_takes_only_slices_is_told_what_to_do():
    class Sliced:
        shape = X.shape

        def __getitem__(self, rows):
            if not isinstance(rows, slice):
                raise TypeError("slices only")
            return X[rows]

    assert trained(Sliced(), Y, shuffle="batch") == trained(X, Y, shuffle="batch")
    with pytest.raises(TypeError, match="unless shuffle is False or 'batch'"):
        trained(Sliced(), Y)


class Rows(IterableDataset):
    def __iter__(self):
        return zip(X, Y, W, strict=True)


class Indexed:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index >= 6:
            raise IndexError
        return tuple(array[8 * index : 8 * index + 8] for array in (X, Y, W))


STREAMS = {
    "loader": lambda: DataLoader(TensorDataset(*map(torch.tensor, (X, Y, W))), batch_size=8),
    "loader without a length": lambda: DataLoader(Rows(), batch_size=8),
    "indexed": Indexed,
    "list": lambda: [(X[:0], Y[:0]), *Indexed()],
    "dicts": lambda: [{"x": scipy.sparse.csr_array(x), "y": y, "sample_weight": w} for x, y, w in Indexed()],
}


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_iterables(make):
    expected = trained(X, Y, sample_weight=W, batch_size=8, shuffle=False, validation_data=(X, Y, W))
    assert trained(make(), validation_data=make()) == expected


def test_batches_of_different_lengths_with_their_masks():
    net = L.MultiLayerNetwork([L.LastTimeStepLayer(L.GRU(4)), L.OutputLayer(3)], input_shape=(None, 1), seed=0)
    mask = np.arange(6) < np.repeat([2, 6, 3], 15)[:, None]
    parts = [(slice(0, 15), 2), (slice(15, 30), 6), (slice(30, 45), 4)]
    batches = [{"x": X[rows, :n, None], "y": Y[rows], "mask": mask[rows, :n]} for rows, n in parts]
    assert training.evaluate(net, batches) == pytest.approx(training.evaluate(net, X[..., None], Y, mask=mask))


@pytest.mark.parametrize("kind", ["map", "hdf5", "generator"])
def test_peak_memory_is_the_same_at_ten_times_the_rows(kind, tmp_path):
    code = f"""
        import h5py, numpy as np
        from hotloop import layers as L, optim, training

        def peak():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if "VmHWM" in line)

        def data(rows):
            block = np.ones((1000, 1024), np.uint8), np.arange(1000) % 3
            if {kind!r} == "generator":
                return {{"x": ((block[0].copy(), block[1]) for _ in range(rows // 1000))}}
            if {kind!r} == "hdf5":
                file = h5py.File(f"{{rows}}.h5", "w")
                x, y = file.create_dataset("x", (rows, 1024), "u1"), file.create_dataset("y", (rows,), "i8")
                for start in range(0, rows, 1000):
                    x[start : start + 1000], y[start : start + 1000] = block
                return {{"x": x, "y": y, "batch_size": 500, "shuffle": "batch"}}
            for name, array in zip("xy", block):
                with open(f"{{rows}}.{{name}}", "wb") as file:
                    for _ in range(rows // 1000):
                        array.tofile(file)
            x, y = np.memmap(f"{{rows}}.x", "u1", "r", shape=(rows, 1024)), np.memmap(f"{{rows}}.y", "i8", "r")
            return {{"x": x, "y": y, "batch_size": 500}}

        net = L.MultiLayerNetwork([L.OutputLayer(3)], input_shape=(1024,))
        for rows in 40_000, 400_000:
            training.fit(net, optim.Adam(net.parameters()), verbose=0, **data(rows))
            print(peak())
    """
    small, large = map(int, run_python(code, cwd=tmp_path).stdout.split())
    for path in tmp_path.iterdir():
        path.unlink()
    assert large - small < 20  # MiB, of 350 more in the data
