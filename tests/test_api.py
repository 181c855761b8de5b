"""The public API is pinned in stored/api.txt. `python tests/test_api.py` rewrites that, to which one may only add."""

import importlib
import inspect
import re
from pathlib import Path

PINNED = Path(__file__).parent / "stored" / "api.txt"
PACKAGES = (
    "", ".bench", ".interop", ".interop.c", ".interop.dl4j", ".interop.jax", ".interop.torch", ".kernels",
    ".kernels.math", ".kernels.primitives", ".kernels.reference", ".layers", ".optim", ".optim.schedules", ".training",
)  # fmt: skip


def _signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = inspect.Signature([own.replace(annotation=own.empty) for own in parameters])
    return re.sub(r"<[^>]*>+", "...", str(bare))


def lines():
    seen = set()
    for package in (importlib.import_module(f"hotloop{end}") for end in PACKAGES):
        for name in sorted(package.__all__):
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path + _signature(value)
            for kind in value.__mro__ if inspect.isclass(value) else ():
                if kind.__module__.startswith("hotloop") and kind not in seen:
                    seen.add(kind)
                    for member, own in sorted(vars(kind).items()):
                        if not member.startswith("_"):
                            yield f"{path}.{member}{_signature(own) if inspect.isfunction(own) else ''}"


def test_the_public_api_is_as_pinned():
    assert list(lines()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
