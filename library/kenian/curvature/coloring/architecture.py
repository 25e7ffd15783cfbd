"""The graph of a model's layers and attention heads."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from kenian.curvature.coloring.greedy import Coloring, color_graph
from kenian.curvature.result import get_layer_name

_HEAD_COUNT_ATTRIBUTES = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_OUTPUT_PROJECTIONS = {"out", "out_proj", "o_proj", "c_proj", "proj", "out_lin", "output", "wo"}


def color_architecture(model: nn.Module, distance: int = 1) -> Coloring:
    """Color blocks of the trainable parameters: one for each layer, or for each attention head.

    Edges connect the heads of a layer to each other, and each block to the next layer's blocks, in
    `named_parameters` order. An attention module is one with an attribute such as `num_heads`.
    Only blocks are vertices, so the graph's size is independent of the parameter count.
    """
    head_counts = {
        path: count
        for path, module in model.named_modules()
        for attribute in _HEAD_COUNT_ATTRIBUTES
        if isinstance(count := getattr(module, attribute, None), int) and count > 1
    }
    layers: dict[str, range] = {}
    blocks: list[tuple[torch.Size, Tensor]] = []
    vertex_count = 0
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        module_path = name.rpartition(".")[0]
        ancestor_paths = (module_path, module_path.rpartition(".")[0])
        attention_path = next((path for path in ancestor_paths if path in head_counts), None)
        layer = get_layer_name(name) if attention_path is None else attention_path
        if layer not in layers:
            layers[layer] = range(vertex_count, vertex_count + head_counts.get(layer, 1))
            vertex_count = layers[layer].stop
        head_indices = _get_head_indices(
            model.get_submodule(module_path), module_path, parameter, len(layers[layer])
        )
        blocks.append((parameter.shape, layers[layer].start + head_indices))

    adjacency = np.zeros((vertex_count, vertex_count), dtype=bool)
    for layer_blocks in layers.values():
        adjacency[np.ix_(layer_blocks, layer_blocks)] = True
    for first, second in pairwise(layers.values()):
        adjacency[np.ix_(first, second)] = True
    coloring = color_graph(adjacency, distance)
    colors = [coloring.colors[vertex].expand(shape).reshape(-1) for shape, vertex in blocks]
    return Coloring(torch.cat(colors), coloring.count)


def _get_head_indices(module: nn.Module, path: str, parameter: Tensor, head_count: int) -> Tensor:
    """Return the head index of each element, in a shape that broadcasts to the parameter's."""
    is_out_proj = path.rpartition(".")[2] in _OUTPUT_PROJECTIONS
    if head_count == 1 or parameter.ndim not in (1, 2) or (is_out_proj and parameter.ndim == 1):
        return torch.zeros((), dtype=torch.long)
    is_transposed = type(module).__name__ == "Conv1D"  # GPT-2 stores (inputs, outputs)
    axis = 0 if parameter.ndim == 1 else int(is_out_proj != is_transposed)
    length = parameter.shape[axis]
    is_fused_qkv = any(word in path.rpartition(".")[2] for word in ("qkv", "c_attn")) or (
        isinstance(module, nn.MultiheadAttention) and length == 3 * module.embed_dim
    )
    heads = torch.arange(length) * head_count * (3 if is_fused_qkv else 1) // length % head_count
    return heads[:, None] if parameter.ndim == 2 and axis == 0 else heads
