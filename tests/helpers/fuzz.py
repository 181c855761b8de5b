"""Fuzzes a reader of files with atheris: `python tests/helpers/fuzz.py READER [libFuzzer options]`.

Any input must load, or be refused by an error that names the file. The corpus and the findings go to build/fuzz/READER.
To repeat a finding, give its file as the only option. test_fuzzed.py runs the same mutators without atheris.
"""

import contextlib
import copy
import gzip
import hashlib
import io
import json
import math
import multiprocessing
import os
import random
import re
import resource
import struct
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from dl4j_files import STEP, chain, dense, graph, loss, obj, output, stream, updater, utf

if __name__ == "__main__":
    import atheris

    importing = atheris.instrument_imports(include=["hotloop"], exclude=["hotloop.kernels"])
else:
    importing = contextlib.nullcontext()
with importing:
    import hotloop
    from hotloop import _datasets, optim
    from hotloop import layers as L
    from hotloop.interop import dl4j
    from hotloop.layers.core.config import custom_names

TESTS = Path(__file__).parents[1]
SIZES = [0, 1, 2, 3, 4, 7, 255, 2**16, 10**6, 2**28, 2**31 - 1, 2**32 - 1]
INTEGERS = [*SIZES, -1, -2, 10**12, 2**62, 2**63 - 1, -(2**63)]
ODD = [
    *INTEGERS, 2**64, 10**400, 0.5, 2.0, -0.0, 1e308, 5e-324, math.inf, math.nan, None, True, False, "", "x", "NaN",
    "\ud800", "cuda", "float16", "same", [], [0], [None], [[]], [1] * 70, {}, {"": {}}, {"items": [[{}, 1]]},
    {"object": "math.relu"}, {"updater_kind": "SGD"}, {"schedule": {"class": "Exponential", "value": 1, "gamma": 2}},
]  # fmt: skip
WIDTHS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "C64": 8, "I64": 8, "I32": 4, "U8": 1, "BOOL": 1}
DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "C64": "complex64", "I64": "int64", "I32": "int32"}
DTYPES |= {"U8": "uint8", "BOOL": "bool"}

# Mutators: each takes bytes or plain data, and a `random.Random`.


def raw(data, rng):
    """Half of the changes are near the start, where the headers are."""
    at, count = rng.randrange(min(len(data), rng.choice([120, len(data)])) + 1), rng.choice([1, 1, 2, 4, 8, 50])
    number = rng.choice(INTEGERS).to_bytes(8, "little", signed=True)[:count]
    new = rng.choice([rng.randbytes(count), number, number[::-1]])
    head, tail = data[:at], data[at:]
    return rng.choice([head, head + new + tail, head + tail[count:], *[head + new + tail[len(new) :]] * 5])


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(inner)


def nested(outer, key, depth):
    """`outer` with copies of itself at `key`."""
    value = outer[key]
    for _ in range(depth):
        value = outer | {key: value}
    return value


