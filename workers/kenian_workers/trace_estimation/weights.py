"""Read uploaded weights."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from kenian_workers.errors import InputError

_WRAPPER_PREFIXES = ("_orig_mod.", "module.", "_orig_mod.")  # DDP and compile, in either order


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, without DDP and compile name prefixes."""
    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise InputError(
            f"The weights are not a safetensors file ({error}). Save them with "
            "safetensors.torch.save_model(model, path); a file from torch.save is a pickle, "
            "which is never read."
        ) from error
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in weights):
            consume_prefix_in_state_dict_if_present(weights, prefix)
    for name, values in weights.items():
        if values.is_floating_point() and values.float().isnan().any():
            raise InputError(f"The weights contain NaN, first in {name!r}.")
    return weights
