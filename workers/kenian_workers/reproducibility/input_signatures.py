"""Signatures of the inputs that a trial can read: strings that change when the input does."""

import hashlib
import os
import stat
from pathlib import Path
from typing import Literal

type InputKind = Literal[
    "content", "status", "listing", "directory", "variable", "external", "untracked"
]
"""A file by its bytes, or by its size and times; a directory by its entries' names, or by their
sizes and times too; an environment variable; another program or host; anything else."""

MISSING = "missing"


def compute_signature(kind: InputKind, path: str) -> str:
    """Return the current signature of a file or directory, or `MISSING` if it cannot be read."""
    try:
        if kind == "content":
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        if kind == "status":
            return _format_status(Path(path).stat())
        with os.scandir(path) as entries:
            lines = sorted(
                f"{entry.name} {_format_status(entry.stat()) if kind == 'directory' else ''}"
                for entry in entries
                if entry.name != "__pycache__"
            )
    except OSError:
        return MISSING
    return hashlib.sha256(os.fsencode("\0".join(lines))).hexdigest()


def _format_status(status: os.stat_result) -> str:
    """Format a file's status. Its change time reveals a write that restored the mtime."""
    if stat.S_ISDIR(status.st_mode):
        return "directory"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
