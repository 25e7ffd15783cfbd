"""The trainer: one loop that drives a single model, a pack or a group of ranks."""

from kenian_workers.training.trainer import run_training, train_model

__all__ = ["run_training", "train_model"]
