"""Recurrent layers and cells, unrolled into operations that have rules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from kenian.taylor.registry import register_composite

State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]
"""Returns the next state from the input projection, the hidden projection and the last state."""


def _run_lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell_state = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell_state.tanh(), cell_state


def _run_gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (reset_x, update_x, new_x), (reset_h, update_h, new_h) = (
        tensor.chunk(3, -1) for tensor in (from_input, from_hidden)
    )
    candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (update_x + update_h).sigmoid() * (state[0] - candidate),)


def _run_tanh_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _run_relu_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _run_step(
    cell: Cell, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else hx
    state = cell(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _run_direction(
    cell: Cell,
    data: Tensor,
    batch_sizes: list[int],
    state: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    reverse: bool,
) -> tuple[Tensor, State]:
    """Run one direction of one layer, over packed `data` with `batch_sizes` rows per step."""
    w_ih, w_hh, *other_weights = weights
    b_ih, b_hh, *projection = other_weights if has_biases else (None, None, *other_weights)
    steps, outputs = linear(data, w_ih, b_ih).split(batch_sizes), []
    for from_input in reversed(steps) if reverse else steps:
        size, is_full_batch = len(from_input), len(from_input) == len(state[0])
        active = state if is_full_batch else [tensor[:size] for tensor in state]
        hidden, *others = cell(from_input, linear(active[0], w_hh, b_hh), active)
        for matrix in filter(torch.is_tensor, projection):
            hidden = linear(hidden, matrix)
        outputs.append(hidden)
        state = [
            new if is_full_batch else torch.cat([new, old[size:]])
            for new, old in zip((hidden, *others), state, strict=True)
        ]
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _run_stack(
    cell: Cell,
    data: Tensor,
    batch_sizes: list[int],
    hx: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    initial_states = (hx,) if isinstance(hx, Tensor) else hx
    directions = 2 if bidirectional else 1
    weight_count, final_states = len(weights) // (layer_count * directions), []
    for layer in range(layer_count):
        if layer:
            data = torch.dropout(data, dropout, train)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            state = [tensor[index] for tensor in initial_states]
            layer_weights = weights[index * weight_count :][:weight_count]
            output, final_state = _run_direction(
                cell, data, batch_sizes, state, layer_weights, has_biases, index % directions > 0
            )
            outputs.append(output)
            final_states.append(final_state)
        data = torch.cat(outputs, -1)
    return data, *(torch.stack(layer_states) for layer_states in zip(*final_states, strict=True))


def _run_layers(cell: Cell, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if isinstance(args[0], Tensor) and not args[0].is_floating_point():  # a packed sequence
        return _run_stack(cell, x, args[0].tolist(), *args[1:])
    *options, batch_first = args
    x = x.transpose(0, 1) if batch_first else x
    step_count, batch_size, _ = x.shape
    output, *final_states = _run_stack(cell, x.flatten(0, 1), [batch_size] * step_count, *options)
    output = output.unflatten(0, (step_count, batch_size))
    return output.transpose(0, 1) if batch_first else output, *final_states


for _name, _cell in {
    "lstm": _run_lstm_cell,
    "gru": _run_gru_cell,
    "rnn_tanh": _run_tanh_cell,
    "rnn_relu": _run_relu_cell,
}.items():
    register_composite(_name)(partial(_run_layers, _cell))
    register_composite(f"{_name}_cell")(partial(_run_step, _cell))
