"""One update of a network's parameters."""

import itertools

from hotloop.kernels import checks, layout
from hotloop.kernels.checks import Tensor
from hotloop.layers import MultiLayerNetwork, Trainable
from hotloop.optim import Optimizer


def check_optimizer(net: Trainable, opt: Optimizer | None) -> Optimizer:
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt must be an optim.Optimizer, got {type(opt).__name__}")
    if set(net.parameters()).isdisjoint(opt.parameters()):
        raise ValueError("opt must have been made from net.parameters(), but it holds none of them")
    opt.check_options()
    return opt


def apply_gradients(net: Trainable, opt: Optimizer, batch_size: int) -> None:
    """Turn the summed gradients of a batch into one update.

    Divides them in place by `batch_size` where `updater_divide_by_minibatch` says so, steps the optimiser, and moves
    the batch-norm statistics.
    """
    batch_size = checks.integer("batch_size", batch_size, 1)
    check_optimizer(net, opt)
    params, gradients = net.params(), net.gradients_view()
    kinds = [
        (net.updater_divide_by_minibatch(key), spec.statistic, spec.size) for key, spec in net.param_specs().items()
    ]
    statistics, start = [], 0
    for (divide, statistic), neighbours in itertools.groupby(kinds, key=lambda kind: kind[:2]):
        part = slice(start, start + sum(size for _, _, size in neighbours))
        if divide:
            layout.combine(gradients[part], 1 / batch_size, None, 0, out=gradients[part])
        if statistic:
            statistics.append(part)
        start = part.stop
    opt.step()
    for part in statistics:
        layout.combine(params[part], 1, gradients[part], -1, out=params[part])
        gradients[part] = 0  # spent: only a new backward pass moves them again


def train_on_batch(net: MultiLayerNetwork, opt: Optimizer, x: Tensor, y: Tensor) -> float:
    """Compute the gradients of a batch and apply them. Returns its mean loss before the update."""
    check_optimizer(net, opt)
    loss = net.compute_gradient_and_score(x, y)
    apply_gradients(net, opt, len(x))
    return loss
