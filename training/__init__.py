"""The update step and the training loop. See docs/training.md and docs/loop.md."""

from .callbacks import (
    CSVLogger,
    EarlyStopping,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TerminateOnNaN,
)
from .history import History
from .hooks import Callback
from .loop import evaluate, fit, model_iteration, predict
from .pretraining import pretrain
from .sources import OwnBatches
from .step import train_on_batch
from .update import apply_gradients

__all__ = [
    "CSVLogger", "Callback", "EarlyStopping", "History", "LearningRateScheduler", "ModelCheckpoint", "OwnBatches",
    "ReduceLROnPlateau", "TerminateOnNaN", "apply_gradients", "evaluate", "fit", "model_iteration", "predict",
    "pretrain", "train_on_batch",
]  # fmt: skip
