"""The `hotloop` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import __version__, _datasets, _demo, _info, interop


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotloop", description="Deep-learning kernels written in Python with Numba.")
    parser.add_argument("--version", action="version", version=f"hotloop {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small convolutional network and print its test accuracy")
    demo.add_argument(
        "--data", type=Path, metavar="DIR", help="a folder of MNIST-format files (default: scikit-learn's digits)"
    )
    demo.add_argument("--epochs", type=_at_least(1), help="passes over the data (default: 12, or 1 with --data)")
    demo.add_argument("--seed", type=_at_least(0), default=0, help="of the weights and the shuffling (default: 0)")
    commands.add_parser("info", help="print the CPU, vector width, threads, cache folder and GPU")
    export = commands.add_parser("export", help="write libhotloop.so and hotloop.h, for C and other languages")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--cpu", metavar="NAME", help="LLVM's name for it, such as x86-64-v3 (default: this machine's)")
    export.add_argument("--dtype", choices=("float32", "float64"), help="only this one (default: both)")
    return parser


def _export(args: argparse.Namespace) -> None:
    print("compiling the kernels; the first time, this takes a few minutes", flush=True)
    try:
        interop.c.export(args.folder, args.cpu, [args.dtype] if args.dtype else ["float32", "float64"])
    except (OSError, ValueError, interop.c.ExportError) as error:
        raise SystemExit(f"hotloop: {error}") from None
    print(f"wrote {args.folder / 'libhotloop.so'} and {args.folder / 'hotloop.h'}")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "info":
            print(_info.report())
        elif args.command == "export":
            _export(args)
        elif args.data is None:
            _demo.run(_datasets.digits(), args.epochs or 12, args.seed)
        else:
            _demo.run(_datasets.mnist_folder(args.data), args.epochs or 1, args.seed)
    except _datasets.DataError as error:
        print(f"hotloop: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hotloop: interrupted", file=sys.stderr)
        return 130
    return 0
