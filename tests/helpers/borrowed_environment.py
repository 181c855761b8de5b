"""Makes a virtual environment that has the packages of the running one, but not hotloop.

`python tests/helpers/borrowed_environment.py FOLDER` takes a moment, since the packages are linked, not installed
again. Give pip there `--no-deps`: to replace a linked package would be to change the lender's.
"""

import sys
import sysconfig
import venv
from pathlib import Path


def create(folder):
    """Replaces what `folder` holds, and returns the new environment's Python."""
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "hotloop" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return Path(folder, "bin", "python")


if __name__ == "__main__":
    create(sys.argv[1])
