"""Keeps this folder from hiding another package that is called `kernels`.

Python that starts in a clone looks there first, so `import kernels` finds this folder, which is meant to be imported as
`hotloop.kernels`. Hugging Face has a package of that name, without which transformers cannot import its models.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def import_hidden_package(name: str) -> bool:
    """Puts the package that the clone hides under `name` into `sys.modules`. Returns False if there is none."""
    clone = Path(__file__).resolve().parent.parent
    spec = importlib.machinery.PathFinder.find_spec(name, [path for path in sys.path if Path(path).resolve() != clone])
    if spec is None or spec.loader is None:  # a folder without __init__.py has no loader
        return False
    del sys.modules[__name__]
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return True
