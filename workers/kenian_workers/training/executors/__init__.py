"""Execute a function of fixed buffers: eagerly, as a CPU replay or as a CUDA graph."""

import pickle
import random
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from kenian_workers.torch_private import copy_tensors
from kenian_workers.training.executors.cuda_graph import MAX_MEMORY_FRACTION, capture_cuda_graph

type Function = Callable[[], Sequence[Tensor]]
type Capture = Callable[[Function, Sequence[Tensor]], Function]

CAPTURE_BY_DEVICE: dict[str, Capture] = {"cuda": capture_cuda_graph}
CHECKED_CALLS = 3


class Executor:
    """Calls `function`, or replays a capture of it that equals eager execution bit for bit.

    The first `CHECKED_CALLS` calls run both from the same state. `get_tensors` returns all that
    `function` reads or writes, and `get_signature` all else that a capture freezes. If the check
    fails, an address moves or the signature changes, execution is eager from then on, and
    `fallbacks` gives the cause. A replay overwrites the results of the previous one.
    """

    def __init__(
        self,
        function: Function,
        get_tensors: Callable[[], list[Tensor]],
        capture: Capture | None,
        label: str,
        model: nn.Module,
        get_signature: Callable[[], object] = tuple,
    ) -> None:
        self._function, self._get_tensors, self._capture = function, get_tensors, capture
        self._label, self._model, self._get_signature = label, model, get_signature
        self._replay: Function | None = None
        self._signature: object = None
        self._check_count = 0
        self.fallbacks: list[str] = []
        self.setup_seconds = 0.0

    @property
    def is_eager(self) -> bool:
        return self._capture is None

    def __call__(self) -> Sequence[Tensor]:
        if self._capture is None:
            return self._function()
        tensors = self._get_tensors()
        signature = [tensor.data_ptr() for tensor in tensors], self._get_signature()
        if self._replay is not None and signature != self._signature:
            self.reject_capture(
                "tensor addresses, batch shapes, hooks or modes changed between steps"
            )
            return self._function()
        if self._replay is not None and self._check_count == CHECKED_CALLS:
            return self._replay()
        start_time, self._signature = time.perf_counter(), signature
        self._check_count += 1
        results = self._check_replay(self._capture, [tensor.detach() for tensor in tensors])
        self.setup_seconds += time.perf_counter() - start_time
        return results

    def _check_replay(self, capture: Capture, tensors: list[Tensor]) -> Sequence[Tensor]:
        device = tensors[0].device
        generator = torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
            copy_bytes = 2 * sum(tensor.nbytes for tensor in tensors)
            if copy_bytes > MAX_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]:
                self.reject_capture("the GPU has too little memory for the check of the replay")
                return self._function()
        initial_values, generator_state = [*map(Tensor.clone, tensors)], generator.get_state()

        def roll_back() -> None:
            copy_tensors(tensors, initial_values)
            generator.set_state(generator_state)

        host_state = get_host_state(self._model, device)
        eager_results = self._function()
        if get_host_state(self._model, device) != host_state:
            self.reject_capture(
                "the model changes its attributes or draws random numbers on the host"
            )
            return eager_results
        eager_values = [*map(Tensor.clone, tensors)]
        try:
            if self._replay is None:
                roll_back()
                self._replay = capture(self._function, tensors)
        except RuntimeError as error:
            self.reject_capture(f"the capture failed: {str(error).splitlines()[0]}")
        else:
            roll_back()
            results = self._replay()
            pairs = zip([*results, *tensors], [*eager_results, *eager_values], strict=True)
            if all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs):
                return results
            self.reject_capture("the replay differs from eager execution")
        copy_tensors(tensors, eager_values)
        return eager_results

    def reject_capture(self, cause: str) -> None:
        self._capture = self._replay = None
        self.fallbacks.append(f"{self._label} ran eagerly, without a graph or a replay: {cause}.")


def get_host_state(model: nn.Module, device: torch.device) -> list[object]:
    """Return the state that a replay cannot advance: numeric attributes and host generators."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    return [
        [value for value in attributes if isinstance(value, int | float)],
        random.getstate(),
        pickle.dumps(np.random.get_state()),
        None if device.type == "cpu" else torch.get_rng_state().tolist(),
    ]
