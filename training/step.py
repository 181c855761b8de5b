"""Training on one batch."""

from typing import Any

from hotloop.layers.core.batches import Batch, Given
from hotloop.layers.networks.frames import KnownColumns
from hotloop.layers.networks.network import Network, check_network
from hotloop.optim import Optimizer

from . import interrupts
from .update import check_optimizer, update


def passes(net: Network, batch: Batch) -> list[tuple[Batch, dict[str, Any]]]:
    """The data and the options of each pass that a batch needs: one, or with truncated BPTT one for each chunk."""
    if net.tbptt_length is None:
        return [(batch, {})]
    carried: dict[str, Any] = {"states": {}, "back": net.tbptt_back_length}
    return [(chunk, carried) for chunk in net._chunks(batch)]


def train_on_batch(
    net: Network, opt: Optimizer, x: Any, y: Any = None, *, mask: Any = None, label_mask: Any = None,
    sample_weight: Any = None,
) -> float:  # fmt: skip
    """Compute the gradients of a batch and apply them. Returns its score before the update.

    With truncated BPTT that is the sum of the chunks' losses, and the last one's penalties.
    """
    check_optimizer(check_network(net), opt)
    new_columns: KnownColumns = {}
    batch, loss, penalty = net._batch(Given(x, y, mask, label_mask, sample_weight), new_columns), 0.0, 0.0
    with interrupts.InterruptGuard() as guard:
        guard.stage = interrupts.IN_PASS
        for chunk, carried in passes(net, batch):
            net._clock = opt.iteration, opt.epoch
            scores = net._evaluate(chunk, True, **carried)
            guard.stage = interrupts.IN_UPDATE
            update(net, opt, batch.rows)
            net._remember_columns(new_columns)
            loss, penalty = loss + scores.loss, scores.penalty
    return loss + penalty
