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


def _members(kind):
    """The public members that the class itself defines.

    When PyTorch first makes an optimiser of a class, it puts a wrapper of the inherited `step` into that class.
    """
    for name, member in sorted(vars(kind).items()):
        wraps_inherited = hasattr(member, "__wrapped__") and member.__wrapped__ is getattr(
            super(kind, kind), name, None
        )
        if not name.startswith("_") and not wraps_inherited:
            yield name, member


def lines():
    seen = set()
    for package in (importlib.import_module(f"hotloop{end}") for end in PACKAGES):
        for name in sorted(package.__all__):
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path + _signature(value)
            for kind in value.__mro__ if inspect.isclass(value) else ():
                if kind.__module__.startswith("hotloop") and kind not in seen:
                    seen.add(kind)
                    for member_name, member in _members(kind):
                        yield f"{path}.{member_name}{_signature(member) if inspect.isfunction(member) else ''}"


def test_the_public_api_is_as_pinned():
    assert list(lines()) == PINNED.read_text().splitlines()


def test_making_an_optimiser_for_pytorch_adds_no_member():
    import torch

    from hotloop.interop.torch import Adam

    Adam([torch.zeros(1, requires_grad=True)])
    assert "step" in vars(Adam)
    assert "step" not in dict(_members(Adam))


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
