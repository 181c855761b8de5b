"""The `hotloop` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import __version__, _datasets, _demo, _info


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
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "info":
            print(_info.report())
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
