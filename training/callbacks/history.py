"""What `fit` returns."""

from collections.abc import Sequence
from typing import Any, ClassVar

from hotloop._pickling import PrivateAttributes

from .base import Logs
from .monitoring import BuiltIn


class History(BuiltIn):
    """`history` maps each key of the epochs' logs to its values, and `epoch` has the epochs' numbers, from 0.

    An epoch without validation leaves no gap in the "val_" lists: `epochs_of` tells which epochs a key's values are of.
    """

    _private_attributes: ClassVar[PrivateAttributes] = {"_epochs": "epochs", "model": None, "optimizer": None}

    def __init__(self) -> None:
        self.epoch: list[int] = []
        self.history: dict[str, list[Any]] = {}
        self.params: dict[str, Any] = {}
        self._epochs: dict[str, list[int]] = {}

    def __repr__(self) -> str:
        return f"History(epoch={self.epoch}, history={self.history})"

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.epoch.append(epoch)
        for key, value in logs.items():
            self.history.setdefault(key, []).append(value)
            self._epochs.setdefault(key, []).append(epoch)

    def epochs_of(self, key: str) -> list[int]:
        return list(self._epochs[key])

    def plot(self, keys: Sequence[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each key, or for these, with its "val_" form. Epochs count from 1."""
        known = [key for key in self.history if not (key.startswith("val_") and key[4:] in self.history)]
        keys = known if keys is None else [keys] if isinstance(keys, str) else list(keys)
        if not keys or not set(keys) <= set(self.history):
            raise ValueError(f"keys must be some of those that were logged, which are {[*self.history]}; got {keys}")
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("History.plot needs matplotlib: pip install 'hotloop[plot]'") from error
        size = 4 * len(keys), 3
        figure, panels = pyplot.subplots(1, len(keys), figsize=size, squeeze=False, layout="constrained")
        for panel, key in zip(panels[0], keys, strict=True):
            for name in filter(self.history.__contains__, (key, f"val_{key}")):
                panel.plot([epoch + 1 for epoch in self._epochs[name]], self.history[name], ".-", label=name)
            panel.set(xlabel="epoch", title=key)
            panel.locator_params("x", integer=True)
            panel.legend()
        return figure
