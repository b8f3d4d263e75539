"""Sends live metrics to the trackers that a spec names. Importing this registers them, but not their libraries."""

from lab.track import mlflow, tensorboard, wandb
from lab.track.delivery import tracking

__all__ = ["mlflow", "tensorboard", "tracking", "wandb"]
