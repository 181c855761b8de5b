"""The `hotloop` command."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hotloop.kernels.core.checks import REAL_NAMES

from . import __version__, _datasets, _demo, _info, _warmup, interop
from .bench import command as bench


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotloop", description="Deep-learning kernels written in Python with Numba.")
    parser.add_argument("--version", action="version", version=f"hotloop {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small convolutional network and print its test accuracy")
    demo.add_argument(
        "--data", type=Path, metavar="DIR", help="a folder of MNIST-format files (default: scikit-learn's digits)"
    )
    demo.add_argument("--epochs", type=bench.size, help="passes over the data (default: 12, or 1 with --data)")
    demo.add_argument(
        "--seed", type=partial(bench.size, least=0), default=0, help="of the weights and the shuffling (default: 0)"
    )
    commands.add_parser("info", help="print the CPU, vector width, threads, cache folder and GPU")
    export = commands.add_parser("export", help="write libhotloop.so and hotloop.h, for C and other languages")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--cpu", metavar="NAME", help="LLVM's name for it, such as x86-64-v3 (default: this machine's)")
    warmup = commands.add_parser("warmup", help="compile the kernels now and fill the cache, as for an image")
    for command in export, warmup:
        command.add_argument("--dtype", choices=REAL_NAMES, help="only this one (default: both)")
    bench.add_arguments(commands.add_parser("bench", help="race the kernels against the peers that are installed"))
    return parser


def _run(args: argparse.Namespace) -> None:
    dtypes = [args.dtype] if getattr(args, "dtype", None) else REAL_NAMES
    if args.command == "info":
        print(_info.report())
    elif args.command == "bench":
        bench.run(args)
    elif args.command == "warmup":
        _warmup.run(dtypes)
    elif args.command == "export":
        print("compiling the kernels; the first time, this takes a few minutes", flush=True)
        interop.c.export(args.folder, args.cpu, dtypes)
        print(f"wrote {args.folder / 'libhotloop.so'} and {args.folder / 'hotloop.h'}")
    elif args.data is None:
        _demo.run(_datasets.digits(), args.epochs or 12, args.seed)
    else:
        _demo.run(_datasets.mnist_folder(args.data), args.epochs or 1, args.seed)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        _run(args)
    except (MemoryError, OSError, ValueError, _datasets.DataError, interop.c.ExportError) as error:
        print(f"hotloop: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hotloop: interrupted", file=sys.stderr)
        return 130
    return 0
