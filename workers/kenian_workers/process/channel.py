"""The state that a running task shares with the thread that answers heartbeats."""

import threading
from collections import deque
from pathlib import Path
from typing import BinaryIO, Protocol

from kenian_schemas.tasks import Curve
from kenian_workers.process.messages import CHUNK_BYTES, Heartbeat

MAX_BUFFERED_CHARACTERS = 1 << 16


class TaskStopped(BaseException):
    """A `BaseException`, so that `except Exception` in a plug-in does not catch it."""


class Channel(Protocol):
    """The callbacks of a task's `Context`."""

    def report_progress(self, fraction: float) -> None: ...
    def report_curve(self, trial_index: int, curve: Curve) -> None: ...
    def is_checkpoint_due(self) -> bool: ...
    def save_checkpoint(self, path: Path) -> None: ...
    def save_artifact(self, path: Path) -> None: ...


class TaskChannel:
    """Buffers a task's output, curves and files until `take_heartbeat` returns them.

    Attributes:
        checkpoint_request: The id of the pending checkpoint request, or 0.
    """

    def __init__(self) -> None:
        self.should_stop = False
        self.checkpoint_request = 0
        self._sent_checkpoint_count = 0
        self._progress, self._report_count = 0.0, 0
        self._output_head = self._output_tail = ""
        self._omitted_count = 0
        self._curves: dict[int, Curve] = {}
        self._checkpoint: BinaryIO | None = None
        self._artifacts: deque[BinaryIO] = deque()
        self._condition = threading.Condition()

    def set_progress(self, fraction: float) -> None:
        self._progress = fraction
        self._report_count += 1

    def report_progress(self, fraction: float) -> None:
        self.set_progress(fraction)
        if self.should_stop:
            raise TaskStopped

    def report_curve(self, trial_index: int, curve: Curve) -> None:
        with self._condition:
            self._curves[trial_index] = curve

    def is_checkpoint_due(self) -> bool:
        return bool(self.checkpoint_request) and self._checkpoint is None

    def save_checkpoint(self, path: Path) -> None:
        with self._condition:
            file = _open_and_unlink(path)
            if self._checkpoint is None:
                self._checkpoint = file
            else:  # the previous one is partly sent
                file.close()

    def save_artifact(self, path: Path) -> None:
        self._artifacts.append(_open_and_unlink(path))

    def append_output(self, text: str) -> None:
        """Keep the first and the last half of `MAX_BUFFERED_CHARACTERS`."""
        half = MAX_BUFFERED_CHARACTERS // 2
        with self._condition:
            free_count = half - len(self._output_head)
            self._output_head += text[:free_count]
            tail = self._output_tail + text[free_count:]
            self._omitted_count += max(0, len(tail) - half)
            self._output_tail = tail[-half:]

    def take_heartbeat(self, request_checkpoint: bool = False, stop: bool = False) -> Heartbeat:
        """Return the task's state, and empty the buffers.

        While `request_checkpoint` is true, each call returns the next chunk of a checkpoint, once
        the task has saved one. Artifacts go first, since a checkpoint may refer to them.
        """
        with self._condition:
            self.should_stop |= stop
            artifact_chunk = checkpoint_chunk = None
            if self._artifacts:
                artifact_chunk = self._artifacts[0].read(CHUNK_BYTES)
                if len(artifact_chunk) < CHUNK_BYTES:
                    self._artifacts.popleft().close()
            elif self._checkpoint is None:
                self.checkpoint_request = request_checkpoint * (self._sent_checkpoint_count + 1)
            else:
                if request_checkpoint:
                    checkpoint_chunk = self._checkpoint.read(CHUNK_BYTES)
                if checkpoint_chunk is None or len(checkpoint_chunk) < CHUNK_BYTES:
                    self._checkpoint.close()
                    self._checkpoint, self.checkpoint_request = None, 0
                    self._sent_checkpoint_count += 1
            self._condition.notify_all()
            output, curves = self.take_output()
            return Heartbeat(
                self._progress, self._report_count, output, curves, checkpoint_chunk, artifact_chunk
            )

    def take_output(self) -> tuple[str, dict[int, Curve]]:
        """Return the output and the curves since the last call."""
        with self._condition:
            marker = (
                f"\n[{self._omitted_count:,} characters omitted]\n" if self._omitted_count else ""
            )
            output, curves = self._output_head + marker + self._output_tail, self._curves
            self._output_head = self._output_tail = ""
            self._omitted_count, self._curves = 0, {}
            return output, curves

    def wait_for_artifacts(self) -> None:
        """Block until heartbeats have taken every artifact, or the task is stopped."""
        with self._condition:
            self._condition.wait_for(lambda: self.should_stop or not self._artifacts)

    def close_files(self) -> None:
        with self._condition:
            for file in filter(None, [self._checkpoint, *self._artifacts]):
                file.close()
            self._checkpoint = None
            self._artifacts.clear()


def _open_and_unlink(path: Path) -> BinaryIO:
    """Open the file so that its space is freed as soon as it is closed."""
    file = path.open("rb")
    path.unlink()
    return file
