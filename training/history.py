"""What `fit` returns."""

import dataclasses


@dataclasses.dataclass
class History:
    """`history` maps "loss", each metric and their "val_" forms to one value for each entry of `epoch`."""

    epoch: list[int] = dataclasses.field(default_factory=list)
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def record(self, epoch: int, logs: dict[str, float]) -> None:
        self.epoch.append(epoch)
        for key, value in logs.items():
            self.history.setdefault(key, []).append(value)
