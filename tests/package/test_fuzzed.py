"""Seeded runs of the mutators in fuzz.py, and the cases that readers once mishandled."""

import gzip
import json
import random
import struct

import fuzz
import numpy as np
import pytest
from dl4j_files import chain, dense, graph, obj, output, stream
from fuzz import READERS, dl4j_zip, idx, nested, normalizer
from support import peak_bytes

import hotloop
from hotloop import layers as L
from hotloop.kernels.core import devices

MODEL = (fuzz.TESTS / "stored" / "model-1.safetensors").read_bytes()


@pytest.mark.parametrize("name", READERS)
def test_a_mutated_file_loads_or_is_refused_by_name(name, tmp_path):
    reader, path, rng, refused = READERS[name], tmp_path / "input", random.Random(0), 0
    seeds = list(reader.seeds(path))
    for _ in range(400):
        path.write_bytes(reader.mutated(rng.choice(seeds), rng))
        refused += bool(reader.read(path))
    assert 100 < refused < 390


def model(change=lambda top: None, **tensor):
    header, body = fuzz.split(MODEL)
    change(top := json.loads(header["__metadata__"]["hotloop"]))
    header["__metadata__"]["hotloop"] = json.dumps(top)
    header["params.4_b"] |= tensor
    return fuzz.joined(header, body)


def network(**fields):
    return model(lambda top: top["network"].update(fields))


OURS = {"class": "BidirectionalLayer", "layer": {"class": "LSTM", "n_out": 1}}
THEIRS = obj("layers.Bidirectional", fwd=obj("layers.LSTM", nin=3, nout=3))
IMAGE = obj("FeedForwardToCnnPreProcessor", inputHeight="x", inputWidth=2**31)
POOLING = obj("layers.GlobalPoolingLayer", poolingDimensions=[2**28])
VERTEX = obj("graph.MergeVertex")
FOUND = [
    ("model", lambda: network(layers=[nested(OURS, "layer", 30)]), "may be nested 2 deep"),
    ("model", lambda: network(seed=nested({"a": 1}, "a", 100)), "may be nested 64 deep"),
    ("model", lambda: network(seed=10**400), "may have 100 digits"),
    ("model", lambda: network(input_shape=[2**62] * 1000), "may have 32 axes"),
    ("model", lambda: network(dtype="x" * 10**4), "dtype must be"),
    ("model", lambda: model(lambda top: top.pop("clock")), "'clock' is missing"),
    ("model", lambda: model(lambda top: top["optimizer"]["keys"].insert(0, "4_W")), "each once"),
    ("model", lambda: model(lambda top: top.update(training={"epoch": 0, "sums": ["x"]})), "must be a real number"),
    ("model", lambda: model(dtype="BF16", shape=[12]), "one of NumPy's dtypes, got BF16"),
    ("dl4j", lambda: dl4j_zip(chain(nested(THEIRS, "fwd", 30))), "may be nested 2 deep"),
    ("dl4j", lambda: dl4j_zip([{}] * 200_000), "may have 100000 values"),
    ("dl4j", lambda: dl4j_zip(chain(output(nout=2**21)), 0, {"coefficients.bin": bytes(17 << 20)}), "at most 16777216"),
    ("dl4j", lambda: dl4j_zip(chain(dense(), before={"0": IMAGE})), "inputHeight of"),
    ("dl4j", lambda: dl4j_zip(chain(POOLING, dense())), "must be among 32 axes"),
    ("dl4j", lambda: dl4j_zip(graph(["x"], ["y"], y=(VERTEX, *"x" * 10_001))), "got 1 and 10001"),
    ("dl4j", lambda: dl4j_zip(chain(dense()), 12, normalizer("IMAGE_MIN_MAX", bytes(24))), "must be finite"),
    ("array", lambda: stream(np.ones(2)).replace(struct.pack(">q", 2), struct.pack(">q", 2**62), 1), "cannot lie in"),
    ("mnist", lambda: gzip.compress(idx((1 << 20, 4, 5))), "too many for a file of"),
    ("mnist", lambda: gzip.compress(idx((3, 4, 257))), "at most 256 pixels"),
]


@pytest.mark.parametrize(("name", "make", "message"), FOUND, ids=[f"{name}: {message}" for name, _, message in FOUND])
def test_a_found_case_is_refused_in_little_memory(name, make, message, tmp_path):
    (path := tmp_path / "input").write_bytes(make())
    assert message in READERS[name].read(path)[0]
    assert peak_bytes(lambda: READERS[name].read(path)) < 4 << 20


def test_a_model_from_a_gpu_tells_how_to_load_it_without_one(tmp_path, monkeypatch):
    def absent():
        raise RuntimeError("no driver")

    monkeypatch.setattr(devices, "cupy", absent)
    (path := tmp_path / "model").write_bytes(network(device="cuda"))
    assert "give device='cpu'" in READERS["model"].read(path)[0]
    assert hotloop.load(path, device="cpu")[0].device == "cpu"


def test_what_is_beyond_the_limits_is_not_saved(tmp_path):
    net = L.MultiLayerNetwork([L.from_config(nested(OURS, "layer", 3))], input_shape=(None, 1))
    with pytest.raises(ValueError, match="may be nested 2 deep"):
        hotloop.save(tmp_path / "model", net)
