"""Replacing a file whole or not at all, and clearing what killed writers of that file have left.

A writer works in a hidden folder beside the file, because safetensors makes temporary files of its own there. It holds
a lock in that folder, which the system releases when the process dies. So a folder whose lock is free is abandoned.
Only the writer makes that lock's file: were it made anew, two processes could each hold a lock of the same name.
"""

import contextlib
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_LOCK, _SUFFIX = "lock", ".tmp"


def _prefix(target: Path) -> str:
    """How the names of this file's work folders start. The file's own name may be too long to be part of them."""
    return f".hotloop-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"


def _remove_if_abandoned(folder: Path) -> None:
    """Remove a work folder. This raises an OSError if its writer is alive, or if there are no locks to tell by."""
    files = [*folder.iterdir()]
    if not (folder / _LOCK).exists():  # then its writer has yet to start, or is done with the files that were there
        for file in files:
            file.unlink()
        folder.rmdir()  # refused if the writer has made its lock in the meantime
    elif sys.platform == "win32":
        (folder / _LOCK).unlink()  # Windows refuses while the file is open
        shutil.rmtree(folder)
    else:
        with (folder / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def _clear_abandoned(target: Path) -> None:
    prefix = _prefix(target)
    with contextlib.suppress(PermissionError):  # a folder that may be written but not listed
        for name in os.listdir(target.parent):
            if name.startswith(prefix) and name.endswith(_SUFFIX):
                with contextlib.suppress(OSError):
                    _remove_if_abandoned(target.with_name(name))


@contextlib.contextmanager
def _work_folder(target: Path) -> Iterator[Path]:
    """A new, locked folder. Another writer may clear it in the moment before it is locked; then a second is made."""
    while True:
        folder = target.with_name(f"{_prefix(target)}{uuid.uuid4().hex}{_SUFFIX}")
        folder.mkdir()
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                lock = stack.enter_context((folder / _LOCK).open("ab"))
            except FileNotFoundError:
                continue
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # on a file system without locks, nobody clears the folder either
                    fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / _LOCK).exists():
                yield folder
                return


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives the path of a file to write, which then takes the place of `path`, with the old file's permissions.

    The new file is on the disk before it gets its name. What killed writers have left is cleared first, to make room.
    """
    target = Path(os.path.realpath(path))
    if target.is_char_device() or target.is_block_device() or target.is_fifo() or target.is_socket():
        raise OSError(None, "it is not a regular file")
    _clear_abandoned(target)
    with _work_folder(target) as folder:
        partial = folder / "partial"
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
