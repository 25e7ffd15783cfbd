"""The client's exceptions, each with the command's exit status."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from kenian_schemas.jobs import Job


class KenianError(Exception):
    """The base of the client's exceptions. It is raised directly for invalid input."""

    exit_status = 2


class RequestError(KenianError):
    """The service refused a request. `fields` maps each invalid field to its message."""

    def __init__(self, message: str, status: int, fields: Mapping[str, str]) -> None:
        super().__init__(message)
        self.status = status
        self.fields = dict(fields)
        if status == 409:
            self.exit_status = 1
        elif status in (401, 429) or status >= 500:
            self.exit_status = UnreachableError.exit_status


class JobError(KenianError):
    """A job failed or was cancelled. The traceback of its cause, if any, is attached as a note."""

    exit_status = 1

    @classmethod
    def from_job(cls, job: Job, hint: str = "") -> Self:
        """Return the error of a job that has no result, with `hint` as its last sentence."""
        message = f"job {job.id} {'failed' if job.status == 'failed' else 'was cancelled'}"
        message += f": {job.error}" if job.error else ""
        error = cls(f"{message.rstrip('.')}. {hint}" if hint else message)
        if job.traceback:
            error.add_note(job.traceback.rstrip())
        return error


class UnreachableError(KenianError):
    """The service does not answer, or cannot start."""

    exit_status = 3
