"""The loop over epochs and batches, under `fit`, `evaluate` and `predict`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.kernels import checks
from hotloop.kernels.checks import Array, Tensor
from hotloop.layers import MultiLayerNetwork
from hotloop.optim import Optimizer

from .history import History
from .metrics import Metric, resolve
from .progress import Progress
from .step import apply_gradients, check_optimizer


def _examples(net: MultiLayerNetwork, x: Tensor, y: Tensor, owner: str = "") -> tuple[Array, Array]:
    """Inputs and labels, checked as a whole, so that a mistake in the last batch is found before the first."""
    x = net.check_input(x, owner + "x")
    if len(x) == 0:
        raise ValueError(f"{owner}x must have at least one example, got shape {x.shape}")
    return x, net.output_layer.check_labels(y, len(x), owner + "y")


def _batches(rows: int, batch_size: int, rng: np.random.Generator | None) -> Iterator[slice | Array]:
    order = None if rng is None else rng.permutation(rows)
    for start in range(0, rows, batch_size):
        yield slice(start, start + batch_size) if order is None else order[start : start + batch_size]


def _scored_pass(
    net: MultiLayerNetwork, opt: Optimizer | None, x: Array, y: Array, batches: Iterator[slice | Array],
    metrics: dict[str, Metric], progress: Progress | None,
) -> dict[str, float]:  # fmt: skip
    """The means of the loss and the metrics over all examples. With an optimiser, each batch is also trained on."""
    sums, seen, logs = dict.fromkeys(["loss", *metrics], 0.0), 0, {}
    for batch in batches:
        labels = y[batch]
        loss, predictions = net.score_and_output(x[batch], labels, backprop=opt is not None)
        if opt is not None:
            apply_gradients(net, opt, len(labels))
        seen += len(labels)
        sums["loss"] += loss * len(labels)
        for name, metric in metrics.items():
            sums[name] += metric(net, labels, predictions) * len(labels)
        logs = {name: total / seen for name, total in sums.items()}
        if progress is not None:
            progress.advance(logs)
    return logs


def model_iteration(
    net: MultiLayerNetwork,
    x: Tensor,
    y: Tensor | None = None,
    *,
    mode: str = "train",
    opt: Optimizer | None = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int | None = None,
    validation_data: Sequence[Tensor] | None = None,
    metrics: Sequence[str] | None = None,
    verbose: int = 1,
) -> Any:
    """Go over the data in the mode "train", "test" or "predict". Returns what `fit`, `evaluate` or `predict` does.

    All arguments are checked before the first batch. `opt`, `epochs`, `shuffle`, `seed` and `validation_data` apply to
    training only.
    """
    if not isinstance(net, MultiLayerNetwork):
        raise TypeError(f"net must be a MultiLayerNetwork, got {type(net).__name__}")
    checks.choice("mode", mode, ("train", "test", "predict"))
    batch_size, functions = checks.integer("batch_size", batch_size, 1), resolve(metrics)
    if verbose not in (0, 1, 2):
        raise ValueError(f"verbose must be 0, 1 or 2, got {verbose!r}")

    if mode == "predict":
        x = net.check_input(x)
        outputs = np.empty((len(x), *net.output_shape), net.dtype)
        with Progress("predict", -(-len(x) // batch_size), verbose) as progress:
            for batch in _batches(len(x), batch_size, None):
                outputs[batch] = net.output(x[batch])
                progress.advance({})
        return outputs

    opt = check_optimizer(net, opt) if mode == "train" else None
    x, y = _examples(net, x, y)
    steps = -(-len(x) // batch_size)
    if opt is None:
        with Progress("evaluate", steps, verbose) as progress:
            logs = _scored_pass(net, None, x, y, _batches(len(x), batch_size, None), functions, progress)
            progress.finish(logs)
        return logs

    epochs = checks.integer("epochs", epochs, 0)
    if not isinstance(shuffle, bool | np.bool_):
        raise TypeError(f"shuffle must be True or False, got {shuffle!r}")
    rng = np.random.default_rng(None if seed is None else checks.integer("seed", seed, 0)) if shuffle else None
    if validation_data is not None:
        if not isinstance(validation_data, tuple | list) or len(validation_data) != 2:
            raise TypeError(f"validation_data must be a pair (x, y), got {type(validation_data).__name__}")
        held_x, held_y = _examples(net, validation_data[0], validation_data[1], "validation_data's ")
    history = History()
    for epoch in range(epochs):
        with Progress(f"epoch {epoch + 1}/{epochs}", steps, verbose) as progress:
            logs = _scored_pass(net, opt, x, y, _batches(len(x), batch_size, rng), functions, progress)
            if validation_data is not None:
                held = _scored_pass(net, None, held_x, held_y, _batches(len(held_x), batch_size, None), functions, None)
                logs |= {f"val_{name}": value for name, value in held.items()}
            progress.finish(logs)
        history.record(epoch, logs)
        opt.epoch += 1
    return history


def fit(
    net: MultiLayerNetwork,
    opt: Optimizer,
    x: Tensor,
    y: Tensor,
    *,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int | None = None,
    validation_data: Sequence[Tensor] | None = None,
    metrics: Sequence[str] | None = None,
    verbose: int = 1,
) -> History:
    """Train for `epochs` passes over the data, each in a new order drawn from `seed` unless `shuffle` is off.

    An epoch's loss and metrics are means over its examples, each taken before its batch's update.
    """
    return model_iteration(
        net, x, y, mode="train", opt=opt, batch_size=batch_size, epochs=epochs, shuffle=shuffle, seed=seed,
        validation_data=validation_data, metrics=metrics, verbose=verbose,
    )  # fmt: skip


def evaluate(
    net: MultiLayerNetwork,
    x: Tensor,
    y: Tensor,
    *,
    batch_size: int = 32,
    metrics: Sequence[str] | None = None,
    verbose: int = 0,
) -> dict[str, float]:
    """The mean "loss" and metrics over the examples, in inference mode. They do not depend on `batch_size`."""
    return model_iteration(net, x, y, mode="test", batch_size=batch_size, metrics=metrics, verbose=verbose)


def predict(net: MultiLayerNetwork, x: Tensor, *, batch_size: int = 32, verbose: int = 0) -> Array:
    """The network's outputs for all examples, in inference mode."""
    return model_iteration(net, x, mode="predict", batch_size=batch_size, verbose=verbose)
