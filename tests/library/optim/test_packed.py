import copy
from dataclasses import asdict
from functools import partial

import pytest
import torch
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.optim.lr_scheduler import LambdaLR
from torch.testing import assert_close

from kenian.optim import Kenian, PackedKenian, Settings
from kenian.taylor import functional_slice
from tests.library.optim.training import LOSS, make_batch, make_model, train_model

make_ungated_settings = partial(Settings, gate="none")

SETTINGS = [
    make_ungated_settings(lr=0.05, probe_interval=2),
    make_ungated_settings(lr=0.02, betas=(0.5, 0.9), eps=1e-3, correction_cap=5, probe_interval=3),
    make_ungated_settings(
        lr=0.1, weight_decay=0.3, max_grad_norm=0.5, slice_beta=0.5, probe_interval=4
    ),
    make_ungated_settings(lr=0.05, correction_cap=0, max_grad_norm=0.8),
]
SCHEDULE = [0.5, 1, 1, 0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1]  # step 4 has no direction


def stack_models(seeds):
    params, _ = stack_module_state([make_model(seed=seed) for seed in seeds])
    return {name: param.detach() for name, param in params.items()}


def train_pack(params, pack, steps):
    template = make_model()
    for step in steps:
        inputs, targets = make_batch(step)

        def compute_loss(weights, rows=12, inputs=inputs, targets=targets):
            return LOSS(functional_call(template, weights, inputs[:rows]), targets[:rows])

        def compute_slices(weights, direction, compute_loss=compute_loss):
            return functional_slice(
                lambda perturbed: compute_loss(perturbed, 6), weights, direction
            )

        grads = vmap(grad(compute_loss))(params)
        pack.probe(grads, lambda direction: vmap(compute_slices)(params, direction))
        pack.step(grads, SCHEDULE[step])
    return params


def run_pack(settings, params):
    return train_pack(params, PackedKenian(params, settings), range(9))


def select_replica(params, index):
    return {name: param[index] for name, param in params.items()}


def test_each_replica_matches_a_single_kenian():
    params = stack_models(range(4))
    pack = PackedKenian(params, SETTINGS)
    train_pack(params, pack, range(9))
    for index, replica in enumerate(SETTINGS):
        model = make_model(seed=index)
        optimizer = Kenian(model.parameters(), **asdict(replica))
        train_model(model, optimizer, range(9), LambdaLR(optimizer, lambda step: SCHEDULE[step]))
        assert_close(
            select_replica(params, index), dict(model.state_dict()), rtol=1e-11, atol=1e-11
        )
        assert asdict(pack.diagnostics()[index]) == pytest.approx(asdict(optimizer.diagnostics()))


def test_an_adamw_replica_has_the_same_bits_in_a_mixed_pack():
    mixed, adamw_only = (
        run_pack(SETTINGS, stack_models(range(4))),
        run_pack(SETTINGS[3:] * 4, stack_models(range(4))),
    )
    assert_close(select_replica(mixed, 3), select_replica(adamw_only, 3), rtol=0, atol=0)


def test_a_diverged_replica_affects_no_other():
    diverged = stack_models(range(4))
    diverged["0.weight"][1, 0, 0] = float("nan")
    finite, diverged = run_pack(SETTINGS, stack_models(range(4))), run_pack(SETTINGS, diverged)
    assert diverged["4.weight"][1].isnan().all()
    assert_close(
        select_replica(diverged, [0, 2, 3]), select_replica(finite, [0, 2, 3]), rtol=0, atol=0
    )


def test_a_slice_that_is_not_finite_is_dropped_for_its_replica_alone():
    params, grads = {"w": torch.ones(2, 3)}, {"w": torch.ones(2, 3)}
    pack = PackedKenian(params, [make_ungated_settings(slice_beta=0.5)] * 2)
    pack.probe(grads, lambda _: {"w": torch.tensor([[0, 6, 8], [1, 1, float("inf")]])})
    pack.step(grads)
    actual = [
        (replica.slice_norm, replica.probes, replica.dropped_probes)
        for replica in pack.diagnostics()
    ]
    assert actual == [(5, 1, 0), (0, 0, 1)]
    assert params["w"].isfinite().all()


