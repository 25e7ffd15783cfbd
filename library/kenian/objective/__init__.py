"""Batches, their weights, and their reduction over micro-batches and ranks.

Probes, curvature and the trainer all take their loss from here.
"""

from kenian.objective.batches import (
    Arguments,
    Batch,
    collect_tensors,
    convert_to_pair,
    copy_batch,
    count_rows,
    map_tensors,
    take_rows,
)
from kenian.objective.errors import BatchError, UnsupportedModelError
from kenian.objective.loss import CountFn, Evaluation, LossFn, Objective, get_output_loss, run_model
from kenian.objective.models import draw_seed, get_trainable_parameters, isolate_model, unwrap_model
from kenian.objective.ranks import Ranks, WeightedSum

__all__ = [
    "Arguments",
    "Batch",
    "BatchError",
    "CountFn",
    "Evaluation",
    "LossFn",
    "Objective",
    "Ranks",
    "UnsupportedModelError",
    "WeightedSum",
    "collect_tensors",
    "convert_to_pair",
    "copy_batch",
    "count_rows",
    "draw_seed",
    "get_output_loss",
    "get_trainable_parameters",
    "isolate_model",
    "map_tensors",
    "run_model",
    "take_rows",
    "unwrap_model",
]
