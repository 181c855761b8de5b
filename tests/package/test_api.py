"""The public API is pinned in tests/stored/api.txt, which may only gain names. Run this file to rewrite it."""

import importlib
import inspect
import re
from pathlib import Path

PINNED = Path(__file__).parents[1] / "stored" / "api.txt"
PACKAGES = (
    "", ".bench", ".interop", ".interop.c", ".interop.dl4j", ".interop.jax", ".interop.torch", ".kernels",
    ".kernels.math", ".kernels.primitives", ".kernels.reference", ".layers", ".layers.activations",
    ".layers.constraints", ".layers.distributions", ".layers.initializers", ".layers.noise", ".layers.preprocessors",
    ".layers.tape", ".optim", ".optim.schedules", ".training",
)  # fmt: skip


def _signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return re.sub(r"<[^>]*>+", "...", str(bare))


def _members(kind):
    """The public members that our own classes give to a class, whichever of its bases defines them."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hotloop")]
    for name in sorted({name for base in ours for name in vars(base) if not name.startswith("_")}):
        yield name, inspect.getattr_static(kind, name)


def lines():
    for package in (importlib.import_module(f"hotloop{end}") for end in PACKAGES):
        for name in sorted(package.__all__):
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path + _signature(value)
            for member_name, member in _members(value) if inspect.isclass(value) else ():
                yield f"{path}.{member_name}{_signature(member) if inspect.isfunction(member) else ''}"


def test_the_public_api_is_as_pinned():
    assert list(lines()) == PINNED.read_text().splitlines()


def test_making_an_optimiser_for_pytorch_changes_no_member():
    """When PyTorch first makes an optimiser of a class, it puts a wrapper of the inherited `step` into that class."""
    import torch

    from hotloop.interop.torch import Adam

    Adam([torch.zeros(1, requires_grad=True)])
    assert "step" in vars(Adam)
    assert list(lines()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(lines()) + "\n")
