"""`model_iteration`, which checks all arguments and runs a pass, and `fit`, `evaluate` and `predict` on top of it."""

import atexit
import contextlib
import numbers
from collections.abc import Collection, Sequence
from typing import Any

from hotloop.kernels.core import checks
from hotloop.layers.core.batches import Given
from hotloop.layers.networks.network import Network, check_network
from hotloop.optim import Optimizer

from . import mpi
from .callbacks.base import Callback, Hooks
from .callbacks.checking import check_run, checked_callbacks
from .callbacks.history import History
from .callbacks.monitoring import RunFacts
from .callbacks.progress import Progress, checked_verbose
from .communicator import Communicator
from .data import sources, streams
from .data.columns import is_column
from .data.ordering import checked_shuffle
from .data.reader import Reader
from .data.sources import Table
from .data.streams import Source
from .epochs import TrainingPass, continues, undone_if_refused
from .interrupts import InterruptGuard
from .metrics import resolve
from .passes import PredictionPass, Run, ScoringPass
from .resume_state import first_epoch
from .running_sums import RunningSums
from .update import check_optimizer

atexit.register(mpi.abort_after_failure)
_BATCH_SIZE = 32


def _optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else checks.integer(name, value, least)


def _validation_epochs(frequency: Any, epochs: int) -> range | list[int]:
    """The epochs, counted from 1, that end with validation."""
    if isinstance(frequency, numbers.Integral):
        step = checks.integer("validation_freq", frequency, 1)
        return range(step, epochs + 1, step)
    if not isinstance(frequency, Collection) or isinstance(frequency, str):
        raise ValueError(f"validation_freq must be an integer or a collection of epochs, got {frequency!r}")
    return sorted({checks.integer("each of validation_freq", epoch, 1) for epoch in frequency})


def _validation_count(due: range | list[int], first: int, epochs: int) -> int:
    """How many epochs after `first` end with validation. A range may be too long to go through."""
    if isinstance(due, range):
        return epochs // due.step - first // due.step
    return sum(first < epoch <= epochs for epoch in due)


def _validation_source(
    reader: Reader, communicator: Communicator, source: Source, batch_size: int, data: Any, split: float,
    steps: int | None, masks: Given,
) -> Source | None:  # fmt: skip
    """The batches for validation, if any: those of `data`, or else the last rows of `source`, which gives them up."""
    if data is None:
        unused = {"mask": masks.mask, "label_mask": masks.label_mask, "steps": None if split else steps}
        if given := [name for name, value in unused.items() if value is not None]:
            raise ValueError(f"validation_{given[0]} needs validation_data, got none")
        return source.split(split) if split and isinstance(source, Table) else None
    if isinstance(data, tuple | list) and (
        isinstance(data, tuple) or not sources.is_stream(reader, data, data) or any(map(is_column, data))
    ):
        if len(data) not in (2, 3):
            raise ValueError(f"validation_data must be (x, y) or (x, y, sample_weight), got {len(data)} entries")
        x, y, weights = (*data, None)[:3]
        return Table(reader, masks._replace(x=x, y=y, sample_weight=weights), batch_size, communicator)
    if not sources.is_stream(reader, data):
        raise TypeError(f"validation_data must be (x, y) or an iterable of batches, got {type(data).__name__}")
    return streams.open_source(reader, masks._replace(x=data), batch_size, communicator)


def _check_repeats(name: str, source: Source | None, argument: str, steps: int | None, times: int) -> None:
    """Refuse an iterator that would have to be read to its end more than once."""
    if isinstance(source, streams.Stream) and source.is_iterator and steps is None and times > 1:
        raise ValueError(
            f"{name} must be read {times} times, got an iterator, which can be read once: give {argument}, or an "
            "iterable such as a list or a DataLoader"
        )


