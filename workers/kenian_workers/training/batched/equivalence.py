"""Check that trials train in a pack as they do alone, and equally at any width and in any slot."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from kenian.objective import Objective, run_model, take_rows
from kenian.optim.probes import create_probe_generator
from kenian.taylor import third_order_slice
from kenian_schemas.catalog import Choice, Settings
from kenian_workers.loading import LoadedWorkload
from kenian_workers.plugins.datasets import DatasetRows
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.determinism import find_nondeterministic_kernel
from kenian_workers.reproducibility.hashes import hash_tensors
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally
from kenian_workers.torch_private import list_tensors
from kenian_workers.training.batched.model import StackedModel
from kenian_workers.training.batched.packs import FusedPack, Gradient, Member
from kenian_workers.training.checkpoint import get_model_tensors, load_model_tensors
from kenian_workers.training.evaluation import get_chunk_rows
from kenian_workers.training.executors import get_host_state
from kenian_workers.training.faults import is_machine_fault
from kenian_workers.training.gradients import GradientPass
from kenian_workers.training.inputs import Batches
from kenian_workers.training.learner import TrialSetup
from kenian_workers.training.optimizer_spec import CANONICAL_VALUE, get_optimizer_spec
from kenian_workers.training.profiling import get_peak_memory

CHECKED_STEPS, CHECKED_OPTIMIZER_STEPS = 3, 12
TOLERANCE, REDUCED_PRECISION_TOLERANCE = 1e-3, 5e-2
MAX_PACK_WIDTH = 64  # the members' closures nest, within Python's recursion limit
DEFAULT_PACK_WIDTH, DEFAULT_BFLOAT16_WIDTH = 32, 8  # a bfloat16 pack always has all its slots
# Beyond these sizes arithmetic or cache misses dominate, and a pack gains nothing.
MAX_CPU_PARAMETERS, MAX_GPU_PARAMETERS = 500_000, 50_000_000
MAX_CHUNKS = 32  # bounds the output of a pack's widest layer, in evaluation chunks

logger = logging.getLogger(__name__)


def get_pack_width(workload: LoadedWorkload) -> int:
    """Return the maximum number of trials in a pack, or 1 if they must run singly."""
    recipe, declared_width = workload.recipe, workload.definition.pack_width
    is_accumulated = (recipe.micro_batch_size or workload.batch_size) < workload.batch_size
    has_fixed_shapes = not isinstance(workload.get_split("train"), DatasetRows)
    if declared_width in (0, 1) or recipe.compile or is_accumulated or not has_fixed_shapes:
        return 1

    def compute_width() -> int:
        model = workload.build_model(0).eval()
        max_parameters = MAX_CPU_PARAMETERS if workload.device.type == "cpu" else MAX_GPU_PARAMETERS
        fitting_count = max_parameters // max(1, sum(p.numel() for p in model.parameters()))
        default_width = DEFAULT_BFLOAT16_WIDTH if _uses_bfloat16(workload) else DEFAULT_PACK_WIDTH
        width = declared_width or min(default_width, fitting_count)
        max_rows = MAX_CHUNKS * get_chunk_rows(workload, model)
        width = min(width, MAX_PACK_WIDTH, max_rows // workload.batch_size)
        return width if width > 1 and _run_check(partial(_compare_models, workload)) else 1

    return workload.get_or_compute(("pack width", workload.step_key), compute_width)


def can_pack(workload: LoadedWorkload, optimizer: str) -> bool:
    """Return whether the optimizer's trials on this workload can share a batched model."""
    registered = OPTIMIZERS[optimizer]
    if get_pack_width(workload) == 1:
        return False
    check = partial(_compare_optimizers, _create_default_setup(workload, optimizer))
    key = "can pack", registered, workload.step_key
    return registered.entry.fused or workload.get_or_compute(key, lambda: _run_check(check))


def cache_dry_runs(workload: LoadedWorkload, optimizer: str) -> None:
    """Run the dry runs that any pack of a packable plug-in `optimizer` needs."""
    _run_check(partial(get_peak_memory, _create_default_setup(workload, optimizer)))
    choose_width(workload, None, get_pack_width(workload))


def choose_width(workload: LoadedWorkload, fused_optimizer: str | None, member_count: int) -> int:
    """Return the fewest slots, at least `member_count`, that give the reference bits in each slot.

    Kernels choose their summation order by shape. The reference is therefore the maximum width,
    or a width of 1 if the slots of the maximum width differ from each other. In bfloat16 no other
    width is tried: rounding hides a different order for many steps, so a short check would pass.
    """

    def get_digests(width: int) -> set[str]:
        optimizer = fused_optimizer and OPTIMIZERS[fused_optimizer]
        return workload.get_or_compute(
            ("slot digests", width, optimizer, workload.step_key),
            lambda: _hash_slots(workload, fused_optimizer, width),
        )

    max_width = get_pack_width(workload)
    if len(reference := get_digests(max_width)) > 1:
        return 1
    if _uses_bfloat16(workload):
        return max_width
    widths = [member_count, *(1 << power for power in range(1, 7)), max_width]
    return next(w for w in widths if member_count <= w <= max_width and get_digests(w) == reference)


def _uses_bfloat16(workload: LoadedWorkload) -> bool:
    return workload.recipe.precision == "bfloat16-mixed"


