"""AdamW that takes shorter steps in sharp layers and longer steps in flat ones."""

import math
from collections import defaultdict
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from kenian.curvature.errors import UndefinedCurvatureError
from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.operators.routes import Route, find_route
from kenian.curvature.options import check_integer
from kenian.curvature.probes import draw_signs
from kenian.curvature.problem import Problem
from kenian.curvature.result import get_layer_name
from kenian.objective import CountFn, LossFn
from kenian.optim.adamw import AdamW
from kenian.optim.probes import MissingProbeError
from kenian.optim.wrappers import GroupFinder


class LayerAdaptiveAdamW(AdamW):
    """AdamW with each layer's step multiplied by (c̄ / |c|)^power.

    c is a moving average of the layer's Hessian trace per parameter, from Hutchinson probes. c̄ is
    the geometric mean of |c| over all parameters, so the typical learning rate stays `lr`. Weight
    decay is not scaled. As with `Kenian`, call `probe(model, loss_fn, batch)` before every `step`.
    Arguments that are not listed are those of `AdamW`.

    Args:
        power: The exponent. 0 gives AdamW bit for bit.
        max_scale: The factor is clamped to [1 / max_scale, max_scale].
        probe_interval: The number of steps between probes.
        curvature_beta: The decay rate of c per probe.
        probes: The number of Hessian-vector products per probe.
        seed: The seed of the probes' signs and dropout masks.

    Raises:
        ValueError: If a setting is out of range.
    """

    _GLOBAL_SETTINGS: ClassVar[tuple[str, ...]] = (
        *AdamW._GLOBAL_SETTINGS,
        *("power", "max_scale", "probe_interval", "curvature_beta", "probes", "seed"),
    )
    _COUNTERS: ClassVar[tuple[str, ...]] = ("steps", "next_probe")
    _routes: ClassVar[WeakKeyDictionary[nn.Module, Route]] = WeakKeyDictionary()  # checked once

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        power: float = 0.5,
        max_scale: float = 4.0,
        probe_interval: int = 10,
        curvature_beta: float = 0.9,
        probes: int = 2,
        *,
        max_grad_norm: float | None = None,
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        values = max_grad_norm, power, max_scale, probe_interval, curvature_beta, probes, seed
        defaults = dict(zip(self._GLOBAL_SETTINGS, values, strict=True))
        adamw = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._initialize_groups(params, adamw | defaults, backend)
        self._first_group.update(steps=0, next_probe=0)
        # This step's (weight, curvatures) pairs, modified in place so that wrappers share them.
        self._measurements: list[tuple[float, dict[Tensor, float]]] = []
        self._find_group = GroupFinder()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_measurements", [])
        vars(self).setdefault("_find_group", GroupFinder())

    @property
    def probe_due(self) -> bool:
        """Whether `probe` would do anything now. A probe that was missed stays due."""
        first_group = self._first_group
        return bool(first_group["power"] > 0 and first_group["steps"] >= first_group["next_probe"])

    @property
    def probe_cost(self) -> float:
        """The cost in gradient evaluations: one to build the graph, and two for each product."""
        return 1.0 + 2.0 * float(self._first_group["probes"])

    def probe(
        self, model: nn.Module, loss_fn: LossFn | None, batch: Any, count_fn: CountFn | None = None
    ) -> None:
        """Measure each layer's curvature, if a probe is due. Calls before one step are averaged."""
        if not self.probe_due:
            return
        first_group = self._first_group
        start = first_group["steps"] * first_group["probes"]
        indices = range(start, start + first_group["probes"])
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        dropout_seed = first_group["seed"] + first_group["steps"]
        group = self._find_group(trainable.values())
        with Problem(
            model,
            loss_fn,
            [batch],
            count_fn=count_fn,
            dropout_seed=dropout_seed,
            process_group=group,
            per_batch_loss=True,
        ) as problem:
            try:
                previous = self._routes.get(problem.model)
                route = find_route(problem, "hessian", try_linearized=True, previous=previous)
                hessian = ModelOperator(problem, "hessian", route)
                self._routes[problem.model] = hessian.route
                size, prototype = hessian.size, hessian.prototype
                signs = (draw_signs(first_group["seed"], [i], size, prototype) for i in indices)
                traces = np.mean(
                    [hessian.compute_quadratic_forms(sign_vector)[0][0] for sign_vector in signs], 0
                )
            except UndefinedCurvatureError:
                self._measurements.append((0.0, {}))
                return
        layers: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for (name, parameter), trace in zip(trainable.items(), traces.tolist(), strict=True):
            layers[get_layer_name(name)][0] += trace
            layers[get_layer_name(name)][1] += parameter.numel()
        means = {name: trace / max(size, 1) for name, (trace, size) in layers.items()}
        self._measurements.append(
            (hessian.weight, {p: means[get_layer_name(n)] for n, p in trainable.items()})
        )

    def get_lr_scales(self) -> dict[Tensor, float]:
        """Return the factor on each parameter's learning rate; 1 without a curvature estimate."""
        first_group = self._first_group
        pairs = [
            pair
            for group in self.param_groups
            for pair in zip(group["params"], self._get_curvatures(group), strict=True)
        ]
        log_curvatures = {p: math.log(abs(curvature)) for p, curvature in pairs if curvature}
        size = sum(p.numel() for p in log_curvatures)
        log_mean = sum(p.numel() * log for p, log in log_curvatures.items()) / max(size, 1)
        log_limit = math.log(first_group["max_scale"])
        power = first_group["power"]
        log_scales = {p: power * (log_mean - log_curvatures.get(p, log_mean)) for p, _ in pairs}
        return {p: math.exp(min(max(log, -log_limit), log_limit)) for p, log in log_scales.items()}

    def _needs_all_parameters(self) -> bool:
        return self._first_group["power"] > 0 or super()._needs_all_parameters()

    def _stage_scalars(self) -> None:
        groups, first_group = self.param_groups, self._first_group
        if self._measurements:
            self._update_curvatures()
            first_group["next_probe"] = first_group["steps"] + first_group["probe_interval"]
        elif self.probe_due and first_group["steps"] and not first_group["next_probe"]:
            raise MissingProbeError(
                "LayerAdaptiveAdamW has had no probe, so it would be AdamW. Call "
                "optimizer.probe(model, loss_fn, (inputs, targets)) before every optimizer.step()."
            )
        if first_group["power"] > 0:
            scales = self.get_lr_scales()
            self.param_groups = [
                group
                | {"params": [p], "lr": group["lr"] * scales[p]}
                | {"weight_decay": group["weight_decay"] / scales[p]}
                for group in groups
                for p in group["params"]
            ]
        try:
            super()._stage_scalars()
        finally:
            self.param_groups = groups
        first_group["steps"] += 1

    def _update_curvatures(self) -> None:
        pending, beta = self._measurements[:], self._first_group["curvature_beta"]
        self._measurements.clear()
        if not (total := sum(weight for weight, _ in pending)):
            return
        for group in self.param_groups:
            group["curvatures"] = [
                beta * old
                + (1 - beta) * sum(w * curvatures.get(p, 0.0) for w, curvatures in pending) / total
                for p, old in zip(group["params"], self._get_curvatures(group), strict=True)
            ]

    @staticmethod
    def _get_curvatures(group: dict[str, Any]) -> list[float]:
        """Return the estimates, which are stored in `group` so that `state_dict` saves them."""
        return list(group.get("curvatures") or [0.0] * len(group["params"]))

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_integer("probes", group["probes"], 1)
        if not (0 <= group["power"] < math.inf and 1 <= group["max_scale"] < math.inf):
            raise ValueError(
                "power must be at least 0, and max_scale at least 1, "
                f"not {group['power']!r} and {group['max_scale']!r}"
            )
        if not 0 <= group["curvature_beta"] < 1:
            raise ValueError(f"curvature_beta must be in [0, 1), not {group['curvature_beta']!r}")
