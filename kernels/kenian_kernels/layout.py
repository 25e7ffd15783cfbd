"""The tensors of an update, and the columns of the tables that every back end reads.

`gpu/update.cu` holds the same tables as structs, field for field.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]

STATE_DTYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}
"""Maps each supported parameter dtype to the dtype of its state and its arithmetic."""

CLIP_EPS = 1e-6
"""Added to the gradient's norm before dividing by it, as `clip_grad_norm_` does."""

UNSTAGED_MESSAGE = "the update was not staged: call stage_step() before each execution or replay"


def is_capturing() -> bool:
    """Return whether the current CUDA stream is capturing a graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Slot(NamedTuple):
    """A parameter and its state. With several replicas, the first dimension indexes them."""

    param: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    slice_avg: Tensor | None = None
    group: int = 0


def create_state_buffer(param: Tensor) -> Tensor:
    """Return zeros with the shape and strides of `param`, and its dtype from `STATE_DTYPES`.

    Raises:
        TypeError: If `param` is not a real floating-point tensor.
    """
    if param.dtype not in STATE_DTYPES:
        raise TypeError(f"parameters must be real floating-point tensors, not {param.dtype}")
    return torch.zeros_like(param, dtype=STATE_DTYPES[param.dtype])


class Setting(IntEnum):
    """Columns of `settings[group, replica]`. The last two are read from group 0; 0 means off."""

    LR = 0
    BETA1 = 1
    BETA2 = 2
    EPS = 3
    WEIGHT_DECAY = 4
    CAP = 5
    MAX_GRAD_NORM = 6


class Statistic(IntEnum):
    """Columns of `statistics[replica]`. The first `SUM_COUNT` are sums over all parameters."""

    BASE = 0  # |Δ0|₂²
    BASE_D = 1  # |Δ0|_D²
    CORRECTION_D = 2  # |κ̂/D|_D², over the groups with lr > 0
    SLICE = 3  # |κ̂|₂²
    SCALE = 4  # s
    CLIP = 5  # the factor on the gradient


SUM_COUNT = 4


class Coefficient(IntEnum):
    """Columns of `coefficients[tensor, replica]`: the settings as the inner loops use them."""

    STEP_SIZE = 0  # lr / (1 - β1^t)
    GRAD_WEIGHT = 1  # 1 - β1
    BETA2 = 2
    SQUARE_WEIGHT = 3  # 1 - β2
    UNBIAS = 4  # 1 / sqrt(1 - β2^t)
    EPS = 5
    DECAY = 6  # 1 - lr · weight_decay
    CAP = 7
    MAX_GRAD_NORM = 8


class Chunk(IntEnum):
    """Columns of `chunks[chunk]`: a range of elements within one replica of one tensor."""

    TENSOR = 0
    START = 1
    LENGTH = 2
    REPLICA_STRIDE = 3


class Address(IntEnum):
    """Columns of `addresses[tensor]`."""

    PARAM = 0
    EXP_AVG = 1
    EXP_AVG_SQ = 2
    SLICE_AVG = 3
    GRAD = 4


class Stage(IntEnum):
    """The stages of an update. `CHOOSE_*` run once per replica, the others once per chunk."""

    SUM_GRADIENTS = 0
    CHOOSE_CLIP = 1
    UPDATE_MOMENTS = 2
    CHOOSE_SCALE = 3
    APPLY_STEP = 4
