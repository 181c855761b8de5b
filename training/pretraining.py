"""Layerwise pretraining."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from hotloop._options import check_type
from hotloop.kernels.core import checks
from hotloop.layers.core.batches import Given
from hotloop.layers.networks.network import Network, check_network
from hotloop.optim import Optimizer

from . import interrupts
from .callbacks.base import Hooks, Logs
from .callbacks.history import History
from .callbacks.progress import Progress, checked_verbose
from .communicator import Communicator
from .data import ordering
from .data.reader import Reader
from .data.sources import Shard, Table
from .epochs import order_key
from .passes import Pass, Run
from .update import check_optimizer, update


@dataclasses.dataclass
class _PretrainingPass(Pass):
    """The epochs of one autoencoder, which is node `index` of the network."""

    opt: Optimizer
    index: int
    mode = "train"
    _total, _rows = 0.0, 0

    def _step(self, shard: Shard) -> float:
        assert shard.batch is not None
        scores = self.run.net._pretrain(shard.batch, self.index)
        self.run.guard.stage = interrupts.IN_UPDATE
        update(self.run.net, self.opt, shard.rows)
        self.source.reader.remember_columns()
        loss = scores.score
        self._total, self._rows = self._total + loss * shard.rows, self._rows + shard.rows
        return loss

    def _logs(self, result: float, rows: int) -> Logs:
        return {"loss": result}

    def means(self) -> Logs:
        return {"loss": self._total / self._rows}

    def epoch(self, epoch: int, shuffle: bool | str, seed: int | None) -> None:
        self._total, self._rows = 0.0, 0
        self.run.hooks.fire("epoch_begin", epoch, {})
        self.source.start(shuffle, order_key(self.run.net, self.opt, seed))
        self.batches()
        self.opt.epoch += 1
        self.run.hooks.fire("epoch_end", epoch, self.means())


def _chosen(net: Network, opt: Optimizer, layers: Sequence[Any] | None) -> list[int]:
    """The nodes of the autoencoders that are to be trained."""
    check_type("layers", layers, tuple | list | None, "a list of indices or names")
    available = net._pretrainable()
    chosen = available if layers is None else [net._index(layer) for layer in layers]
    if not chosen or not set(chosen) <= set(available):
        names = [net._topology.nodes[index].name for index in available]
        raise ValueError(f"layers must be some of the network's autoencoders, which are {names}; got {layers}")
    for index in chosen:
        check_optimizer(net._topology.nodes[index].vertex, opt)
    return chosen


def pretrain(
    net: Network,
    opt: Optimizer,
    x: Any,
    *,
    layers: Sequence[Any] | None = None,
    batch_size: int = 32,
    epochs: int = 1,
    shuffle: bool | str = True,
    seed: int | None = None,
    verbose: int = 1,
) -> dict[str, History]:
    """Train each `AutoEncoder` and `VariationalAutoencoder` in turn on its own objective, for `epochs` passes over x.

    `layers` chooses some of them, by index or name. Returns a history for each, by the prefix of its keys.
    """
    check_optimizer(check_network(net), opt)
    verbose, shuffle = checked_verbose(verbose), ordering.checked_shuffle(shuffle)
    epochs = checks.integer("epochs", epochs, 0)
    batch_size = checks.integer("batch_size", batch_size, 1)
    source = Table(Reader(net, False, fitting=True), Given(x), batch_size, Communicator())
    if not source.samples:
        raise ValueError("x must have at least one example, got none")
    seed, histories = None if seed is None else checks.integer("seed", seed, 0), {}
    net.stop_training = False
    for index in _chosen(net, opt, layers):
        in_order = ordering.batches(range(source.samples), source.batch_size)
        net._check_reconstructible(map(source.take, in_order), index, source.reader.learnt)
        name, params = net._topology.nodes[index].name, {"epochs": epochs, "steps": source.steps}
        histories[name], progress = History(), Progress("train", verbose, title=f"layer {name}, ")
        hooks = Hooks([histories[name], *[progress] * (verbose > 0)], None, None, 0, params)
        with interrupts.InterruptGuard() as guard, contextlib.closing(progress):
            pretraining = _PretrainingPass(Run(net, Communicator(), guard, hooks), source, None, "", opt, index)
            progress.means = pretraining.means
            for epoch in range(epochs):
                pretraining.epoch(epoch, shuffle, seed)
    return histories