def _shared_options(opt: Optimizer) -> list[Any]:
    """The optimiser's options that all ranks must agree on. The rates are taken from rank 0 instead."""
    return [
        {name: value for name, value in opt._options(group).items() if name != "lr"}
        | {"shapes": [param.data.shape for param in group["params"]]}
        for group in opt.param_groups
    ]


def model_iteration(
    net: Network,
    x: Any,
    y: Any = None,
    *,
    mode: str = "train",
    opt: Optimizer | None = None,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    initial_epoch: int | str | None = None,
    steps_per_epoch: int | None = None,
    steps: int | None = None,
    shuffle: bool | str = True,
    seed: int | None = None,
    validation_data: Any = None,
    validation_mask: Any = None,
    validation_label_mask: Any = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    validation_freq: int | Collection[int] = 1,
    metrics: Any = None,
    weighted_metrics: Any = None,
    callbacks: Sequence[Callback] | None = None,
    verbose: int = 1,
    comm: Any = None,
) -> Any:
    """Go over the data in the mode "train", "test" or "predict". Returns what `fit`, `evaluate` or `predict` does.

    docs/loop.md describes the arguments. All are checked before the first step. `steps` is `steps_per_epoch`.
    """
    communicator, guard = mpi.communicator_for(comm), InterruptGuard()
    with communicator.checking_arguments():
        if check_network(net).device != "cpu" and comm is not None:
            raise ValueError(f"comm needs a network on the CPU, got one with device={net.device!r}")
        training = checks.choice("mode", mode, ("train", "test", "predict")) == "train"
        if steps is not None and steps_per_epoch is not None:
            raise ValueError(f"steps and steps_per_epoch are one argument, got both {steps} and {steps_per_epoch}")
        argument = "steps_per_epoch" if training else "steps"
        steps = _optional_count(argument, steps_per_epoch if steps is None else steps)
        size, verbose = _optional_count("batch_size", batch_size) or _BATCH_SIZE, checked_verbose(verbose)
        callback_list, split = checked_callbacks(callbacks), checks.number("validation_split", validation_split, 0, 1)
        opt, epochs = check_optimizer(net, opt) if training else None, checks.integer("epochs", epochs, 0)
        if not (isinstance(initial_epoch, str) and initial_epoch == "auto"):
            initial_epoch = _optional_count("initial_epoch", initial_epoch, 0)
        shuffle, seed = checked_shuffle(shuffle), _optional_count("seed", seed, 0)
        due = _validation_epochs(validation_freq, epochs)
        validation_steps = _optional_count("validation_steps", validation_steps)
        metric_list = [] if mode == "predict" else resolve(net, metrics, weighted_metrics)
        running_sums = None if mode == "predict" else RunningSums(net, metric_list)

        reader = Reader(net, running_sums is not None, class_weight, metrics=metric_list, fitting=training)
        given = Given(x, y, mask, label_mask, sample_weight)
        source = streams.open_source(
            reader, given, size, communicator, batch_size=batch_size, validation_split=split or None
        )
        validation_source = None
        if training:
            masks = Given(None, None, validation_mask, validation_label_mask)
            reader = reader.for_validation()
            validation_source = _validation_source(
                reader, communicator, source, size, validation_data, split, validation_steps, masks
            )
            first = initial_epoch if isinstance(initial_epoch, int) else 0
            _check_repeats("x", source, argument, steps, epochs - first)
            validations = _validation_count(due, first, epochs)
            _check_repeats("validation_data", validation_source, "validation_steps", validation_steps, validations)

        validates, keys = validation_source is not None, [] if running_sums is None else running_sums.keys
        keys = keys + [f"val_{key}" for key in keys if validates]
        params = {
            "batch_size": size if isinstance(source, Table) else None, "epochs": epochs, "steps": steps or source.steps,
            "samples": source.samples, "verbose": verbose, "do_validation": validates, "metrics": keys,
        }  # fmt: skip
        history = next((c for c in callback_list if type(c) is History and not c.epoch), None) or History()
        progress = Progress(mode, verbose, dict if running_sums is None else running_sums.logs)
        callback_list = [c for c in callback_list if c is not history] + [history] * training
        shown = [progress] * (verbose > 0 and communicator.rank == 0)
        hooks = Hooks(callback_list + shown, net, opt, communicator.rank, params)
        if opt is not None and running_sums is not None:
            modes = dict.fromkeys(running_sums.keys, "min") | {metric.key: metric.mode for metric in metric_list}
            first = first_epoch(net._resume_state, opt.iteration, initial_epoch)
            check_run(callback_list, keys, RunFacts(modes, first, continues(net, opt, initial_epoch)))

    communicator.check_same(
        **{name: params[name] for name in ("batch_size", "epochs", "steps", "samples", "metrics")},
        mode=mode, initial_epoch=initial_epoch, shuffle=shuffle, validation_freq=due, validation_steps=validation_steps,
        validation_data=validation_source and validation_source.samples,
        net=(net.dtype, [slot.spec.shape for slot in net._slots.values()]),
        opt=opt and (type(opt).__name__, _shared_options(opt)), class_weight=class_weight,
        columns=source.reader.learnt | net._known_columns,
    )  # fmt: skip
    run, was_stopping = Run(net, communicator, guard, hooks), net.stop_training
    with communicator.running(), guard, contextlib.closing(progress):
        communicator.synchronise(net, opt)
        if opt is not None and running_sums is not None:
            validation = None
            if validation_source is not None:
                validation_sums = RunningSums(net, metric_list)
                validation = ScoringPass(run, validation_source, validation_steps, "validation_steps", validation_sums)
            options = epochs, initial_epoch, shuffle, communicator.broadcast(seed), validation, due
            try:
                with undone_if_refused(net, opt):
                    net.history, net.stop_training = history, False
                    TrainingPass(run, source, steps, argument, running_sums, opt, *options).train()
            finally:
                history.model = history.optimizer = None
            return history
        try:
            net.stop_training = False
            if running_sums is None:
                return PredictionPass(run, source, steps, argument).result()
            return ScoringPass(run, source, steps, argument, running_sums).result()
        finally:
            net.stop_training = was_stopping  # this may be a call from a callback of `fit`


