"""In-place operations, through views too, and values that are detached from autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from kenian.taylor import functional_slice
from tests.library.taylor.oracle import (
    TwoLayerModel,
    compute_nested_slice,
    compute_reference_slice,
    compute_relative_error,
    compute_slice_error,
    create_small_batch,
    draw_direction,
)


def add_residual(x):
    y = x.sin()
    y += x
    y *= 0.5
    y -= x.cos()
    y /= 2 + x.tanh()
    return y.sigmoid_()


def write_after_a_quotient(x):
    """PyTorch's backward pass of a quotient does not read it, but the engine's does."""
    alias = (y := x / (2 + x.cos())).contiguous()
    y.sin_()
    alias.add_(x.t().contiguous().t())
    return y * alias


def write_through_a_view(x):
    x[:, :2].tanh_()
    return x * 1


def write_under_an_older_view(x):
    left = x[:, :2]
    x.sin_()
    return torch.cat([left, x[:, 2:].cos()], 1)


def write_under_an_overlapping_view(x):
    left, middle = x.t()[:2], x[:, 1:3]
    middle.mul_(x[:, 2:].sin().detach() + 2)
    return torch.cat([left.t(), middle], 1)


def write_into_a_constant(x):
    result = x.new_ones(x.shape)
    earlier_view = result[:, :2]
    for column in range(3):
        result[:, column] = x[:, column] * x[:, column + 1]
    result[:, 3].add_(x[:, 0].exp())
    return result + earlier_view.sum(1, keepdim=True)


def write_with_an_index(x):
    x[torch.tensor([0, 2])] += x[1].clone().sin()
    return x


def write_into_a_view_of_an_output(x):
    y = F.linear(x[None], x[:4].clone())
    y[0, 1].sin_()
    return y[0]


def reshape_in_place(x):
    return x.unsqueeze_(0).transpose_(0, 1).squeeze_(1).sin()


def detach_statistics(x):
    return x / (1 + x.detach().square().mean()) + x.data.sin()


def detach_in_place(x):
    return x * x.sin().detach_()


def read_under_no_grad(x):
    with torch.no_grad():
        gain = x.cos().mean(0)
    return x * gain


def write_under_no_grad(x):
    with torch.no_grad():
        x[:, 1:].mul_(x[:, :3].cos())
    return x * 1


def write_through_data(x):
    x.data.mul_(x.data.cos())
    return x * 1


def assign_through_data(x):
    x.data = x.data.sin()
    x.data *= 2
    return x * 1


def write_under_a_detached_alias(x):
    alias = x.detach()
    x.mul_(3)
    return x * alias.sin()


def write_with_out_argument(x):
    gain = torch.empty(x.shape, dtype=x.dtype)
    with torch.no_grad():
        torch.sin(x, out=gain)
    return x * gain


def round_straight_through(x):
    return (x + (x.round() - x).detach()) * x


def create_new_leaves(x):
    return x * x.detach().requires_grad_().sin() * nn.Parameter(x.data).cos()


def pass_through_numpy(x):
    return x * torch.from_numpy(x.detach().numpy().copy()) / (1 + x.square().mean().item())


def draw_hard_sample(x):
    return x * F.gumbel_softmax(x, hard=True)


WITH_VMAP_SUPPORT = [
    add_residual,
    write_after_a_quotient,
    write_through_a_view,
    write_under_an_older_view,
    write_under_an_overlapping_view,
    write_into_a_constant,
    write_with_an_index,
    write_into_a_view_of_an_output,
    read_under_no_grad,
    write_under_no_grad,
    write_under_a_detached_alias,
    round_straight_through,
]
WITHOUT_VMAP_SUPPORT = [
    reshape_in_place,
    detach_statistics,
    detach_in_place,
    write_through_data,
    assign_through_data,
    write_with_out_argument,
    create_new_leaves,
    pass_through_numpy,
    draw_hard_sample,
]


WITH_DETACHED_VALUES = [
    write_under_an_overlapping_view,
    read_under_no_grad,
    write_under_a_detached_alias,
    round_straight_through,
    detach_statistics,
    detach_in_place,
    write_with_out_argument,
    create_new_leaves,
    pass_through_numpy,
    draw_hard_sample,
]


def choose_oracle(function):
    return compute_nested_slice if function in WITH_DETACHED_VALUES else compute_reference_slice


@pytest.mark.slow
@pytest.mark.parametrize("method", ["taylor", "central"])
@pytest.mark.parametrize("function", WITH_VMAP_SUPPORT + WITHOUT_VMAP_SUPPORT)
def test_writes_are_traced_and_detached_values_are_constants(function, method):
    arguments = TwoLayerModel(function), F.cross_entropy, create_small_batch()
    assert compute_slice_error(*arguments, method=method, oracle=choose_oracle(function)) < 1e-5


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("function", WITH_VMAP_SUPPORT)
def test_writes_are_traced_under_vmap(function):
    model, (inputs, targets) = TwoLayerModel(function), create_small_batch()
    direction = draw_direction(model)

    def compute_loss(parameters):
        return F.cross_entropy(torch.func.functional_call(model, parameters, inputs), targets)

    pack = {name: torch.stack([2 * p, p]).detach() for name, p in model.named_parameters()}
    slices = torch.vmap(lambda p: functional_slice(compute_loss, p, direction))(pack)
    expected = choose_oracle(function)(model, F.cross_entropy, (inputs, targets), direction)
    assert compute_relative_error([x[1] for x in slices.values()], expected) < 1e-5


VIEWS = [lambda x: x, lambda x: x.transpose(0, -1), lambda x: x[len(x) // 2 :], lambda x: x[::2]]
WRITES = [
    lambda x, y: x.sin_(),
    lambda x, y: x.add_(y.mean().cos()),
    lambda x, y: x.copy_(y.clone().square().mean()),
    lambda x, y: x.mul_(0.5),
]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(*[st.integers(0, 7)] * 4), min_size=1, max_size=6), st.booleans())
def test_any_sequence_of_views_and_writes_is_traced(program, start_constant):
    def run_program(x):
        tensors = [torch.ones_like(x), x] if start_constant else [x]
        for source, view, write, other in program:
            tensors.append(VIEWS[view % 4](tensors[source % len(tensors)]))
            if write < len(WRITES):
                WRITES[write](tensors[-1], tensors[other % len(tensors)])
        return tensors[0] + sum(tensor.mean() for tensor in tensors)

    assert (
        compute_slice_error(TwoLayerModel(run_program), F.cross_entropy, create_small_batch())
        < 1e-5
    )
