"""The demo's data: scikit-learn's digits, or a folder in the MNIST format."""

import gzip
import math
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hotloop.kernels.core.checks import Array
from hotloop.optim.files import most_unpacked

LARGEST_FILE = 1 << 32  # bytes, unpacked
SMALLEST_SIDE, LARGEST_SIDE = 4, 256  # the demo's network halves an image twice, and then grows with its area
_CHUNK = 1 << 20


class DataError(Exception):
    """The data cannot be loaded. The message tells the user why."""


class Dataset(NamedTuple):
    name: str
    train_images: Array  # (N, 1, H, W), float32, from 0 to 1
    train_labels: Array
    test_images: Array
    test_labels: Array


def _scaled(images: Array, brightest: int) -> Array:
    return np.divide(images[:, None], brightest, dtype=np.float32)


def digits() -> Dataset:
    """The 8 x 8 digits of the UCI repository (Alpaydin and Kaynak), with a fixed fifth held out."""
    try:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
    except ImportError:
        raise DataError("the demo needs scikit-learn (hotloop's 'demo' extra), or --data DIR") from None
    data = load_digits()
    parts = train_test_split(_scaled(data.images, 16), data.target, test_size=0.2, stratify=data.target, random_state=0)
    return Dataset("scikit-learn's digits", parts[0], parts[2], parts[1], parts[3])


def read_idx(path: Path, rank: int) -> Array:
    """An IDX file of unsigned bytes with `rank` axes, gzipped or plain whatever its name."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * rank)
            if len(header) < 4 + 4 * rank or header[:4] != bytes([0, 0, 8, rank]):
                raise DataError(f"{path} is damaged: it does not start like an IDX file of bytes with {rank} axes")
            shape = struct.unpack(f">{rank}I", header[4:])
            size, content = math.prod(shape), bytearray()
            if not 0 < size <= LARGEST_FILE:
                raise DataError(f"{path} is damaged: its header gives the shape {shape}, which is empty or over 4 GiB")
            if size > most_unpacked(stored := os.fstat(raw.fileno()).st_size):
                raise DataError(f"{path} is damaged: its header promises {size} bytes, too many for a file of {stored}")
            while len(content) <= size and (chunk := file.read(_CHUNK)):  # in pieces: the header may lie
                content += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(content) != size:
        found = len(content) if len(content) < size else "more"
        raise DataError(f"{path} is damaged: its header promises {size} bytes of data, and it has {found}")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _find(folder: Path, stem: str, rank: int) -> Path:
    usual = f"{stem}-idx{rank}-ubyte"
    for name in usual, f"{stem}.idx{rank}-ubyte":  # some unpackers give the second
        for path in folder / name, folder / f"{name}.gz":
            if path.is_file():
                return path
    raise DataError(f"{folder / usual} is missing, and so is {usual}.gz")


def mnist_folder(folder: Path) -> Dataset:
    """The four files {train,t10k}-{images-idx3,labels-idx1}-ubyte, each with or without .gz."""
    arrays: list[Array] = []
    try:
        if not folder.is_dir():
            raise DataError(f"{folder} is not a folder")
        pairs = [(_find(folder, f"{part}-images", 3), _find(folder, f"{part}-labels", 1)) for part in ("train", "t10k")]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}") from None
    for image_file, label_file in pairs:
        try:
            images, labels = _scaled(read_idx(image_file, 3), 255), read_idx(label_file, 1)
        except MemoryError:
            raise DataError(f"{image_file} and its labels need more memory than there is") from None
        size = " x ".join(map(str, images.shape[2:]))
        if len(labels) != len(images):
            raise DataError(f"{label_file} has {len(labels)} labels for the {len(images)} images of {image_file.name}")
        if min(images.shape[2:]) < SMALLEST_SIDE:
            raise DataError(f"{image_file} has images of {size}; the demo needs at least {SMALLEST_SIDE} pixels a side")
        if max(images.shape[2:]) > LARGEST_SIDE:
            raise DataError(f"{image_file} has images of {size}; the demo takes at most {LARGEST_SIDE} pixels a side")
        if arrays and images.shape[1:] != arrays[0].shape[1:]:
            raise DataError(f"{image_file} has images of {size}, unlike those for training")
        arrays += images, labels
    return Dataset(str(folder), *arrays)
