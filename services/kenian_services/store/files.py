"""Artifacts (uploads and saved weights), addressed by content, and checkpoints of tasks."""

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kenian_schemas.jobs import Artifact

_ID_PREFIX = "sha256:"
_TEMPORARY_PREFIX = ".part-"
_RESERVED_BYTES = 64 << 20  # disk space kept free for the database
_LOCK_DELAY_SECONDS = 2  # a temporary file younger than this may not be locked yet


def is_locked(path: Path) -> bool:
    """Return whether any process, even a suspended one, holds an exclusive lock on `path`."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def make_private(*paths: Path) -> None:
    """Remove group and other permissions from each path that exists and this user owns."""
    for path in paths:
        with suppress(OSError):
            path.chmod(path.stat().st_mode & 0o700)


class AtomicFile:
    """A temporary file that is deleted unless published, so no reader sees a partial file."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=directory, prefix=_TEMPORARY_PREFIX)
        self._path, self._file = Path(name), os.fdopen(descriptor, "wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def write(self, chunk: bytes) -> None:
        disk = shutil.disk_usage(self._path.parent)
        if disk.free - len(chunk) < min(_RESERVED_BYTES, disk.total // 10):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._file.write(chunk)

    def flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self, name: str) -> None:
        self.flush()
        self._path.replace(self._path.with_name(name))

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError):  # on a full disk, flushing the discarded buffer fails
            self._file.close()


class Upload:
    """An artifact that is being written."""

    def __init__(self, file: AtomicFile) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._hash.update(chunk)
        self.size += len(chunk)

    def flush(self) -> None:
        self._file.flush()

    def publish(self) -> Artifact:
        digest = self._hash.hexdigest()
        self._file.publish(digest)
        return Artifact(id=_ID_PREFIX + digest, size=self.size)


class Artifacts:
    """A content-addressed file store. Callers must pass ids that match `ARTIFACT_ID`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextmanager
    def upload(self) -> Iterator[Upload]:
        with closing(AtomicFile(self._directory)) as file:
            yield Upload(file)

    def remove_orphans(self) -> None:
        """Remove the temporary files of uploads whose process was killed."""
        for path in self._directory.glob(f"{_TEMPORARY_PREFIX}*"):
            with suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if age > _LOCK_DELAY_SECONDS and not is_locked(path):
                    path.unlink()

    def get_path(self, artifact_id: str) -> Path:
        return self._directory / artifact_id.removeprefix(_ID_PREFIX)

    def find(self, artifact_id: str) -> Artifact | None:
        try:
            return Artifact(id=artifact_id, size=self.get_path(artifact_id).stat().st_size)
        except FileNotFoundError:
            return None

    def list_all(self) -> list[Artifact]:
        paths = sorted(self._directory.glob("[0-9a-f]*"))
        return [artifact for path in paths if (artifact := self.find(_ID_PREFIX + path.name))]

    def delete(self, artifact_id: str) -> None:
        self.get_path(artifact_id).unlink(missing_ok=True)


class Checkpoints:
    """One file per task. Tasks are deterministic, so any attempt can resume from it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, job_id: str, task_id: int) -> Path:
        return self._directory / job_id / str(task_id)

    def discard(self, job_id: str, task_id: int) -> None:
        with suppress(OSError):
            self.get_path(job_id, task_id).unlink()

    def discard_job(self, job_id: str) -> None:
        shutil.rmtree(self._directory / job_id, ignore_errors=True)

    def list_job_ids(self) -> list[str]:
        return [path.name for path in self._directory.glob("*")]
