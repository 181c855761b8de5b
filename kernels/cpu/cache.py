"""The disk cache of machine code.

An entry's name is a hash of everything that the code follows from: all sources of this package, the versions of Numba
and LLVM, and the compile target. So an edit to any helper is noticed, which Numba's own cache misses. An entry is
written whole or not at all and carries a checksum; if it is absent, damaged or unwritable, the code is compiled again.
When the entries exceed `MOST_BYTES`, those that have gone unused for longest are removed.
"""

import contextlib
import hashlib
import importlib.resources
import os
import re
import uuid
from pathlib import Path

import llvmlite
import numba

from . import target

MOST_BYTES = 256 << 20
_BLOCK_BYTES = 4096  # the least that a file takes on disk
# Entries, and the partial files that killed writers leave. Other files in the folder are not ours to remove.
_OUR_FILES = re.compile(r"(hotloop|cuda)_.+-[0-9a-f]{24}\.(bin|[0-9a-f]{32}\.tmp)")
_folder: Path | None = None


def fingerprint(package: str, *facts: object) -> str:
    """Of a back end's sources, and of the formulas that both compile. Empty if there are no sources."""
    digest, folder = hashlib.sha256(repr(facts).encode()), importlib.resources.files(package.rpartition(".")[0])
    files = [*importlib.resources.files(package).iterdir()]  # also inside a zip
    files += [file for file in folder.iterdir() if file.name.startswith("activation_formulas.")]
    sources = [file for file in files if file.name.endswith((".py", ".pyc")) and file.is_file()]
    for file in sorted(sources, key=lambda file: file.name):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:24] if sources else ""


# Taken now: a file that is edited later is not the one that this process imported. Without sources there is no cache.
_TARGET = target.TRIPLE, target.NAME, target.FEATURES, target.VECTOR_BITS
_FINGERPRINT = fingerprint(__package__, numba.__version__, llvmlite.__version__, *_TARGET)


def get_cache_dir() -> Path:
    """The folder of compiled kernels: the one that was set, `HOTLOOP_CACHE_DIR`, or `hotloop` in the user's cache."""
    if _folder is not None:
        return _folder
    if chosen := os.environ.get("HOTLOOP_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(parent, "hotloop")


def set_cache_dir(path: str | os.PathLike[str] | None) -> None:
    """Keep compiled kernels in `path` from now on; None restores the default. Code in that folder gets executed."""
    global _folder
    if not (path is None or isinstance(path, str | os.PathLike)):
        raise TypeError(f"path must be a string, a path or None, got {type(path).__name__}")
    _folder = None if path is None else Path(os.path.expanduser(path)).absolute()


def _entry(name: str) -> Path:
    return get_cache_dir() / f"{name}-{_FINGERPRINT}.bin"


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def has(name: str) -> bool:
    return os.path.exists(_entry(name))


def read(name: str) -> bytes | None:
    """What was written for `name`, if it is there and whole."""
    path = _entry(name)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    checksum, content = stored[:32], stored[32:]
    return content if checksum == _checksum(path, content) else None


def write(name: str, content: bytes) -> None:
    """Store `content` if the folder allows it."""
    if not _FINGERPRINT:
        return
    path = _entry(name)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(path, content) + content)
        partial.replace(path)
        _remove_least_recently_used(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _remove_least_recently_used(folder: Path) -> None:
    """Other processes may be removing the same files, or reading them: a reader that finds none compiles again."""
    files, total = [], 0
    for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            status = os.stat(os.path.join(folder, name))
            files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    for _, size, name in sorted(files, reverse=True):
        if (total := total + size) > MOST_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(folder / name)
