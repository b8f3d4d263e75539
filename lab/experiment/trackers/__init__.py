"""Sends live metrics to the trackers that a spec names. Importing this registers them, but not their libraries."""

from lab.experiment.trackers import mlflow, tensorboard, wandb
from lab.experiment.trackers.delivery import tracking

__all__ = ["mlflow", "tensorboard", "tracking", "wandb"]
