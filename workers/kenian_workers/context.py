"""The context that the executing process passes to a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from kenian_schemas.tasks import Curve


@dataclass(frozen=True)
class Context:
    """The device, files and callbacks of one task. The defaults run it stand-alone on the CPU.

    Attributes:
        device: The PyTorch device to compute on.
        artifacts: The local copy of each upload that the task names, by artifact id.
        report_progress: Called with the completed fraction at every step or probe. It is cheap,
            and raises a `BaseException` when the task must stop.
        group: The process group whose ranks all run this task with the same `resume_path`. Rank
            0's outcome is the task's, and only rank 0 saves checkpoints and artifacts.
        resume_path: A file that an earlier attempt passed to `save_checkpoint`.
        is_checkpoint_due: Whether to save a checkpoint now. Training calls it before every step.
        save_checkpoint: Takes ownership of a new file, from which the task can resume in any
            process. The scheduler may stop the task once it has stored the file.
        temporary_directory: The worker's temporary directory, in which to create such files.
        job: The job's id. A plug-in workload reads its data again for each job, or, without an
            id, after each inspection.
        save_artifact: Takes ownership of a file that the task produced. Its artifact id is its
            SHA-256 digest.
        report_curve: Receives a trial's index in the task and its curve so far, at each
            evaluation.
        checkpoint_directory: A directory for the user's own checkpoints, created on first use by
            the task. It is the same at every attempt with the same code and data, and is removed
            when the task or its job ends. The task's trials share it.
        gpu_count: The number of visible GPUs that the task may use; above 1 only for a command.
    """

    device: str = "cpu"
    artifacts: Mapping[str, Path] = field(default_factory=dict)
    report_progress: Callable[[float], None] = lambda fraction: None
    group: "ProcessGroup | None" = None
    resume_path: Path | None = None
    is_checkpoint_due: Callable[[], bool] = lambda: False
    save_checkpoint: Callable[[Path], None] = Path.unlink
    temporary_directory: Path | None = None
    job: str | None = None
    save_artifact: Callable[[Path], None] = Path.unlink
    report_curve: Callable[[int, "Curve"], None] = lambda trial_index, curve: None
    checkpoint_directory: Path | None = None
    gpu_count: int = 0