def changed_json(text, rng):
    root = [json.loads(text)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        spots = list(places(root))
        (owner, key), (donor, other) = rng.choice(spots), rng.choice(spots)
        value, how = owner[key], rng.randrange(10)
        if how < 2 and (numbers := [(o, k) for o, k in spots if type(o[k]) in (int, float)]):
            owner, key = rng.choice(numbers)
            owner[key] = rng.choice(INTEGERS)
        elif how == 2 and owner is not root:
            del owner[key]
        elif how == 3:
            owner[key] = copy.deepcopy(donor[other])
        elif how == 4 and isinstance(owner, dict):
            owner[str(other)] = copy.deepcopy(donor[other])
        elif how == 5 and isinstance(value, list) and len(spots) < 2000:
            owner[key] = json.loads(json.dumps(value * rng.choice([2, 3, 40])))
        elif how == 6 and isinstance(value, dict) and value and len(spots) < 2000:
            inner = rng.choice([k for k in value if isinstance(value[k], dict)] or list(value))
            owner[key] = json.loads(json.dumps(nested(value, inner, rng.choice([2, 3, 30, 100]))))
        else:
            owner[key] = copy.deepcopy(rng.choice(ODD))
    return json.dumps(root[0])


def split(data):
    """The header of a safetensors file, and the rest."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def joined(header, body):
    """With a right checksum, if it is a model that is whole enough to have one."""
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        digest = hashlib.sha256(header["__metadata__"]["hotloop"].encode())
        for name in sorted(set(header) - {"__metadata__"}):
            digest.update(json.dumps([name, DTYPES[header[name]["dtype"]], header[name]["shape"]]).encode())
            digest.update(body[slice(*header[name]["data_offsets"])])
        header["__metadata__"]["hotloop.sha256"] = digest.hexdigest()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def changed_safetensors(data, rng):
    (header, body), how = split(data), rng.randrange(10)
    if how == 0:
        header = json.loads(changed_json(json.dumps(header), rng))
    elif how == 1:  # another tensor, that is valid as such
        name, dtype = rng.choice([name for name in header if name != "__metadata__"]), rng.choice(list(WIDTHS))
        start, end = header[name]["data_offsets"]
        count = (end - start) // WIDTHS[dtype]
        shape = rng.choice([[count], [count, *[1] * 70], header[name]["shape"]])
        header[name] |= {"dtype": dtype, "shape": shape}
    elif how == 2:
        name = rng.choice(list(header)).rpartition(".")[0] + rng.choice(["", ".", ".x", "9.x", ".step"])
        header[name] = {"dtype": "F32", "shape": [0, *rng.choices(INTEGERS, k=2)], "data_offsets": [len(body)] * 2}
    else:
        metadata = header["__metadata__"]
        key = "hotloop" if "hotloop" in metadata else "hotloop.optim"
        metadata[key] = changed_json(metadata[key], rng)
    return joined(header, body)


def zipped(entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        for name, entry in entries.items():
            file.writestr(zipfile.ZipInfo(name), entry, method)
    return content.getvalue()


def changed_zip(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as file:
        entries = {name: file.read(name) for name in file.namelist()}
    name, how = rng.choice(list(entries)), rng.randrange(12)
    if how == 0:  # in one of the zip's own records
        at = rng.choice([found.start() for found in re.finditer(b"PK", data)])
        return data[:at] + raw(data[at : at + 48], rng) + data[at + 48 :]
    if how == 1:
        entries[rng.choice(["normalizer.bin", "updaterState.bin", "noParams.marker", "x"])] = entries.pop(name)
    elif how < 4:
        entries[name] = raw(entries[name], rng)
    else:
        entries["configuration.json"] = changed_json(entries["configuration.json"], rng)
    return zipped(entries, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))


def changed_array(data, rng):
    """Sizes, strides or the rank."""
    start = data.index(utf("LONG")) + 6
    for _ in range(rng.randint(1, 4)):
        at = start + 8 * rng.randrange(7)
        data = data[:at] + struct.pack(">q", rng.choice(INTEGERS)) + data[at + 8 :]
    return data


def idx(shape, body=None):
    header = struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)
    return header + (bytes(math.prod(shape)) if body is None else body)


def changed_idx(data, rng):
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    shape = [rng.choice([n, n, rng.choice(SIZES)]) for n in struct.unpack_from(f">{data[3]}I", data, 4)]
    honest = idx(shape) if math.prod(shape) < 10**4 else data
    data = rng.choice([raw(data, rng), idx(shape, data[4 + 4 * len(shape) :]), honest])
    at = rng.randrange(len(data) + 1)
    return rng.choice(
        [data, *(b"".join(gzip.compress(p, mtime=0) for p in ps) for ps in ([data], [data[:at], data[at:]]))]
    )


# Seeds: each function takes a path that it may write.


def saved_models(path):
    from layer_cases import CASES

    yield (TESTS / "stored" / "model-1.safetensors").read_bytes()
    kinds, seen = list(optim.optimizer.KINDS.values()), set()
    for number, case in enumerate(CASES.values()):
        unit, inputs = case.make(), {f"x{i}": shape for i, shape in enumerate(case.shapes)}
        with custom_names() as custom:
            form = re.sub(r"[\d.]+|: \"[a-z_]+\"", "", json.dumps(unit.config))
        if custom or form in seen:
            continue
        seen.add(form)
        read = list(inputs)[: 1 if isinstance(unit, L.DuplicateToTimeSeriesVertex) else None]
        net = L.ComputationGraph({"it": (unit, read)}, inputs=inputs, outputs="it", seed=0)
        hotloop.save(path, net, kinds[number % len(kinds)](net.parameters()) if net.parameters() else None)
        content = path.read_bytes()
        header, body = split(content)
        yield joined(json.loads(json.dumps(header, sort_keys=True)), body)  # safetensors' own order varies


def adam(**options):
    return optim.Adam([{"params": [optim.Parameter(np.ones(shape))]} for shape in ((2, 3), (4,))], **options)


def optimiser_states(path):
    s = optim.schedules
    for lr in 0.1, s.Ramp(s.Map({0: 0.1, 4: 0.3}), 5), s.Step(1, 2, 3), s.Poly(1, 2, 3), s.Exponential(1, 2):
        opt = adam(lr=lr)
        opt.state = {param: {"step": 1} for param in opt.parameters()}  # its arrays are made as it is saved
        opt.save(path)
        header, body = split(path.read_bytes())
        yield joined(header, body)


def dl4j_zip(config, count=0, entries=None):
    params = {"coefficients.bin": stream([np.ones(count)], "FLOAT")} if count else {"noParams.marker": b""}
    return zipped({"configuration.json": json.dumps(config)} | params | (entries or {}))


def normalizer(kind, body):
    return {"normalizer.bin": utf("NORMALIZER") + struct.pack(">i", 1) + utf(kind) + body}


def dl4j_zips(path):
    sys.path.append(str(TESTS / "interop"))
    from test_dl4j_classes import LAYERS, VERTICES

    for layer, *_ in LAYERS:
        path.write_bytes(dl4j_zip(config := chain(layer | {"iupdater": updater("Adam")}), 1))
        count = re.search(r"the (\d+) parameters", " ".join(read_dl4j(path)))
        yield dl4j_zip(config, int(count[1]) if count else 1)
    for vertex, shapes, _ in VERTICES:
        sources = "x" * (1 if "inputName" in vertex else len(shapes))
        yield dl4j_zip(graph(["x"], ["v"], v=(vertex | {k: "x" for k in vertex if "nputName" in k}, *sources)))
    settings = {
        "idropout": obj("dropout.Dropout", p=0.5),
        "weightNoise": obj("WeightNoise", distribution=obj("NormalDistribution", mean=0, std=1)),
        "constraints": [obj("MaxNormConstraint", maxNorm=1, params=["W"], dimensions=[1])],
        "regularization": [obj("WeightDecay", coeff=STEP)],
        "gradientNormalization": "ClipL2PerLayer",
        "iupdater": updater("Nesterovs") | {"learningRateSchedule": STEP},
    }
    weighted = loss("MSE", weights={"shape": [1, 2], "data": [1, 2]})
    config = chain(dense(**settings), output(updater="RMSPROP", lossFn=weighted), iterationCount=3, epochCount=1)
    for entries in (
        normalizer("STANDARDIZE", b"\0" + stream([[1, 2, 3]]) * 2),
        normalizer("MIN_MAX", struct.pack(">?dd", 0, 0, 1) + stream([[1, 2, 3]]) * 2),
        normalizer("IMAGE_MIN_MAX", struct.pack(">ddd", 0, 1, 255)),
    ):
        yield from [dl4j_zip(config, 20, entries | {"updaterState.bin": stream([np.ones(20)])})] * 3


def arrays(path):
    values = np.arange(6).reshape(1, 2, 3)
    yield from (stream(values), stream(values[0], "HALF", "LONG_SHAPE", "f"), stream(values[0, 0], "INT", "HEAP"))


def idx_files(path):
    for content in idx((3, 4, 5)), idx((3,)):
        yield from (content, gzip.compress(content, mtime=0))


# Readers: each gives the messages of its refusals, and raises if anything else goes wrong.


def refusal(read, path, kind=ValueError, named=None, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            read(path, **options)
    except kind as error:
        if str(named or path) not in str(error) or len(str(error)) > 1500:
            raise AssertionError("the message must name the file, and be short") from error
        return [str(error)]
    return []


def read_dl4j(path):
    found = refusal(dl4j.load_with_optimizer, path)
    for shape in ((3,), (3, 6), (3, 6, 4), (3, 4, 4, 5)) if found and "give input_shape" in found[0] else ():
        found += refusal(dl4j.load_with_optimizer, path, input_shape=shape)
    return found


def read_mnist(path):
    """As the labels if it starts like them, and else as the images, of both parts of a folder."""
    data = path.read_bytes()
    with contextlib.suppress(zlib.error):
        data = zlib.decompressobj(31).decompress(data, 4) if data.startswith(b"\x1f\x8b") else data
    files = {"images-idx3": idx((3, 4, 5)), "labels-idx1": idx((3,))}
    files["labels-idx1" if data[3:4] == b"\1" else "images-idx3"] = path.read_bytes()
    for part in "train", "t10k":
        for name, content in files.items():
            path.with_name(f"{part}-{name}-ubyte").write_bytes(content)
    return refusal(_datasets.mnist_folder, path.parent, _datasets.DataError, path.with_name("train-"))


class Reader(NamedTuple):
    read: Callable
    seeds: Callable
    change: Callable

    def mutated(self, data, rng, raw=raw):
        """By its structure, or now and then, and if little is left of that, as bytes."""
        if rng.random() < 0.85:
            with contextlib.suppress(*UNREADABLE):
                return self.change(data, rng)
        return raw(data, rng)


UNREADABLE = (
    ArithmeticError, AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError,
    struct.error, zipfile.BadZipFile, zlib.error,
)  # fmt: skip
READERS = {
    "model": Reader(lambda path: refusal(hotloop.load, path), saved_models, changed_safetensors),
    "optimizer": Reader(lambda path: refusal(adam().load, path), optimiser_states, changed_safetensors),
    "dl4j": Reader(read_dl4j, dl4j_zips, changed_zip),
    "array": Reader(lambda path: refusal(dl4j.read_array, path), arrays, changed_array),
    "mnist": Reader(read_mnist, idx_files, changed_idx),
}


def write_seeds(reader, corpus, path):
    for number, seed in enumerate(reader.seeds(path)):
        (corpus / f"seed-{number}").write_bytes(seed)


def main(name="", *options):
    if name not in READERS:
        sys.exit(f"{__doc__}\nREADER is one of {', '.join(READERS)}.")
    reader, folder = READERS[name], TESTS.parent / "build" / "fuzz" / name
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix="hotloop-fuzz-"), "input")
    maker = multiprocessing.get_context("fork").Process(target=write_seeds, args=(reader, corpus, path))
    maker.start()  # apart, since the tests' tables import PyTorch, which would fill the address space
    maker.join()
    if maker.exitcode:
        sys.exit("the seeds could not be made")
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    def run(data):
        path.write_bytes(data)
        reader.read(path)

    def mutate(data, most, seed):
        return reader.mutated(data, random.Random(seed), lambda data, _: atheris.Mutate(data, most))[:most]

    usual = ["-timeout=10", "-rss_limit_mb=1000", "-max_len=65536", f"-artifact_prefix={folder}{os.sep}"]
    inputs = [str(corpus)] if all(option.startswith("-") for option in options) else []
    atheris.Setup([sys.argv[0], *usual, *options, *inputs], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
