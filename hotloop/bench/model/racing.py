"""Setting the contenders up, comparing their results with PyTorch's, and timing those that agree."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .. import timing
from .contenders import Contenders, Unfit
from .errors import brief
from .runners import Inference, Results, Training, in_pytorch
from .workload import Workload, cast, relative_error

# The relative errors that are allowed for an output, and for all gradients together. Rounding flips a few ReLUs and
# maxima, and each flip changes the gradients by far more than it changes the outputs.
_TOLERANCES = {"float64": (1e-6, 1e-6), "float32": (1e-3, 5e-2), "float16": (5e-3, 5e-2), "bfloat16": (2e-2, 5e-2)}
_SLACK = 3  # in 16 bits, a contender may also be this many times as far from float32 as PyTorch itself is


class Outcome(NamedTuple):
    name: str
    seconds: float | None = None  # the best of its calls
    first_seconds: float | None = None  # from the start of its set-up to its first result
    error: float | None = None  # the largest relative error among its outputs and its gradients
    failure: str | None = None  # why it was not timed


def _second_results(runner: Inference) -> Results:
    """A first call may change a model's state, so the reference makes one as the contenders do."""
    runner.first_call()
    return runner.results()


class _Reference:
    """Eager PyTorch's results, in float32 for a workload in 16 bits, and how far a contender's may be from them."""

    def __init__(self, work: Workload, tolerance: float | None) -> None:
        self._expected = eager = _second_results(in_pytorch(work, work.copy()))
        if work.is_narrow:
            model, widened = work.copy(torch.nn.Module.float), partial(cast, dtype=torch.float32)
            runner = Training(work, model, widened, False) if work.is_training else Inference(work, model, widened)
            self._expected = _second_results(runner)
        pairs = zip(_TOLERANCES[work.dtype_name], self._errors(eager), strict=True)
        usual = [max(least, _SLACK * error) if error < math.inf else least for least, error in pairs]
        self._limits = usual if tolerance is None else [tolerance] * 2

    def _errors(self, results: Results) -> tuple[float, float]:
        expected = self._expected
        if len(results.outputs) != len(expected.outputs):
            raise Unfit(f"it gives {len(results.outputs)} results, and PyTorch {len(expected.outputs)}")
        outputs = max(relative_error([y], [exact]) for y, exact in zip(results.outputs, expected.outputs, strict=True))
        return outputs, relative_error(results.gradients, expected.gradients)

    def check(self, results: Results) -> float:
        """The largest error of these results, which must be within the limits."""
        errors = self._errors(results)
        for what, error, limit in zip(Results._fields, errors, self._limits, strict=True):
            if error == math.inf:
                raise Unfit(f"its {what} have other shapes than PyTorch's, or are not finite")
            if error > limit:
                raise Unfit(f"its {what} differ from PyTorch's by {error:.1e}, and --tolerance is {limit:.1e}")
        return max(errors)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unfit) else brief(error)


def _best_times(runners: dict[str, Inference], seconds: float) -> tuple[dict[str, float], dict[str, str]]:
    """Each contender's best time, and the reasons of those that fail meanwhile."""
    failures: dict[str, str] = {}

    def step(name: str) -> None:
        try:
            if name not in failures:
                runners[name].step()
        except Exception as error:
            failures[name] = _reason(error)

    return timing.best_times({name: partial(step, name) for name in runners}, seconds * len(runners)), failures


def race(
    work: Workload, names: Sequence[str], tolerance: float | None, seconds: float, progress: Callable[[str], None]
) -> tuple[list[Outcome], dict[str, Inference]]:
    """Each contender's outcome, and the runners of those that were timed, each for about so many seconds."""
    progress("computing PyTorch's results")
    try:
        reference = _Reference(work, tolerance)
    except Exception as error:
        raise ValueError(f"the model fails in PyTorch itself: {_reason(error)}") from error
    outcomes: dict[str, Outcome] = {}
    runners: dict[str, Inference] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps files that are open
        contenders = Contenders(work, Path(folder))
        entries = [entry for name in names for entry in contenders.named(name)]
        for number, (name, set_up) in enumerate(entries, 1):
            progress(f"[{number}/{len(entries)}] {name}: setting up and compiling")
            start, first = time.perf_counter() + contenders.saved_seconds, None
            try:
                (runner := set_up()).first_call()
                first = time.perf_counter() + contenders.saved_seconds - start
                outcomes[name] = Outcome(name, None, first, reference.check(runner.results()))
                runners[name] = runner
                progress(f"      first result after {first:.1f} s")
            except Exception as error:
                outcomes[name] = Outcome(name, None, first, failure=_reason(error))
                progress(f"      left out: {_reason(error)}")
    progress(f"timing {', '.join(runners) or 'nothing'}")
    times, failures = _best_times(runners, seconds)
    for name, best in times.items():
        outcomes[name] = outcomes[name]._replace(seconds=None if name in failures else best, failure=failures.get(name))
    return [*outcomes.values()], {name: runner for name, runner in runners.items() if name not in failures}
