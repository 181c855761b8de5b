"""The disk cache of machine code.

An entry's name is a hash of everything that the code depends on: the sources of its module and of all modules that this
imports, the compiler's version, and the target. So an edit to a helper is noticed, which Numba's cache misses, and
recompiles only the code that can reach it. An entry is written atomically and carries a checksum; if it is absent,
damaged or unwritable, the code is compiled again. Beyond `MOST_BYTES`, the least recently used are removed.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import importlib.util
import os
import re
import uuid
from collections.abc import Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

MOST_BYTES = 256 << 20
_BLOCK_BYTES = 4096  # the least that a file takes on disk
# Entries, and the partial files that killed writers leave. Other files in the folder are not ours to remove.
_OUR_FILES = re.compile(r"(hotloop|cuda)_.+-[0-9a-f]{24}\.(bin|[0-9a-f]{32}\.tmp)")
_IMPORT = re.compile(rb"\n *from ([\w.]+) import (\([^)]*|.*)")  # parsing the modules would slow every start
_KERNELS = __name__.rsplit(".", 2)[0]
_folder: Path | None = None


def _sources_in(folder: Traversable, package: str) -> Iterator[tuple[str, bytes]]:
    for child in folder.iterdir():
        stem, suffix = os.path.splitext(child.name)
        if not stem.isidentifier() or stem == "__pycache__":
            continue
        if suffix == ".py":
            yield f"{package}.{stem}", child.read_bytes()
        elif child.is_dir():
            yield from _sources_in(child, f"{package}.{stem}")


# Each module's source is read now: a file that is edited later is not the one that this process imported.
_SOURCES = dict(_sources_in(importlib.resources.files(_KERNELS), _KERNELS))


@functools.cache
def _imports(module: str) -> set[str]:
    found = set()
    for source, names in _IMPORT.findall(_SOURCES[module]):
        source = importlib.util.resolve_name(source.decode(), module.rpartition(".")[0])
        for name in re.findall(r"(?:^|[(,])\s*(\w+)", names.decode()):
            candidates = f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__"
            found.update([candidate for candidate in candidates if candidate in _SOURCES][:1])
    return found


def dependencies(module: str) -> list[str]:
    """The module, and those under `hotloop.kernels` that it imports, directly or through others."""
    found = [module]
    for known in found:
        found += _imports(known).difference(found)
    return sorted(found)


@functools.cache
def _digest(module: str) -> bytes:
    return hashlib.sha256(_SOURCES[module]).digest()


def covers(module: str) -> bool:
    """Whether this module's code can be stored. That of a user's module cannot, nor that of one without a source."""
    return module in _SOURCES


def entry(name: str, module: str, *facts: object) -> str:
    """The name of the entry for code compiled from `module`. `facts` are whatever else that code depends on."""
    sources = b"".join(map(_digest, dependencies(module)))
    return f"{name}-{hashlib.sha256(sources + repr(facts).encode()).hexdigest()[:24]}"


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


def _path(entry: str) -> Path:
    return get_cache_dir() / f"{entry}.bin"


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def has(entry: str) -> bool:
    return os.path.exists(_path(entry))


def read(entry: str) -> bytes | None:
    """The entry's content, or None if it is absent or damaged."""
    path = _path(entry)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    checksum, content = stored[:32], stored[32:]
    return content if checksum == _checksum(path, content) else None


def write(entry: str, content: bytes) -> None:
    """Store `content` if the folder allows it."""
    path = _path(entry)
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
    """Trim the cache. Other processes may be removing or reading the same files; a reader then compiles again."""
    files, total = [], 0
    for name in filter(_OUR_FILES.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):
            status = os.stat(os.path.join(folder, name))
            files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    for _, size, name in sorted(files, reverse=True):
        if (total := total + size) > MOST_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(folder / name)
