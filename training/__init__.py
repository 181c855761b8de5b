"""The update step and the training loop. See docs/training.md."""

from .history import History
from .loop import evaluate, fit, model_iteration, predict
from .step import apply_gradients, train_on_batch

__all__ = ["History", "apply_gradients", "evaluate", "fit", "model_iteration", "predict", "train_on_batch"]
