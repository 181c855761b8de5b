"""The zip file of `ModelSerializer`. No entry is unpacked before its size has been checked."""

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator

from hotloop.kernels.core.checks import Array
from hotloop.optim import files

from .arrays import Stream
from .entries import Entry

_MOST_TEXT_BYTES = 64 << 20
_ALWAYS_READ = 100_000  # the values that a configuration or a normaliser may have, however small the file is
_HEAD_BYTES = 4096  # an upper bound for the header of an array


@contextlib.contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise ValueError(f"it is damaged or no zip: {str(error) or 'it ends early'}") from None


class Archive:
    """An open model file of `size` bytes, which limits how far its entries may grow."""

    def __init__(self, file: zipfile.ZipFile, size: int) -> None:
        self._file, self._size = file, size
        self.most_values = min(max(size, _ALWAYS_READ), files.MOST_VALUES)  # that may become Python objects

    def __contains__(self, name: str) -> bool:
        return name in self._file.namelist()

    def _checked_info(self, name: str) -> zipfile.ZipInfo:
        if name not in self:
            raise ValueError(f"it has no {name}")
        info = self._file.getinfo(name)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 1:
            raise ValueError(f"{name} must be stored or deflated, and not encrypted")
        if not 0 <= info.header_offset <= self._size - info.compress_size:
            raise ValueError(f"it is damaged: {name} does not lie within the file")
        return info

    def read(self, name: str, most: int = _MOST_TEXT_BYTES) -> bytes:
        info, most = self._checked_info(name), min(most, files.most_unpacked(self._size))
        if info.file_size > most:
            raise ValueError(f"{name} can have at most {most} bytes in this file, but declares {info.file_size}")
        with _unzipping(), self._file.open(info) as entry:
            return entry.read(info.file_size + 1)

    def configuration(self) -> Entry:
        content = self.read("configuration.json")
        try:
            return Entry(files.from_json(content.decode("utf-8-sig"), self.most_values))
        except ValueError as error:
            raise ValueError(f"configuration.json is malformed: {error}") from None

    def buffer_mode(self, name: str) -> str:
        """The word with which an array's entry starts, or an empty string if there is none: `vector` reports that."""
        with contextlib.suppress(ValueError), _unzipping(), self._file.open(self._checked_info(name)) as entry:
            return Stream(entry.read(_HEAD_BYTES)).text()
        return ""

    def vector(self, name: str, most: int) -> Array:
        """The flat array of reals in an entry. An entry that is too large for about `most` of them is refused."""
        content = self.read(name, 8 * most + _HEAD_BYTES)
        try:
            values = Stream(content).array()
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        if values.dtype.kind != "f":
            raise ValueError(f"{name} must hold reals, got {values.dtype}")
        return values.ravel()


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """Open a model file. Any error inside the `with` block is reported as a fault of that file."""
    with open(os.fspath(path), "rb") as file, files.blamed(path):
        with _unzipping():
            zipped = zipfile.ZipFile(file)
        with zipped:
            yield Archive(zipped, os.fstat(file.fileno()).st_size)