@pytest.mark.parametrize("stop", [3, 4])
def test_a_pack_resumes_exactly(stop):
    params = stack_models(range(4))
    stopped = PackedKenian(params, SETTINGS)
    params = copy.deepcopy(train_pack(params, stopped, range(stop)))
    resumed = PackedKenian(params, SETTINGS)
    resumed.load_state_dict(stopped.state_dict())
    train_pack(params, resumed, range(stop, 9))
    assert_close(params, run_pack(SETTINGS, stack_models(range(4))), rtol=0, atol=0)


def test_a_copied_pack_updates_its_own_tensors():
    params = stack_models(range(4))
    pack = PackedKenian(params, SETTINGS)
    train_pack(params, pack, range(3))
    duplicate = copy.deepcopy((params, pack))
    expected = run_pack(SETTINGS, stack_models(range(4)))
    assert_close(train_pack(*duplicate, range(3, 9)), expected, rtol=0, atol=0)
    assert_close(train_pack(params, pack, range(3, 9)), expected, rtol=0, atol=0)


def test_invalid_arguments_and_call_order_are_rejected():
    params = {"w": torch.ones(2, 3)}
    with pytest.raises(ValueError, match="must equal the replica count, 3"):
        PackedKenian(params, [make_ungated_settings()] * 3)
    pack = PackedKenian(params, [make_ungated_settings()] * 2)
    with pytest.raises(RuntimeError, match="a probe is due"):
        pack.step(params)
    with pytest.raises(ValueError, match="slice of w has shape"):
        pack.probe(params, lambda _: {"w": torch.ones(3)})
    with pytest.raises(ValueError, match="replica count or settings differ"):
        pack.load_state_dict(PackedKenian(params, [make_ungated_settings(lr=1.0)] * 2).state_dict())
    with pytest.raises(ValueError, match="parameter names or shapes differ"):
        pack.load_state_dict(PackedKenian({"w": torch.ones(2, 1)}, pack.settings).state_dict())


def test_no_decay_exempts_the_named_parameters():
    params = {"weight": torch.ones(2, 3), "gain": torch.ones(2, 3)}
    settings = [Settings(lr=0.5, weight_decay=decay, correction_cap=0) for decay in (1.0, 0.5)]
    pack = PackedKenian(params, settings, no_decay=["gain"])
    pack.step({name: torch.zeros(2, 3) for name in params})
    assert params["weight"][:, 0].tolist() == [0.5, 0.75]
    assert params["gain"].eq(1).all()
    with pytest.raises(ValueError, match="no_decay names 'bias'"):
        PackedKenian(params, settings, no_decay=["bias"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gate", ["none", "auto"])
@pytest.mark.parametrize(("indices", "stop"), [([0], 0), ([36, 5, 17], 0), ([36, 5], 5), ([3], 4)])
def test_a_replicas_bits_do_not_depend_on_the_pack(dtype, gate, indices, stop):
    """The replicas at `indices` form a new pack at step `stop`. Replica 3 has no slice buffer."""
    generator = torch.Generator().manual_seed(0)
    settings = [
        Settings(
            lr=0.01 * (index + 1),
            betas=(0.5 + index / 100, 0.9 + index / 500),
            correction_cap=0.3 * (index != 3),
            probe_interval=1,
            gate=gate,
        )
        for index in range(37)
    ]
    shapes = {"weight": (37, 7, 11), "bias": (37, 1)}
    initial = {k: torch.randn(v, generator=generator, dtype=dtype) for k, v in shapes.items()}

    def take_steps(pack, params, count):
        batch = torch.arange(8).expand(len(pack.settings), 8), None
        for _ in range(count):
            grads = {name: param * param + 0.1 for name, param in params.items()}
            pack.probe(
                grads,
                lambda direction: {name: u * u for name, u in direction.items()},
                batch,
                lambda grads=grads: (torch.ones(len(pack.settings), dtype=dtype), grads),
            )
            pack.step(grads)

    pack = PackedKenian(initial, settings)
    take_steps(pack, initial, stop)
    selected = select_replica(initial, indices)
    subset = pack.select_replicas(indices, selected)
    take_steps(pack, initial, 8 - stop)
    take_steps(subset, selected, 8 - stop)
    assert_close(selected, select_replica(initial, indices), rtol=0, atol=0)
    assert subset.diagnostics() == [pack.diagnostics()[index] for index in indices]
    assert pack.diagnostics()[0].correction_ratio > 0
