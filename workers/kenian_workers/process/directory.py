"""A worker's temporary directory. It is recreated if deleted, and removed with the worker."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_PREFIX = "kenian-worker-"


class WorkerDirectory:
    """The worker holds a lock on it, so an unlocked directory belongs to a killed worker."""

    def __init__(self, parent: Path | None) -> None:
        self._parent = parent or Path(tempfile.gettempdir())
        self._path: Path | None = None
        self._lock_descriptor: int | None = None

    @property
    def path(self) -> Path:
        if self._path is None or not self._path.is_dir():
            self.remove()
            created = Path(tempfile.mkdtemp(dir=self._parent))
            self._lock_descriptor = os.open(created, os.O_RDONLY)
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX)
            self._path = created.rename(self._parent / f"{_PREFIX}{created.name}")
        return self._path

    def get_file_path(self, name: str) -> Path:
        """Return the path of a completely received file."""
        directory = self.path / "received"
        directory.mkdir(exist_ok=True)
        return directory / name.removeprefix("sha256:")

    def retain_files(self, names: Collection[str]) -> list[str]:
        """Remove every received file except `names`, and return those that are missing."""
        names_by_path = {self.get_file_path(name): name for name in names}
        for path in set(self.path.glob("received/*")) - names_by_path.keys():
            path.unlink(missing_ok=True)
        return [name for path, name in names_by_path.items() if not path.exists()]

    def append_chunk(self, name: str, chunk: bytes, is_last: bool) -> None:
        partial_path = self.get_file_path(f"{name}.part")
        with partial_path.open("ab") as file:
            file.write(chunk)
        if is_last:
            partial_path.rename(self.get_file_path(name))

    def remove(self) -> None:
        if self._path and self._lock_descriptor is not None:
            shutil.rmtree(self._path, ignore_errors=True)
            os.close(self._lock_descriptor)
        self._path = self._lock_descriptor = None

    def remove_orphans(self) -> None:
        """Remove the directories of killed workers."""
        for directory in self._parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(directory)
                finally:
                    os.close(descriptor)
