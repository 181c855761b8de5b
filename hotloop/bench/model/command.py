"""The options of `hotloop bench model`, and the order of its work."""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from hotloop.kernels.cpu.runtime import threads

from .. import limits
from ..races import is_installed, torch
from . import reports

HELP = "A PyTorch model of your own, on each of our routes and its peers, and then our time by node."
_CONTENDERS = *reports.PEERS, *reports.ROUTES


def _names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in _CONTENDERS]:
        raise argparse.ArgumentTypeError(f"needs names among {','.join(_CONTENDERS)}, got {unknown[0]!r}")
    return text.split(",")


def add_arguments(parser: argparse.ArgumentParser, shape: Callable[[str], Any], size: Callable[[str], int]) -> None:
    """`shape` and `size` parse the options of those kinds."""
    parser.description, add = HELP, parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or file.py:function")
    add("--shape", type=shape, action="append", default=[], help="of an input, such as 8,128; once for each input")
    add("--train", action="store_true", help="time a training step in place of inference")
    add("--dtype", choices=limits.DTYPES, default="float32", help="default: float32")
    add("--only", type=_names, action="extend", metavar="NAMES", help=f"some of {','.join(_CONTENDERS)}")
    add("--skip", type=_names, action="extend", metavar="NAMES", default=[], help="the contenders to leave out")
    add("--threads", type=size, help="for every contender (default: PyTorch's number)")
    add("--tolerance", type=float, help="the largest relative error of a result (default: by the dtype)")
    add("--rows", type=size, default=12, help="the most rows in a table of nodes (default: 12)")


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Silence the frameworks' warnings, and keep what they or the model print out of the results."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        logging.disable(logging.ERROR)
        stdout = os.dup(1)
        os.dup2(2, 1)  # for C++, as when PyTorch prints a graph that it cannot export
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
            logging.disable(logging.NOTSET)


def _measured(args: argparse.Namespace, names: list[str], seconds: float) -> dict[str, Any]:
    from . import files, hub, nodes, racing, workload

    count = args.threads or min(torch.get_num_threads(), threads.get_num_threads())
    threads.set_num_threads(count)
    torch.set_num_threads(count)
    torch.manual_seed(0)
    example = (files if files.is_meant(args.model) else hub).example(args.model, args.shape)
    work = workload.Workload(example, args.dtype, args.train)
    # The contenders share the model's code, so Dynamo counts each one's graphs as a recompilation.
    with torch.set_grad_enabled(args.train), torch._dynamo.config.patch(recompile_limit=64):
        outcomes, runners = racing.race(work, names, args.tolerance, seconds, _progress)
        times = {outcome.name: outcome.seconds or 0 for outcome in outcomes}
        profile = None
        if route := min(runners.keys() & {"backend", "frozen"}, key=times.__getitem__, default=None):
            _progress(f"timing the nodes of {route}")
            profile = {"route": route} | nodes.profile(runners[route], args.dtype, seconds)
    model = {"name": args.model, **work.facts()}
    return {"model": model, "results": reports.rated([outcome._asdict() for outcome in outcomes]), "profile": profile}


def run(args: argparse.Namespace, seconds: float, machine: Callable[[], Any], described: Callable[[Any], str]) -> None:
    """`machine` measures the machine's limits, and `described` puts those in words."""
    if not is_installed("torch"):
        raise ValueError("model needs torch, which `pip install 'hotloop[torch]'` brings")
    if args.tolerance is not None and not args.tolerance >= 0:
        raise ValueError(f"--tolerance must be at least 0, got {args.tolerance}")
    if args.threads and args.threads > threads.MOST_THREADS:
        raise ValueError(f"--threads must be at most {threads.MOST_THREADS}, got {args.threads}")
    if not (names := [name for name in _CONTENDERS if name in (args.only or _CONTENDERS) and name not in args.skip]):
        raise ValueError("--only and --skip leave no contender")
    _progress(f"loading {args.model}")
    with _without_chatter():
        measured = _measured(args, names, seconds)
    report = {"machine": machine(), **measured}
    heading = f"{reports.title(report['model'])}\n{described(report['machine'])}"
    print(json.dumps(report, indent=1) if args.json else f"{heading}\n\n{reports.tables(report, args.rows)}")
    if all(result["failure"] for result in report["results"]):
        raise ValueError("no contender could be timed")
    if args.chart:
        reports.chart(report, heading, args.rows, args.chart)
