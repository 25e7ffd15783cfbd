import pytest
import torch
from torch import nn

from kenian_schemas.catalog import Choice
from kenian_workers import Split
from tests.workers.toys import register_plugin, register_toy, run_trials

pytestmark = pytest.mark.usefixtures("registry")


class DelayedAdam(torch.optim.Adam):
    """Takes one small ascent step, and then none until step `start`."""

    def step(self):
        self.defaults["steps"] = steps = self.defaults.get("steps", 0) + 1
        if steps > self.defaults["start"]:
            super().step()
        elif steps == 1:
            for p in self.param_groups[0]["params"]:
                p.data.add_(p.grad, alpha=0.1)


def build_delayed_adam(model, lr=0.01, start=0):
    optimizer = DelayedAdam(model.parameters(), lr)
    optimizer.defaults["start"] = start
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["final", "best"])
@pytest.mark.parametrize("packed", [False, True])
def test_tuning_stops_a_failing_trial_but_not_one_that_improves_late(packed, checkpoint):
    workload = Choice(name="friedman-mlp", settings={"steps": 96, "evaluations": 5, "width": 16})
    trials = [(0, {"lr": 0.001}), (0, {"lr": 0.1, "start": 60}), (0, {"lr": 10.0})]
    task = workload, register_plugin(build_delayed_adam), trials, packed
    fast, slow, stopped = run_trials(*task, "tuning", checkpoint=checkpoint)
    assert slow.curve.train_loss[1] > fast.curve.train_loss[1]
    assert slow.validation_loss < fast.validation_loss
    assert (stopped.stopped, stopped.diverged, stopped.gradient_evaluations) == (True, True, 24)
    unstopped = run_trials(*task, "evaluation", checkpoint=checkpoint)[2]
    assert not unstopped.stopped
    assert unstopped.validation_loss > 2 * slow.validation_loss


@pytest.mark.slow
def test_rare_high_loss_batches_do_not_stop_a_pretrained_model():
    def build_trained_model():
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model

    inputs = torch.ones(320, 1)
    data = Split(inputs, inputs + 0.01 + (torch.arange(320)[:, None] % 10 == 0))
    splits = dict.fromkeys(("train", "validation", "test"), data)
    recipe = {"steps": 320, "batch_size": 1}
    workload = register_toy(
        build_trained_model, recipe, loss_fn=nn.MSELoss(), classification=False, **splits
    )
    trials = [(seed, {"lr": 1e-5}) for seed in range(3)]
    assert not any(
        outcome.stopped for outcome in run_trials(workload, "adamw", trials, False, "tuning")
    )
