"""The base class of callbacks, and calling a list of them."""

from collections.abc import Callable, Sequence
from typing import Any

Logs = dict[str, Any]


class Callback:
    """The base class of callbacks. Override any of its hooks.

    All callbacks get the same `logs`, so a key that one adds reaches the later ones. Before its first hook, a callback
    is given `model`, `optimizer`, `params` and its MPI `rank`. To end training, set `self.model.stop_training`.
    """

    model: Any = None
    optimizer: Any = None
    params: dict[str, Any]
    rank = 0

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        """`params["metrics"]` lists the keys of an epoch's logs. To refuse a run before it starts, raise here."""
        self.params = params

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint is to keep, for training to go on as if unbroken: plain data, and arrays as values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. It is called after `on_train_begin`, when a run is resumed."""

    def on_train_begin(self, logs: Logs) -> None: ...
    def on_train_end(self, logs: Logs) -> None: ...
    def on_epoch_begin(self, epoch: int, logs: Logs) -> None: ...
    def on_epoch_end(self, epoch: int, logs: Logs) -> None: ...
    def on_batch_begin(self, batch: int, logs: Logs) -> None: ...
    def on_batch_end(self, batch: int, logs: Logs) -> None: ...

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: Logs) -> None: ...
    def on_test_end(self, logs: Logs) -> None: ...
    def on_test_batch_begin(self, batch: int, logs: Logs) -> None: ...
    def on_test_batch_end(self, batch: int, logs: Logs) -> None: ...
    def on_predict_begin(self, logs: Logs) -> None: ...
    def on_predict_end(self, logs: Logs) -> None: ...
    def on_predict_batch_begin(self, batch: int, logs: Logs) -> None: ...
    def on_predict_batch_end(self, batch: int, logs: Logs) -> None: ...


def overrides(callback: Callback, hook: str) -> bool:
    """Whether a callback defines this hook, under its name or under the short name of a training batch's hook."""
    short_name = hook.replace("train_batch", "batch")
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name) for name in (hook, short_name)
    )


class Hooks(dict[str, list[Callable[..., None]]]):
    """The callbacks of a run. For an event such as "epoch_end", it lists the hooks that they have overridden."""

    def __init__(self, callbacks: Sequence[Callback], net: Any, opt: Any, rank: int, params: dict[str, Any]) -> None:
        self.callbacks = callbacks
        for callback in callbacks:
            callback.optimizer, callback.rank = opt, rank
            callback.set_model(net)
            callback.set_params(params)

    def __missing__(self, event: str) -> list[Callable[..., None]]:
        hook = f"on_{event}"
        return self.setdefault(event, [getattr(c, hook) for c in self.callbacks if overrides(c, hook)])

    def fire(self, event: str, *args: Any) -> None:
        for hook in self[event]:
            hook(*args)
