"""Settings, saving and resuming."""

import copy
import io
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch

from kenian.optim import AdamW, Kenian
from kenian.optim.layer_adaptive import LayerAdaptiveAdamW
from tests.library.optim.training import assert_same_weights, make_model, make_ungated, train_model


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def start_training(steps, dtype=torch.float32):
    model = make_model(0.3, dtype)
    optimizer = make_ungated(model.parameters(), 0.05, correction_cap=0.3, probe_interval=3, seed=7)
    return train_model(model, optimizer, range(steps)), optimizer


def test_a_parameter_has_exactly_three_state_buffers():
    _, optimizer = start_training(4)
    for param, state in optimizer.state.items():
        assert [x.shape for x in state.values() if torch.is_tensor(x)] == [param.shape] * 3
    assert optimizer.state_dict()["param_groups"][0]["gate"] == "none"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [0, 3, 4])
def test_a_run_resumes_exactly_with_its_settings_and_its_probes_dropout(stop, dtype):
    model, stopped = start_training(stop, dtype)
    resumed = make_ungated(model.parameters())
    resumed.load_state_dict(save_and_load(stopped.state_dict()))
    assert_same_weights(train_model(model, resumed, range(stop, 8)), start_training(8, dtype)[0])
    assert resumed.diagnostics().probes == 3


