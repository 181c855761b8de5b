"""The update step and the training loop. See docs/training.md and docs/loop.md."""

from hotloop._pickling import publish

from .callbacks.base import Callback
from .callbacks.checkpoint import ModelCheckpoint
from .callbacks.csv_log import CSVLogger
from .callbacks.history import History
from .callbacks.learning_rate import LearningRateScheduler, ReduceLROnPlateau
from .callbacks.stopping import EarlyStopping, TerminateOnNaN
from .data.streams import OwnBatches
from .loop import evaluate, fit, model_iteration, predict
from .pretraining import pretrain
from .update import apply_gradients, train_on_batch

__all__ = [
    "CSVLogger", "Callback", "EarlyStopping", "History", "LearningRateScheduler", "ModelCheckpoint", "OwnBatches",
    "ReduceLROnPlateau", "TerminateOnNaN", "apply_gradients", "evaluate", "fit", "model_iteration", "predict",
    "pretrain", "train_on_batch",
]  # fmt: skip

publish(globals())
