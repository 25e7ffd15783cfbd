"""A subset of one batch's samples, with one forward pass and many backward passes."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from kenian.curvature.derivatives import require_second_derivative, walk_graph
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.model_loss_split import split_model_and_loss
from kenian.curvature.problem import Problem
from kenian.curvature.structured.coordinates import Coordinates
from kenian.curvature.structured.draws import RandomSource
from kenian.curvature.structured.jacobians import ElementJacobian
from kenian.curvature.structured.layer_outputs import LayerOutput, Strided, backpropagate_to_layers
from kenian.curvature.structured.layouts import find_layouts, may_route
from kenian.curvature.structured.matrices import SampleMatrices
from kenian.curvature.structured.output_loss import OutputLoss
from kenian.curvature.structured.recorder import Recorder
from kenian.curvature.structured.rules import RULES
from kenian.curvature.structured.selection import Selection
from kenian.curvature.structured.summaries import BatchSummary
from kenian.objective import take_rows

Layouts = dict[tuple[object, ...], list[int]]
"""The `Strided.outer` of each layer output, for each graph structure that has been checked."""


class NoRuleError(UnsupportedModelError):
    """The parameters in `names` have no per-sample gradient and must be probed directly."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(f"parameter {min(names)!r} has no per-sample gradient in some batches")
        self.names = names


class Chunk:
    """A recorded forward pass, with the `jacobians` of the layers that the loss depends on.

    The parameters named in `leftover` are not recorded, and stay attached to the autograd graph.
    """

    def __init__(
        self,
        problem: Problem,
        operator: str,
        summary: BatchSummary,
        rows: Tensor,
        leftover: Collection[str],
    ) -> None:
        self.samples, self.names, self._operator = len(rows), list(problem.parameters), operator
        batch = problem.batches[summary.index]
        is_full = torch.equal(rows, torch.arange(summary.samples))
        recorded = {name: p for name, p in problem.parameters.items() if name not in leftover}
        with problem.seed_batch(summary.index), Recorder(recorded, RULES) as recorder:
            split = split_model_and_loss(
                problem, batch if is_full else take_rows(batch, rows), operator
            )
        has_targets = bool(split.evaluation.count)
        norms = summary.norms
        if norms is not None and not is_full and (has_targets or norms[1, rows].any()):
            summary.verify_rows(rows, split.evaluation)
        is_bypassed = any(
            jacobian.layer_output.edge.node in split.bypass for jacobian in recorder.jacobians
        )
        if (is_bypassed and operator != "fisher") or (split.bypass and not split.sources):
            raise UnsupportedModelError(
                "the loss reads parameters, or tensors that the model did not return"
            )
        self._nodes, self.is_routed = set(), False
        if has_targets:
            self.loss = OutputLoss(split, self.samples, operator == "empirical_fisher")
            self._nodes = walk_graph(self.loss.outputs)[0]
        self.jacobians = [
            jacobian
            for jacobian in recorder.jacobians
            if jacobian.layer_output.edge.node in self._nodes
            and jacobian.layer_output.shape.numel()
        ]
        self.layer_outputs = list(
            dict.fromkeys(jacobian.layer_output for jacobian in self.jacobians)
        )
        # The rules detach every parameter that they record.
        leaf_ids = {id(getattr(node, "variable", None)) for node in self._nodes}
        self.leftover = {name: p for name, p in problem.parameters.items() if id(p) in leaf_ids}
        if unexpected := self.leftover.keys() - leftover:
            raise NoRuleError(unexpected)

    def find_sample_layouts(self, checked_layouts: Layouts, draws: RandomSource) -> None:
        """Set each layer output's layout, which verifies that the samples are independent."""
        if self.samples == 1 or not self.jacobians:
            return
        key = tuple(
            (j.selection.name, j.layer_output.shape.numel() / self.samples) for j in self.jacobians
        )
        if key in checked_layouts:
            for layer_output, outer in zip(self.layer_outputs, checked_layouts[key], strict=True):
                layer_output.layout = Strided(self.samples, outer)
            return
        self.loss.require_separable(draws)
        layers = defaultdict(list)
        for jacobian in self.jacobians:
            layers[jacobian.layer_output].append(jacobian)
        probe = draws.draw_uniform(self.samples, self.loss.width)
        failed_names: set[str] = set()
        for layer_output, layout in find_layouts(
            layers, self.backpropagate, probe, draws.draw_scales(self.samples)
        ).items():
            if layout is None:
                failed_names.update(jacobian.selection.name for jacobian in layers[layer_output])
            else:
                layer_output.layout = layout
        if failed_names:
            raise NoRuleError(failed_names)
        outer_sizes = [
            layer_output.layout.outer
            for layer_output in self.layer_outputs
            if isinstance(layer_output.layout, Strided)
        ]
        self.is_routed = len(outer_sizes) < len(self.layer_outputs)
        if not (self.is_routed or may_route(self._nodes)):  # routing depends on the data
            checked_layouts[key] = outer_sizes

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates.from_jacobians(self.jacobians, self.names)

    @property
    def joint_coordinates(self) -> Coordinates:
        """The elements of the `leftover` parameters, with the whole chunk as one sample."""
        jacobians = [
            ElementJacobian(Selection(name, p), LayerOutput(get_gradient_edge(p), p.shape))
            for name, p in self.leftover.items()
        ]
        return Coordinates.from_jacobians(jacobians, self.names)

    def backpropagate(self, cotangent: Tensor) -> dict[LayerOutput, Tensor]:
        """Backpropagate `cotangent` from the model outputs to every layer output."""
        return backpropagate_to_layers(
            self.loss.outputs, self.loss.split(cotangent), self.layer_outputs
        )

    def build_matrices(self, coordinates: Coordinates, *, gauss_newton: bool) -> SampleMatrices:
        """Return each sample's matrix, including the term JᵀMJ only if `gauss_newton`."""
        cotangent = self.loss.gradient
        cotangent = cotangent if self._operator == "hessian" else torch.zeros_like(cotangent)
        # A once_differentiable function is detectable only if the cotangent requires grad.
        cotangent = cotangent.detach().requires_grad_()
        if gauss_newton:
            cotangent = self.loss.attach_curvature(cotangent)
        output_cotangents = self.loss.split(cotangent)
        layer_gradients = backpropagate_to_layers(
            self.loss.outputs, output_cotangents, coordinates.layer_outputs, create_graph=True
        )
        gradients = list(coordinates.gather(layer_gradients))
        require_second_derivative(gradients)
        return SampleMatrices(coordinates, gradients)