def fit(
    net: Network,
    opt: Optimizer,
    x: Any,
    y: Any = None,
    *,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    initial_epoch: int | str | None = None,
    steps_per_epoch: int | None = None,
    shuffle: bool | str = True,
    seed: int | None = None,
    validation_data: Any = None,
    validation_mask: Any = None,
    validation_label_mask: Any = None,
    validation_split: float = 0.0,
    validation_steps: int | None = None,
    validation_freq: int | Collection[int] = 1,
    metrics: Any = None,
    weighted_metrics: Any = None,
    callbacks: Sequence[Callback] | None = None,
    verbose: int = 1,
    comm: Any = None,
) -> History:
    """Train from `initial_epoch` up to `epochs`, on arrays and tables or on an iterable of batches.

    An epoch's loss and metrics are means over its examples, each taken before its batch's update.
    """
    return model_iteration(**locals(), mode="train")


def evaluate(
    net: Network,
    x: Any,
    y: Any = None,
    *,
    mask: Any = None,
    label_mask: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    metrics: Any = None,
    weighted_metrics: Any = None,
    callbacks: Sequence[Callback] | None = None,
    verbose: int = 0,
    comm: Any = None,
) -> dict[str, float]:
    """The mean "loss" and metrics over the examples, in inference mode."""
    return model_iteration(**locals(), mode="test")


def predict(
    net: Network,
    x: Any,
    *,
    mask: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    callbacks: Sequence[Callback] | None = None,
    verbose: int = 0,
    comm: Any = None,
) -> Any:
    """The network's outputs for all examples, in inference mode."""
    return model_iteration(**locals(), mode="predict")
