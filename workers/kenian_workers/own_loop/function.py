"""Run one attempt of a training function in this process, and classify its exceptions."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kenian.optim import MissingProbeError
from kenian_workers.errors import PluginError
from kenian_workers.own_loop.trial import Trial
from kenian_workers.own_loop.trial_log import Failure, TrialLog, TrialRequest
from kenian_workers.reproducibility.seeding import seed_globally
from kenian_workers.training.faults import describe_error, format_traceback, is_machine_fault


def run_function(
    function: Callable[..., Any],
    request: TrialRequest,
    log: TrialLog,
    on_update: Callable[[], None],
) -> None:
    """Call `function`, and log its result or its error. A machine fault is raised."""
    trial = Trial(request, log, on_update)
    seed_globally(request.seed)
    try:
        with _fork_loaders():
            result = function(trial, **request.settings)
        if isinstance(result, Mapping) and result.keys() >= {"validation", "test"}:
            trial.finish(validation=result["validation"], test=result["test"])
    except Exception as error:
        if is_machine_fault(error):
            raise
        log.append(failure=describe_failure(error))


def describe_failure(error: BaseException) -> Failure:
    if isinstance(error, MissingProbeError):
        message = (
            "The training loop gives its optimizer no batches to probe. Call "
            "`trial.probe(loss_fn, (inputs, targets))` before each step; other arms ignore it."
        )
        return Failure("plug-in", message)
    if isinstance(error, PluginError):
        return Failure("plug-in", str(error))
    message, details = describe_error(error), format_traceback(error)
    return Failure("machine" if is_machine_fault(error) else "settings", message, details)


@contextmanager
def _fork_loaders() -> Iterator[None]:
    """Start `DataLoader` workers by fork, and terminate those that the loop leaves running.

    Under forkserver each worker imports torch again, and cannot import a plug-in's classes.
    """
    start_method = multiprocessing.get_start_method(allow_none=True)
    earlier_children = set(multiprocessing.active_children())
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
        for child in set(multiprocessing.active_children()) - earlier_children:
            child.terminate()
            child.join()