def _hash_slots(workload: LoadedWorkload, fused_optimizer: str | None, width: int) -> set[str]:
    """Put one trial in all `width` slots, and return the distinct digests of their results."""
    setups = [_create_default_setup(workload, fused_optimizer)] * width
    results: list[Tensor] = []
    if fused_optimizer is None:
        stack = StackedModel(setups, [setups[0].build_model()] * width)
        for step in range(CHECKED_STEPS):
            results += map(Tensor.clone, list_tensors(stack.compute_gradients(step)))
        results += stack.buffers.values()
    else:
        pack = FusedPack(setups, lambda member_count: width)
        stack, optimizer = pack.stack, pack.optimizers[0]
        for gate in optimizer.gates:
            gate.forced_state = True
        for step in range(CHECKED_STEPS):
            results += map(Tensor.clone, list_tensors([pack.run_step(step), pack.gradients]))
            if optimizer.gates:
                probes = stack.compute_slices(pack.gradients), stack.compute_probe_gradients()
                results += map(Tensor.clone, list_tensors(probes))
        results += list_tensors([stack.tensors, optimizer.state_dict()["state"]])
    rows = torch.cat([result.reshape(width, -1).double() for result in results], dim=1).cpu()
    workload.heartbeat()
    return {hash_tensors([row]) for row in rows}


def _create_default_setup(workload: LoadedWorkload, optimizer: str | None) -> TrialSetup:
    rate = OPTIMIZERS[optimizer].entry.settings.get("lr") if optimizer else None
    settings: Settings = {"lr": CANONICAL_VALUE} if rate and rate.required else {}
    recipe = replace(workload.recipe, steps=CHECKED_OPTIMIZER_STEPS, warmup=0, schedule="constant")
    choice = Choice(name=optimizer or "", settings=settings)
    return TrialSetup(replace(workload, recipe=recipe), choice, 0)


def _run_check(check: Callable[[], object]) -> bool:
    try:
        check()
    except Exception as error:  # vmap refuses most random draws, and branches on a tensor's values
        if is_machine_fault(error) and not find_nondeterministic_kernel(error):
            raise
        logger.info("These trials run singly: %s", error)
        return False
    return True


def _compare_optimizers(setup: TrialSetup) -> None:
    """Require equal steps on another model's gradients, interleaved with a second optimizer."""
    spec = get_optimizer_spec(setup)
    reference, member = (Member(setup, setup.build_model(), spec) for _ in range(2))
    donor = GradientPass(setup, donor_model := setup.build_model(), False, None)

    def compute_gradients(step: int) -> Gradient:
        load_model_tensors(donor_model, get_model_tensors(member.model))
        donor.stage_step(step)
        loss, _ = donor.execute_step(is_repeat=False, copy_gradients=False)
        return loss, {n: p.grad for n, p in donor_model.named_parameters() if p.grad is not None}

    for step in range(CHECKED_OPTIMIZER_STEPS):
        if not member.can_share_gradients:
            raise ValueError("the optimizer needs the graph, or has hooked or changed the model")
        member.sources = [partial(compute_gradients, step)] * (2 if spec.closure == "later" else 1)
        reference.run_step(step)
        member.run_step(step)
    if hash_tensors(reference.model.parameters()) != hash_tensors(member.model.parameters()):
        raise ValueError("the optimizer reads more than its own gradients")


def _compare_models(workload: LoadedWorkload) -> None:
    """Require that a stack's losses, gradients, buffers and slices match single models'."""
    workload = replace(workload, recipe=replace(workload.recipe, clip=None))
    choice = Choice(name="", settings={})
    setups = [TrialSetup(workload.with_split(seed or None), choice, seed) for seed in (0, 1)]
    models = [setup.build_model() for setup in setups]
    stack = StackedModel(setups, models)
    is_reduced = workload.recipe.precision in ("tf32", "bfloat16-mixed")
    tolerance = REDUCED_PRECISION_TOLERANCE if is_reduced else TOLERANCE

    def require_close(name: str, stacked: Iterable[Tensor], expected: Iterable[Tensor]) -> None:
        pairs = [
            (a[slot].double(), b.detach().double()) for a, b in zip(stacked, expected, strict=True)
        ]
        error = nn.utils.get_total_norm([a - b for a, b in pairs])
        if not error <= tolerance * nn.utils.get_total_norm([b for _, b in pairs]):
            raise ValueError(f"a pack's {name} differ from a single model's")

    for step in range(CHECKED_STEPS):
        losses, gradients = stack.compute_gradients(step)
        slices = stack.compute_slices(gradients) if step == 0 else {}
        for slot, (setup, model) in enumerate(zip(setups, models, strict=True)):
            objective = Objective(model, setup.workload.definition.loss_fn)
            inputs, targets = batch = Batches(setup.workload, setup.seed).load_batch(step)
            seed_globally(derive_seed(setup.seed, "dropout") + step)
            host_state = get_host_state(model, workload.device)
            with workload.autocast():
                loss = objective.apply_loss(outputs := run_model(model, inputs), targets)
                if get_host_state(model, workload.device) != host_state:
                    raise ValueError("the model changes its attributes, or draws random numbers")
                if slot and loss != Objective(model, workload.definition.loss_fn).apply_loss(
                    outputs, targets
                ):
                    raise ValueError("the loss function depends on the split")
            parameters = [model.get_parameter(name) for name in gradients]
            require_close("losses", [losses], [loss])
            require_close("gradients", gradients.values(), torch.autograd.grad(loss, parameters))
            require_close("buffers", stack.buffers.values(), model.buffers())
            if slices:
                expected = third_order_slice(
                    model,
                    setup.workload.definition.loss_fn,
                    take_rows(batch, slice(workload.probe_size)),
                    {name: gradient[slot] for name, gradient in gradients.items()},
                    generator=create_probe_generator(derive_seed(setup.seed, "building"), step),
                )
                require_close("slices", slices.values(), (expected[name] for name in slices))