def test_a_running_optimizer_can_load_the_same_state_twice():
    model, optimizer = start_training(4)
    weights, saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for _ in range(2):
        train_model(model, optimizer, range(20, 23))
        model.load_state_dict(weights)
        optimizer.load_state_dict(saved)
    assert_same_weights(train_model(model, optimizer, range(4, 8)), start_training(8)[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_continues_identically_and_independently(clone):
    original = start_training(4)
    duplicate = clone(original)
    assert_same_weights(train_model(*duplicate, range(4, 8)), start_training(8)[0])
    assert_same_weights(train_model(*original, range(4, 8)), duplicate[0])


def test_a_state_of_pytorchs_adamw_loads():
    model, expected = make_model(), make_model()
    train_model(expected, torch.optim.AdamW(expected.parameters(), 0.05), range(8))
    reference = torch.optim.AdamW(model.parameters(), 0.05)
    train_model(model, reference, range(4))
    actual = make_ungated(model.parameters(), correction_cap=0)
    actual.load_state_dict(reference.state_dict())
    assert_same_weights(train_model(model, actual, range(4, 8)), expected, 1e-13)
    actual.param_groups[0]["correction_cap"] = 0.1
    train_model(model, actual, range(8, 9))
    assert actual.diagnostics().correction_ratio > 0


def test_a_mismatched_state_is_rejected_and_changes_nothing():
    model, optimizer = start_training(4)
    wrong_shape, wrong_gate, wrong_keys = (copy.deepcopy(optimizer.state_dict()) for _ in range(3))
    wrong_shape["state"][5]["exp_avg"] = torch.zeros(1)
    wrong_gate["param_groups"][0]["gate"] = "unknown"
    wrong_keys["state"][0] = {"momentum_buffer": torch.zeros(6, 4)}
    for saved, message in ((wrong_shape, "shape"), (wrong_gate, "gate"), (wrong_keys, "lacks")):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_same_weights(train_model(model, optimizer, range(4, 8)), start_training(8)[0])


def test_tensors_may_be_swapped_between_steps():
    model, optimizer = start_training(4)
    model[0].weight.data = model[0].weight.data.clone()
    train_model(model, optimizer, range(4, 6))
    state = optimizer.state[model[4].bias]
    state["exp_avg"] = state["exp_avg"].clone()
    state_before = state["exp_avg"].clone()
    assert_same_weights(train_model(model, optimizer, range(6, 8)), start_training(8)[0])
    assert not torch.equal(state["exp_avg"], state_before)


def test_a_group_added_later_is_trained_and_probed():
    model = make_model()
    optimizer = make_ungated(model[2:].parameters(), probe_interval=2)
    train_model(model, optimizer, range(3))
    optimizer.add_param_group({"params": model[:2].parameters(), "lr": 0.1})
    train_model(model, optimizer, range(3, 5))
    assert optimizer.state[model[0].weight]["step"] == 2
    assert optimizer.state[model[0].weight]["slice_avg"].any()


def test_a_compiled_step_gives_the_same_weights():
    model, optimizer = start_training(0)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_same_weights(train_model(model, optimizer, range(4)), start_training(4)[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("lr", float("nan")),
        ("lr", "1e-3"),
        ("betas", (0.9, 1.0)),
        ("betas", 0.9),
        ("eps", -1e-8),
        ("weight_decay", float("inf")),
        ("correction_cap", -0.1),
        ("probe_interval", 0),
        ("probe_interval", 2.5),
        ("slice_beta", 1.0),
        ("gate", "open"),
        ("max_grad_norm", 0),
        ("probe_method", "nested"),
        ("seed", -1),
        ("backend", "gpu"),
    ],
)
def test_the_error_for_an_invalid_setting_names_it(name, value):
    with pytest.raises(ValueError, match=name):
        make_ungated(make_model().parameters(), **{name: value})


def test_groups_must_agree_on_the_global_settings():
    model = make_model()
    optimizer = make_ungated(model[0].parameters())
    with pytest.raises(ValueError, match="correction_cap applies to all parameters"):
        optimizer.add_param_group({"params": model[4].parameters(), "correction_cap": 0.5})
    optimizer.add_param_group({"params": model[4].parameters()})
    optimizer.param_groups[1]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="max_grad_norm applies to all parameters"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_unsupported_options_and_sparse_gradients_are_rejected():
    embedding = torch.nn.Embedding(3, 2, sparse=True)
    with pytest.raises(ValueError, match="listed twice"):
        AdamW([embedding.weight] * 2)
    with pytest.raises(ValueError, match="no amsgrad"):
        AdamW([{"params": [embedding.weight], "amsgrad": True}])
    embedding(torch.tensor([1])).sum().backward()
    optimizer = make_ungated(embedding.parameters())
    optimizer.probe(embedding, lambda outputs, _: outputs.sum(), (torch.tensor([1]), None))
    with pytest.raises(TypeError, match="sparse=False"):
        optimizer.step()


@pytest.mark.slow
def test_building_and_stepping_do_not_import_dynamo():
    script = (
        "import sys, torch; from kenian.optim import AdamW;"
        "p = torch.ones(2, requires_grad=True); p.grad = torch.ones(2); AdamW([p]).step();"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


OPTIMIZER_TYPES = [AdamW, Kenian, partial(make_ungated, probe_interval=2), LayerAdaptiveAdamW]


@pytest.mark.parametrize("build", OPTIMIZER_TYPES)
def test_a_step_without_gradients_changes_nothing(build):
    model, expected = make_model(), make_model()
    optimizer = build(model.parameters(), 0.05)
    for steps in (range(3), range(3, 6)):
        model.zero_grad()
        for _ in range(3):
            optimizer.step()
        train_model(model, optimizer, steps)
    assert_same_weights(model, train_model(expected, build(expected.parameters(), 0.05), range(6)))


@pytest.mark.slow
@pytest.mark.parametrize("build", OPTIMIZER_TYPES[:3])
@pytest.mark.parametrize("rebuild", ["add_param_group", "assignment", "reversal"])
def test_rebuilt_parameter_groups_keep_the_state_and_the_probe_schedule(build, rebuild):
    def run_training(should_rebuild):
        model = make_model()
        groups = [list(model[:2].parameters()), list(model[2:].parameters())]
        optimizer = build([{"params": params} for params in groups], 0.05)
        train_model(model, optimizer, range(3))
        if should_rebuild and rebuild == "add_param_group":
            optimizer.param_groups.clear()
            optimizer.step()
            for params in groups:
                optimizer.add_param_group({"params": params})
        elif should_rebuild and rebuild == "assignment":
            settings = {"lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
            optimizer.param_groups = [{"params": params, **settings} for params in groups]
        elif should_rebuild:
            optimizer.param_groups.reverse()
        return train_model(model, optimizer, range(3, 8))

    assert_same_weights(run_training(True), run_training(False), 1e-13)


def test_load_hooks_see_the_callers_format_and_the_loaded_state():
    (model, stopped), probe_counts = start_training(4), []
    resumed = make_ungated(model.parameters())
    resumed.register_load_state_dict_pre_hook(lambda _, saved: saved["nested"])
    resumed.register_load_state_dict_post_hook(
        lambda optimizer: probe_counts.append(optimizer.diagnostics().probes)
    )
    resumed.load_state_dict({"nested": stopped.state_dict()})
    assert probe_counts == [2]
    assert_same_weights(train_model(model, resumed, range(4, 8)), start_training(8)[0])
