"""The built-in optimizers. Each imports its package only when an arm needs it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kenian.optim import GATES, AdamW, Kenian, PackedKenian, Settings
from kenian.optim.settings import FITTED_RATIO
from kenian_workers.plugins.parameter_roles import get_parameter_roles
from kenian_workers.plugins.registry import register_optimizer
from kenian_workers.plugins.settings import Bounds

type LearningRate = Annotated[float, Bounds(at_least=0)]
type NonNegative = Annotated[float, Bounds(at_least=0)]
type Beta = Annotated[float, Bounds(at_least=0, below=1)]
type Betas = tuple[Beta, Beta]
type Interval = Annotated[int, Bounds(at_least=1)]


def build_pack(
    model: nn.Module, stacked: Mapping[str, Tensor], member_arguments: Sequence[dict[str, Any]]
) -> PackedKenian:
    """Return one fused update for a pack of AdamW or Kenian trials."""
    exempt = set(get_parameter_roles(model).no_decay)
    return PackedKenian(
        stacked,
        [Settings(**{"correction_cap": 0.0, **arguments}) for arguments in member_arguments],
        capturable=_is_on_gpu(model),
        no_decay=[name for name, p in model.named_parameters() if p in exempt and name in stacked],
    )


def _is_on_gpu(model: nn.Module) -> bool:
    return all(parameter.is_cuda for parameter in model.parameters())


@register_optimizer(
    "adamw", closure="never", create_graph=False, period=1, probes="never", batched=build_pack
)
def build_adamw(
    model: nn.Module,
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
) -> Optimizer:
    """AdamW, on the same fused update as Kenian."""
    return AdamW(model.parameters(), lr, betas, eps, weight_decay, capturable=_is_on_gpu(model))


@register_optimizer(
    "kenian",
    reduces_to="adamw",
    off={"correction_cap": 0.0},
    tune={"correction_cap": {"low": 0.05, "high": 1.0, "log": True}},
    closure="never",
    create_graph=False,
    period="probe_interval",
    probes="accumulated",
    batched=build_pack,
)
def build_kenian(
    model: nn.Module,
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    correction_cap: NonNegative | None = None,
    probe_interval: Interval = 10,
    slice_beta: Beta | None = None,
    gate: Literal[GATES] = "auto",  # type: ignore[valid-type]
    fitted_ratio: NonNegative = FITTED_RATIO,
) -> Optimizer:
    """AdamW plus a capped third-order correction, behind a gate."""
    settings = (lr, betas, eps, weight_decay, correction_cap, probe_interval, slice_beta, gate)
    return Kenian(
        model.parameters(),
        *settings,
        fitted_ratio=fitted_ratio,
        seed=torch.initial_seed(),
        capturable=_is_on_gpu(model),
    )


@register_optimizer(
    "layer-adaptive",
    reduces_to="adamw",
    off={"power": 0.0},
    closure="never",
    create_graph=False,
    period="probe_interval",
    probes="accumulated",
)
def build_layer_adaptive(
    model: nn.Module,
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    power: NonNegative = 0.5,
    max_scale: Annotated[float, Bounds(at_least=1)] = 4.0,
    probe_interval: Interval = 10,
    curvature_beta: Beta = 0.9,
    probes: Annotated[int, Bounds(at_least=1, at_most=1024)] = 2,
) -> Optimizer:
    """AdamW with each layer's step scaled by its estimated curvature."""
    from kenian.optim.layer_adaptive import LayerAdaptiveAdamW

    return LayerAdaptiveAdamW(
        model.parameters(),
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        power=power,
        max_scale=max_scale,
        probe_interval=probe_interval,
        curvature_beta=curvature_beta,
        probes=probes,
        seed=torch.initial_seed(),
    )


@register_optimizer("sgd", closure="never", create_graph=False, period=1, probes="never")
def build_sgd(
    model: nn.Module,
    lr: LearningRate = 3e-2,
    momentum: Beta = 0.9,
    nesterov: bool = False,
    weight_decay: NonNegative = 0.0,
) -> Optimizer:
    """SGD with momentum. Weight decay is decoupled, as in AdamW."""
    from pytorch_optimizer import SGDW

    optimizer = SGDW(
        model.parameters(), lr=lr, momentum=momentum, nesterov=nesterov, weight_decay=weight_decay
    )
    return cast(Optimizer, optimizer)


@register_optimizer("muon", closure="never", create_graph=False, period=1, probes="never")
def build_muon(
    model: nn.Module,
    lr: LearningRate = 1e-3,
    momentum: Beta = 0.95,
    betas: Betas = (0.9, 0.999),
    weight_decay: NonNegative = 1e-2,
    ns_steps: Annotated[int, Bounds(at_least=1, at_most=99)] = 5,
    adamw_lr: LearningRate | None = None,
) -> Optimizer:
    """Muon on the hidden weights, and AdamW at `adamw_lr` (by default `lr`) on the rest.

    Muon's step is scaled to AdamW's root mean square, so that both have similar best rates.
    """
    from kenian_workers.optimizers.muon import Muon, group_parameters

    optimizer = Muon(
        group_parameters(model),
        lr=lr,
        momentum=momentum,
        weight_decay=weight_decay,
        ns_steps=ns_steps,
        use_adjusted_lr=True,
        adamw_lr=lr if adamw_lr is None else adamw_lr,
        adamw_betas=betas,
        adamw_wd=weight_decay,
        adamw_eps=1e-8,
    )
    return cast(Optimizer, optimizer)


@register_optimizer(
    "schedule-free-adamw",
    schedule_free=True,
    closure="never",
    create_graph=False,
    period=1,
    probes="never",
)
def build_schedule_free_adamw(
    model: nn.Module,
    lr: LearningRate = 2.5e-3,
    betas: tuple[Annotated[float, Bounds(above=0, below=1)], Beta] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
) -> Optimizer:
    """Schedule-Free AdamW. It gets the warm-up, and weight averaging replaces the decay."""
    from schedulefree import AdamWScheduleFree

    return cast(Optimizer, AdamWScheduleFree(model.parameters(), lr, betas, eps, weight_decay))


@register_optimizer(
    "sam",
    reduces_to="adamw",
    off={"rho": 0.0},
    tune={"rho": {"low": 0.01, "high": 0.5, "log": True}},
    closure="later",
    create_graph=False,
    period=1,
    probes="never",
)
def build_sam(
    model: nn.Module,
    lr: LearningRate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    rho: NonNegative = 0.05,
) -> Optimizer:
    """Sharpness-aware minimisation around AdamW, at two gradients a step."""
    from pytorch_optimizer import SAM

    optimizer = SAM(
        model.parameters(), AdamW, rho=rho, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
    )
    return cast(Optimizer, optimizer)


@register_optimizer(
    "soap", closure="never", create_graph=False, period="precondition_frequency", probes="never"
)
def build_soap(
    model: nn.Module,
    lr: LearningRate = 3e-3,
    betas: Betas = (0.95, 0.95),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 1e-2,
    precondition_frequency: Interval = 10,
) -> Optimizer:
    """SOAP: AdamW in the eigenbasis of Shampoo's preconditioner."""
    from pytorch_optimizer import SOAP

    optimizer = SOAP(
        model.parameters(),
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        precondition_frequency=precondition_frequency,
    )
    return cast(Optimizer, optimizer)
