"""`hotloop bench`. An operation's options are the parameters of the function that builds its race."""

import argparse
import contextlib
import ctypes
import importlib.metadata
import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any

from hotloop import _info
from hotloop.kernels.core.checks import Shape
from hotloop.kernels.cpu.jit import target
from hotloop.kernels.cpu.runtime import threads

from . import catalogue, limits, reports, timing
from .model import command as model
from .races import is_installed

_PEERS = "numpy", "torch", "jax", "onnxruntime", "openvino", "tensorflow"
# With these settings, the peers send no telemetry, ask the hub to convert no model, and fetch no kernels from it.
_PRIVATE = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "USE_HUB_KERNELS": "0",
}


def shape(text: str, least: int = 1) -> Shape:
    return tuple(size(part, least) for part in text.replace("x", ",").split(","))


def _padding(text: str) -> Shape | str:
    return text if text.isalpha() else shape(text, 0)


def size(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"needs whole numbers of at least {least}, got {text!r}")
    return int(text)


def _add_option(parser: Any, parameter: inspect.Parameter) -> None:
    name, kind, default = parameter.name, parameter.annotation, parameter.default
    parsers: dict[Any, Any] = {Shape: shape, Shape | None: shape, int: size, int | None: size, float: float}
    settings: dict[str, Any] = {"type": _padding if name.endswith("padding") else parsers.get(kind)}
    if kind is bool:
        settings = {"action": "store_true"}
    elif default is not None:
        settings["help"] = f"default: {','.join(map(str, default)) if isinstance(default, tuple) else default}"
    if name == "dtype":
        settings["choices"] = limits.DTYPES
    parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    for subparser in parser, common:  # before the operation, or after it
        subparser.add_argument("--json", action="store_true", help="print JSON in place of the table")
        subparser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a chart, as .svg, .png or .pdf")
        subparser.add_argument("--seconds", type=float, help="to spend on timing a case (default: 1)")
    operations = parser.add_subparsers(
        dest="operation", metavar="OP", help="without one, a case of each main operation"
    )
    operations.add_parser("all", parents=[common], help="The listed cases of every operation.")
    model.add_arguments(operations.add_parser("model", parents=[common], help=model.HELP), shape, size)
    for name, build in catalogue.OPERATIONS.items():
        text = inspect.getdoc(build.func) or ""
        about = f"{text} Without options for a shape, it runs the listed cases."
        subparser = operations.add_parser(name, parents=[common], help=text, description=about, allow_abbrev=False)
        for parameter in inspect.signature(build).parameters.values():
            _add_option(subparser, parameter)


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, so that page faults decide no race."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def _machine() -> dict[str, Any]:
    found = importlib.metadata.packages_distributions()
    versions = {name: importlib.metadata.version(found[name][0]) for name in _PEERS if name in found}
    limit = {"float32 FLOP/s": limits.peak_flops(), "B/s": limits.peak_bandwidth()}
    hardware = {"cpu": _info.cpu(), "vector_bits": target.VECTOR_BITS, "threads": threads.get_num_threads()}
    return hardware | {"limits": limit, "peers": versions}


def _described(machine: dict[str, Any]) -> str:
    flops, bandwidth = machine["limits"].values()
    return (
        f"{machine['cpu']}, {machine['vector_bits']} bits, {machine['threads']} threads: "
        f"{flops / 1e9:.0f} GFLOP/s in float32, {bandwidth / 1e9:.0f} GB/s\n"
        + ", ".join(f"{name} {version}" for name, version in machine["peers"].items())
    )


def _check_chart(path: Path) -> None:
    if not is_installed("matplotlib"):
        raise ValueError("--chart needs matplotlib, which `pip install 'hotloop[plot]'` brings")
    if path.suffix not in (".svg", ".png", ".pdf") or not os.access(path.parent, os.W_OK):
        raise ValueError(f"--chart must be a .svg, .png or .pdf file in a folder that can be written, got {path}")


def run(args: argparse.Namespace) -> None:
    if not 0 <= (seconds := 1.0 if args.seconds is None else args.seconds) <= 3600:
        raise ValueError(f"--seconds must be from 0 to 3600, got {seconds}")
    if args.chart:
        _check_chart(args.chart)
    keep_freed_memory()
    os.environ.update(_PRIVATE)
    if args.operation == "model":
        return model.run(args, seconds, _machine, _described)
    known = inspect.signature(catalogue.OPERATIONS.get(args.operation, lambda: None)).parameters
    cases = catalogue.chosen(args.operation, {name: value for name, value in vars(args).items() if name in known})
    if args.operation != "all" and cases[0].missing:
        raise ValueError(f"{args.operation} needs {' and '.join(cases[0].missing)}, which pip can install")
    machine, rows, shown = _machine(), [], sys.stderr if args.json else sys.stdout
    print(f"{_described(machine)}\n\n{reports.HEAD}", file=shown, flush=True)
    for case in [case for case in cases if not case.missing]:
        try:
            contenders, checked = (race := case.build()).checked()
        except (IndexError, RuntimeError, TypeError) as error:  # most often a peer's, for a shape that it does not take
            raise ValueError(f"{case.operation} cannot be raced with {case.name or 'its defaults'}: {error}") from error
        result = timing.rated(timing.best_times(contenders, seconds), race.flops, race.moved, race.dtype)
        rows.append(reports.row(case, result, checked))
        print(reports.line(rows[-1]), file=shown, flush=True)
    if args.json:
        print(json.dumps({"machine": machine, "results": rows}, indent=1))
    elif summary := reports.summary(rows):
        print(f"\n{summary}")
    if args.chart:
        reports.chart(rows, _described(machine), args.chart)
