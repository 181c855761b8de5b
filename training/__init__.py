"""The update step and the training loop. See docs/training.md and docs/loop.md."""

from .history import History
from .hooks import Callback
from .loop import evaluate, fit, model_iteration, predict
from .pretraining import pretrain
from .rates import LearningRateScheduler, ReduceLROnPlateau
from .step import train_on_batch
from .stopping import EarlyStopping, TerminateOnNaN
from .streams import OwnBatches
from .update import apply_gradients
from .writing import CSVLogger, ModelCheckpoint

__all__ = [
    "CSVLogger", "Callback", "EarlyStopping", "History", "LearningRateScheduler", "ModelCheckpoint", "OwnBatches",
    "ReduceLROnPlateau", "TerminateOnNaN", "apply_gradients", "evaluate", "fit", "model_iteration", "predict",
    "pretrain", "train_on_batch",
]  # fmt: skip
