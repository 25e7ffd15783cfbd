"""The object through which a user's own loop gets its optimizer and reports its results."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kenian.introspection import read_signature
from kenian.objective import Batch, LossFn, count_rows, take_rows
from kenian_schemas.catalog import Choice
from kenian_workers.errors import PluginError
from kenian_workers.optimizers.building import build_optimizer
from kenian_workers.own_loop.trial_log import Evaluation, Progress, TrialLog, TrialRequest
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.hashes import hash_weights
from kenian_workers.reproducibility.seeding import derive_seed

PROBE_FRACTION = 0.25
UPDATE_INTERVAL_SECONDS = 0.25
_STATE_KEY = "kenian_trial"

type Measurement = SupportsFloat | Mapping[str, SupportsFloat]
"""A loss, or metrics by name with "loss" among them."""


class Trial:
    """One run of one arm. A training function receives it, and a script calls `get_trial`.

    Attributes:
        seed: The source of all randomness. The global generators are already seeded with it.
        device: The device to train on; in a command, this rank's.
        settings: The workload's settings, without `steps`.
    """

    def __init__(
        self, request: TrialRequest, log: TrialLog, on_update: Callable[[], None] = lambda: None
    ) -> None:
        self.seed, self.device = request.seed, torch.device(request.device)
        self.settings = request.settings
        self._request, self._log, self._on_update = request, log, on_update
        self._capabilities = OPTIMIZERS[request.optimizer].capabilities
        self._progress = Progress()
        self._optimizer: Any = None
        self._random_state: Tensor | None = None
        self._last_rates: list[float] = []
        self._last_probed_step = -1
        self._started_at = self._logged_at = self._updated_at = time.perf_counter()

    @property
    def steps(self) -> int:
        """The number of optimizer steps to train for."""
        self._progress.were_steps_read = True
        return self._request.steps

    @property
    def checkpoint_directory(self) -> Path:
        """A directory that is empty at first, and keeps its files if the trial is restarted."""
        self._request.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        return self._request.checkpoint_directory

    @property
    def create_graph(self) -> bool:
        """Whether the optimizer needs `loss.backward(create_graph=True)`."""
        declared = self._capabilities.create_graph
        return bool(getattr(self._optimizer, "create_graph", 0) if declared is None else declared)

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """Build the arm's optimizer with this trial's settings, and start the clock.

        Args:
            model: The model to train. It may be compiled or a `DistributedDataParallel`.

        Returns:
            The optimizer. Each parameter group has its `initial_lr`, for a schedule to scale.
        """
        self._model, progress = model, self._progress
        progress.initial_weights_hash = progress.initial_weights_hash or hash_weights(model)
        arm = Choice(name=self._request.optimizer, settings=self._request.optimizer_settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, "building"))
            optimizer = self._optimizer = build_optimizer(_unwrap_model(model), arm)
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), int | float):
                group.setdefault("initial_lr", group["lr"])
        self._initial_rates = self._last_rates = self._get_rates()
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        self._extend_state_dict(optimizer)
        forward = _unwrap_model(model).forward
        if hasattr(optimizer, "attach") and "labels" in read_signature(forward).parameters:
            optimizer.attach(model, share=PROBE_FRACTION)
        if hasattr(optimizer, "eval"):
            _unwrap_model(model).register_forward_pre_hook(self._synchronize_mode)
        if not progress.step_count:
            self._started_at = time.perf_counter()
        return optimizer

    def probe(self, loss_fn: LossFn | None, batch: Batch) -> None:
        """Before a step, pass a quarter of `batch` to an optimizer that probes. Others ignore it.

        Args:
            loss_fn: `loss_fn(model(inputs), targets)`, or None if the model returns its loss.
            batch: `(inputs, targets)`. With gradient accumulation, pass every micro-batch.
        """
        probe_use, step = self._capabilities.probes, self._progress.step_count
        if probe_use == "never" or (probe_use == "single" and step == self._last_probed_step):
            return
        if hasattr(self._optimizer, "probe") and getattr(self._optimizer, "probe_due", True):
            self._last_probed_step = step
            row_count = math.ceil(PROBE_FRACTION * (count_rows(batch) or 1))
            self._optimizer.probe(self._model, loss_fn, take_rows(batch, slice(row_count)))

    def report(
        self,
        step: int,
        *,
        validation: Measurement | None = None,
        test: Measurement | None = None,
        train: SupportsFloat | None = None,
    ) -> None:
        """Add a point to the trial's curves. In a command, only rank 0's calls count.

        Args:
            step: The number of steps taken so far.
            validation: The validation loss, or a mapping of metrics.
            test: The same on the test data, which `"checkpoint": "best"` needs.
            train: The training loss.

        Raises:
            PluginError: If a value is not one number.
        """
        train_loss = _read_metrics(train).get("loss", math.nan)
        metrics = _read_metrics(validation), _read_metrics(test)
        report = Evaluation(int(step), self._progress.seconds, train_loss, *metrics)
        self._log.reports[report.step] = report
        request = self._request
        if request.saves_weights and request.selects_best:
            self._save_weights("best", self._log.select_best(request) is report)
        self._write_log(report=report)

    def finish(self, *, validation: Measurement, test: Measurement) -> None:
        """Report the final result. In a command, only rank 0's call counts.

        Args:
            validation: The validation loss, or a mapping of metrics. Tuning reads only this.
            test: The same on the test data, which decides the verdict.

        Raises:
            PluginError: If a value is not one number.
        """
        step = max([self._progress.step_count, *self._log.reports])
        train_loss = self._log.reports[step].train if step in self._log.reports else math.nan
        metrics = _read_metrics(validation), _read_metrics(test)
        self._save_weights("final", self._request.saves_weights)
        self._write_log(result=Evaluation(step, self._progress.seconds, train_loss, *metrics))

    def _write_log(self, **evaluations: Evaluation) -> None:
        self._log.append(progress=self._progress, **evaluations)
        self._logged_at = self._updated_at = time.perf_counter()
        self._on_update()

    def _save_weights(self, checkpoint: Literal["best", "final"], is_needed: bool) -> None:
        if is_needed and self._optimizer is not None:
            from safetensors.torch import save_file

            state = _unwrap_model(self._model).state_dict()
            state = {name: value for name, value in state.items() if isinstance(value, Tensor)}
            # safetensors rejects tied weights, so each tensor is copied.
            copies = {key: value.to("cpu", copy=True).contiguous() for key, value in state.items()}
            path = self._request.get_weights_path(checkpoint)
            save_file(copies, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)

    def _extend_state_dict(self, optimizer: Any) -> None:
        """Add the progress to the `state_dict`. It wraps methods, as subclasses may skip hooks."""
        get_state, load_state = optimizer.state_dict, optimizer.load_state_dict

        def get_state_with_progress() -> dict[str, Any]:
            return {**get_state(), _STATE_KEY: json.dumps(asdict(self._progress))}

        def load_state_with_progress(state_dict: Mapping[str, Any]) -> None:
            load_state({key: value for key, value in state_dict.items() if key != _STATE_KEY})
            if _STATE_KEY in state_dict:
                were_steps_read = self._progress.were_steps_read
                self._progress = Progress(**json.loads(state_dict[_STATE_KEY]))
                self._progress.were_steps_read |= were_steps_read
                self._started_at = time.perf_counter() - self._progress.seconds
            self._last_rates = self._get_rates()

        optimizer.state_dict = get_state_with_progress
        optimizer.load_state_dict = load_state_with_progress

    def _get_rates(self) -> list[float]:
        """Return each group's rate, with 0 for a tensor, since reading one would synchronize."""
        rates = (group.get("lr") for group in self._optimizer.param_groups)
        return [rate if isinstance(rate, int | float) else 0.0 for rate in rates]

    def _track_schedule(self) -> None:
        progress, rates = self._progress, self._get_rates()
        has_rate_changed = rates != self._last_rates and len(rates) == len(self._last_rates)
        if has_rate_changed or progress.step_count:
            pairs = zip(rates, self._initial_rates, strict=False)
            factors = [float(rate / initial) for rate, initial in pairs if initial]
            peaks = progress.peak_rate_factors or factors
            progress.peak_rate_factors = list(map(max, peaks, factors))
        if has_rate_changed and rates[0] and progress.first_scheduled_rate is None:
            progress.first_scheduled_rate = float(rates[0])
            self._write_log()

    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Switch to the optimizer's own random state for the step, unless it has a closure."""
        self._track_schedule()
        if hasattr(self._optimizer, "train"):
            self._optimizer.train()
        if all(argument is None for argument in (*args[1:], *kwargs.values())):
            self._random_state = torch.get_rng_state()
            seed = derive_seed(self.seed, "optimizer") + self._progress.step_count
            torch.default_generator.manual_seed(seed)

    def _after_step(self, *_: object) -> None:
        progress = self._progress
        if self._random_state is not None:
            torch.set_rng_state(self._random_state)
        self._random_state, self._last_rates = None, self._get_rates()
        progress.step_count += 1
        is_first_or_last = progress.step_count in (1, self._request.steps)
        if self.device.type != "cpu" and is_first_or_last:
            torch.accelerator.synchronize()
        now = time.perf_counter()
        progress.seconds = now - self._started_at
        if progress.step_count == 1:
            progress.first_step_seconds = progress.seconds
        # The log's interval grows with the run, so that a long run's log stays small.
        log_interval = max(UPDATE_INTERVAL_SECONDS, progress.seconds / 1000)
        if is_first_or_last or now - self._logged_at > log_interval:
            self._write_log()
        elif now - self._updated_at > UPDATE_INTERVAL_SECONDS:
            self._updated_at = now
            self._on_update()

    def _synchronize_mode(self, model: nn.Module, _: object) -> None:
        """Match the optimizer's mode to the model's: Schedule-Free evaluates other weights."""
        if model is _unwrap_model(self._model):  # a copy of the model has this hook too
            is_training = model.training and torch.is_grad_enabled()
            (self._optimizer.train if is_training else self._optimizer.eval)()


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Remove the wrappers of `torch.compile` and DDP, which change the parameters' names."""
    model = dict(model.named_children()).get("_orig_mod", model)
    is_parallel = isinstance(model, nn.parallel.DistributedDataParallel)
    return _unwrap_model(model.get_submodule("module")) if is_parallel else model


def _read_metrics(measurement: Measurement | None) -> dict[str, float]:
    values = measurement if isinstance(measurement, Mapping) else {"loss": measurement}
    try:
        return {
            name: float(value.detach() if isinstance(value, Tensor) else value)
            for name, value in values.items()
            if value is not None
        }
    except (TypeError, ValueError, RuntimeError) as error:
        raise PluginError(f"A loss or a metric must be one number: {error}") from error
