"""Store what a running task sends back: output, curves, checkpoints and artifacts."""

import logging
import shutil
from contextlib import ExitStack

from kenian_schemas.tasks import Curve
from kenian_services.scheduler.worker_group import CHUNK_BYTES, Heartbeat
from kenian_services.store import Store
from kenian_services.store.files import AtomicFile, Upload
from kenian_services.store.leases import Lease

log = logging.getLogger(__name__)


class TaskFiles:
    """Buffers heartbeat data. After a database error, the next `flush_buffers` retries it."""

    def __init__(self, store: Store, lease: Lease) -> None:
        self.checkpoint_path = store.checkpoints.get_path(lease.job_id, lease.task_id)
        self.checkpoint_directory = self.checkpoint_path.with_suffix(".d")
        self._store, self._lease = store, lease
        self._checkpoint: AtomicFile | None = None
        self._uploads = ExitStack()
        self._upload: Upload | None = None
        self._complete_uploads: list[Upload] = []
        self._output = ""
        self._curves: dict[int, Curve] = {}

    @property
    def is_receiving_checkpoint(self) -> bool:
        return self._checkpoint is not None

    def buffer_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._output += heartbeat.output
        self._curves |= heartbeat.curves
        if (chunk := heartbeat.artifact_chunk) is not None:
            upload = self._upload or self._uploads.enter_context(self._store.artifacts.upload())
            upload.write(chunk)
            self._upload = upload if len(chunk) == CHUNK_BYTES else None
            if self._upload is None:
                self._complete_uploads.append(upload)

    def flush_buffers(self) -> None:
        if self._output or self._curves:
            self._store.trials.record(self._lease, output=self._output, curves=self._curves)
            self._output, self._curves = "", {}
        while self._complete_uploads:
            self._store.references.save_output(self._lease.job_id, self._complete_uploads[0])
            del self._complete_uploads[0]

    def write_checkpoint_chunk(self, chunk: bytes) -> bool:
        """Return whether the checkpoint is now complete. After an `OSError` it is discarded."""
        try:
            self._checkpoint = self._checkpoint or AtomicFile(self.checkpoint_path.parent)
            self._checkpoint.write(chunk)
            if len(chunk) == CHUNK_BYTES:
                return False
            self._checkpoint.publish(self.checkpoint_path.name)
        except OSError:
            self._close_checkpoint()
            raise
        self._close_checkpoint()
        return True

    def discard_checkpoints(self) -> None:
        self._store.checkpoints.discard(self._lease.job_id, self._lease.task_id)
        shutil.rmtree(self.checkpoint_directory, ignore_errors=True)

    def close(self) -> None:
        self._close_checkpoint()
        self._uploads.close()

    def _close_checkpoint(self) -> None:
        if self._checkpoint:
            self._checkpoint.close()
        self._checkpoint = None
