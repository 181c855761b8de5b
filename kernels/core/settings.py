"""The switch for a GPU's tensor cores."""

from . import checks

_allowed = False


def set_allow_tf32(allowed: bool) -> None:
    """Whether a GPU's float32 products may round their factors to 11 bits, to use the tensor cores. It starts off."""
    global _allowed
    _allowed = checks.flag("allowed", allowed)


def get_allow_tf32() -> bool:
    return _allowed
