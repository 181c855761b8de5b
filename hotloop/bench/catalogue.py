"""The catalogue of benchmarks: each operation by its name on the command line, and all their cases."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from . import convolutions, drop_in, networks, operations, sequences
from .races import Race, is_installed

_PLAIN: tuple[Any, ...] = (
    operations.matmul, convolutions.conv, convolutions.transposed, convolutions.inference, sequences.packed,
    sequences.saturated, sequences.attention, sequences.selective_scan, operations.huber, operations.adam,
    operations.proximal, operations.pool, operations.batch_norm, operations.activation, operations.cross_entropy,
    operations.layer_norm, operations.rms_norm, operations.group_norm, operations.response_norm, operations.prelu,
    operations.lp_pool, operations.upsample, operations.dropout, operations.softmax, operations.embedding,
    operations.elementwise, operations.rowwise, networks.cnn, networks.residual, networks.tagger, networks.epoch,
    *drop_in.NEEDS,
)  # fmt: skip
OPERATIONS: dict[str, Any] = {build.__name__.replace("_", "-"): partial(build) for build in _PLAIN}
OPERATIONS |= {"own-cell" if cell == "own" else cell: partial(sequences.layer, cell) for cell in sequences.CELLS}
_HEADLINES = "matmul", "conv", "lstm", "gru", "attention", "selective-scan", "huber", "adam", "proximal", "cnn"


class Case(NamedTuple):
    operation: str
    name: str
    group: str
    build: Callable[..., Race]

    @property
    def missing(self) -> list[str]:
        """The packages that this case needs and that are not installed."""
        return [name for name in drop_in.NEEDS.get(OPERATIONS[self.operation].func, ()) if not is_installed(name)]


def _operation_of(build: Any) -> str:
    return next(n for n, op in OPERATIONS.items() if (op.func, op.args) == (build.func, build.args[: len(op.args)]))


CASES = [
    Case(_operation_of(build), name, group, build)
    for module in (convolutions, sequences, operations, networks, drop_in)
    for group, cases in module.GROUPS.items()
    for name, build in cases.items()
]


def chosen(operation: str | None, options: dict[str, Any]) -> list[Case]:
    """The cases to run: one for each main operation by default, an operation's listed ones, or one from `options`."""
    if operation is None:
        return [Case(name, "", name, OPERATIONS[name]) for name in _HEADLINES]
    if not options:
        return [case for case in CASES if operation in ("all", case.operation)]
    name = ", ".join(f"{key} {'x'.join(map(str, v)) if isinstance(v, tuple) else v}" for key, v in options.items())
    return [Case(operation, name, operation, partial(OPERATIONS[operation], **options))]
