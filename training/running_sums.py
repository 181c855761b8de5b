"""The running sums of a pass over the data, and the logs that follow from them."""

import operator

from hotloop.layers.networks.network import Network, Scores

from .metrics import Metric, Outputs


class RunningSums:
    """The sums of a pass so far, as one list, so that those of batches and of ranks can simply be added.

    The list has the penalty, each output layer's losses, and each metric's sum and divisor.
    """

    def __init__(self, net: Network, metrics: list[Metric]) -> None:
        names = net._output_names()
        self._formats, self._metrics, self._metrics_at = net._formats, metrics, 1 + len(names)
        self._losses = [f"{name}_loss" for name in names] if len(names) > 1 else []
        self.keys = ["loss", *self._losses, *(metric.key for metric in metrics)]
        self.zeros = [0.0] * (self._metrics_at + 2 * len(metrics))
        self.reset()

    def reset(self) -> None:
        self.rows, self.sums = 0, self.zeros

    def of_batch(self, scores: Scores | None, rows: int) -> list[float]:
        """The list of sums for one batch, or for this rank's shard of it. An empty shard has no `scores`."""
        if scores is None:
            return self.zeros
        sums, outputs = [scores.penalty * rows, *scores.totals], dict[int, Outputs]()
        for _, output, measure, weighted in self._metrics:
            target, logits = scores.targets[output], scores.results[output].logits
            if output not in outputs and logits is not None:
                outputs[output] = Outputs(target.scorer, logits, target.labels(logits.shape), self._formats)
            sums += measure(outputs[output], target.weights if weighted else target.mask)
        return sums

    @staticmethod
    def of_both_chunks(earlier: list[float], later: list[float]) -> list[float]:
        """The sums of a batch from those of two chunks of truncated BPTT. The penalty counts once."""
        return [later[0], *map(operator.add, earlier[1:], later[1:])]

    def add(self, sums: list[float], rows: int) -> None:
        self.rows, self.sums = self.rows + rows, list(map(operator.add, self.sums, sums))

    def logs(self, sums: list[float] | None = None, rows: int = 0) -> dict[str, float]:
        """The means so far; or, with a batch's `sums` and `rows`, that batch's losses and the metrics so far."""
        sums, rows, at = sums or self.sums, rows or self.rows, self._metrics_at
        if not rows:
            return {}
        logs = {"loss": sum(sums[:at]) / rows}
        for key, total in zip(self._losses, sums[1:at], strict=False):
            logs[key] = total / rows
        for metric, total, count in zip(self._metrics, self.sums[at::2], self.sums[at + 1 :: 2], strict=True):
            logs[metric.key] = total / count if count else 0.0
        return logs
