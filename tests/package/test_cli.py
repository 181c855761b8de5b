import gzip
import os
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import hotloop
from hotloop._cli import main


def accuracy(output):
    return float(re.fullmatch(r"test accuracy (\d\.\d{3})", output.splitlines()[-1])[1])


@pytest.mark.slow
def test_the_demo_says_that_it_compiles_and_learns_the_digits(tmp_path):
    code = "import runpy, sys; sys.argv[1:] = ['demo']; runpy.run_module('hotloop', run_name='__main__')"
    output = run_python(code, env={"HOTLOOP_CACHE_DIR": tmp_path}).stdout
    assert "compiling" in output
    assert accuracy(output) >= 0.97


@pytest.mark.slow
@pytest.mark.skipif("HOTLOOP_FASHION_MNIST" not in os.environ, reason="HOTLOOP_FASHION_MNIST names no folder")
def test_one_epoch_of_fashion_mnist(capsys):
    assert main(["demo", "--data", os.environ["HOTLOOP_FASHION_MNIST"]]) == 0
    assert accuracy(capsys.readouterr().out) >= 0.88


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype(np.uint8).tobytes()
    )


@pytest.fixture
def folder(tmp_path):
    """Noise with a bright row whose number is the label. The training files are gzipped, and the test files plain."""
    rng = np.random.default_rng(0)
    for part, count, suffix, pack in ("train", 1500, ".gz", gzip.compress), ("t10k", 50, "", bytes):
        labels, images = rng.integers(3, size=count), rng.integers(100, size=(count, 5, 6))
        images[np.arange(count), labels] = 255
        (tmp_path / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(images)))
        (tmp_path / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels)))
    return tmp_path


def test_the_demo_reads_plain_and_gzipped_files(folder, capsys):
    assert main(["demo", "--data", str(folder), "--epochs", "3"]) == 0
    assert accuracy(capsys.readouterr().out) == 1


GZIPPED, PLAIN, LABELS = "train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        (LABELS, None, "is missing"),
        (GZIPPED, lambda data: data[:-50], "cannot be read"),
        (GZIPPED, lambda data: data[:-6] + b"\0\0" + data[-4:], "cannot be read"),
        (GZIPPED, lambda data: data[:10] + b"\xff" * 50 + data[60:], "cannot be read"),
        (PLAIN, lambda data: b"", "does not start like"),
        (PLAIN, lambda data: b"<html>Not Found</html>", "does not start like"),
        (PLAIN, lambda data: data[:-1], "promises 1500 bytes of data, and it has 1499"),
        (PLAIN, lambda data: data + b"x", "it has more"),
        (PLAIN, lambda data: data[:4] + b"\xff" * 12 + data[16:], "over 4 GiB"),
        (PLAIN, lambda data: idx(np.zeros((0, 5, 6))), "empty"),
        (PLAIN, lambda data: idx(np.zeros((50, 6, 6))), "unlike those for training"),
        (PLAIN, lambda data: idx(np.zeros((50, 3, 6))), "at least 4 pixels"),
        (LABELS, lambda data: idx(np.zeros(49)), "49 labels for the 50 images"),
    ],
)
def test_a_missing_or_damaged_file_is_named(name, damage, reason, folder, capsys):
    path = folder / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(damage(path.read_bytes()))
    assert main(["demo", "--data", str(folder)]) == 1
    assert re.fullmatch(rf"hotloop: {re.escape(str(path))} .*{reason}.*\n", capsys.readouterr().err)


def test_a_missing_folder_or_extra_is_named(tmp_path, capsys, monkeypatch):
    assert main(["demo", "--data", str(tmp_path / "absent")]) == 1
    assert "absent is not a folder" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["demo"]) == 1
    assert "'demo' extra" in capsys.readouterr().err


def test_info(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    hotloop.set_num_threads(3)
    assert main(["info"]) == 0
    lines = {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}
    assert list(lines) == ["hotloop", "CPU", "vector width", "threads", "cache folder", "GPU"]
    assert re.match("(128|256|512) bits", lines["vector width"])
    assert (lines["threads"][:2], Path(lines["cache folder"]), lines["GPU"]) == (
        "3 ",
        hotloop.get_cache_dir(),
        "none found",
    )
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Some GPU")
    (tmp_path / "nvidia-smi").chmod(0o755)
    main(["info"])
    assert "Some GPU" in capsys.readouterr().out
