"""Display a report in a notebook, and write downloaded files."""

import io
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

from kenian_client.errors import KenianError
from kenian_schemas.display.notebook import build_mime_bundle
from kenian_schemas.result_parts import Displayable

PAGE_NAME = "report.html"

Displayable.show = build_mime_bundle


@dataclass(frozen=True)
class Report:
    """A self-contained page. A notebook displays it in a sandboxed frame."""

    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox srcdoc="{escape(self.html)}" style="{style}"></iframe>'


def write_report(fetch_route: Callable[[str], bytes], target: Path, overwrite: bool) -> Path:
    """Write a page, an archive or a directory, by the suffix of `target`. Return the main file."""
    route = {".html": "report", ".htm": "report", ".zip": "report.zip"}.get(target.suffix.lower())
    if route:
        write_files({target: [fetch_route(route)]}, overwrite)
        return target
    with zipfile.ZipFile(io.BytesIO(fetch_route("report.zip"))) as archive:
        # Only a member's base name is used, so that no file is written outside `target`.
        files = {target / Path(name).name: [archive.read(name)] for name in archive.namelist()}
    write_files(files, overwrite)
    return target / PAGE_NAME


def write_files(files: Mapping[Path, Iterable[bytes]], overwrite: bool) -> None:
    """Write each file's chunks to a temporary path, and rename it atomically when complete."""
    try:
        for path in files:
            if path.exists() and not overwrite:
                raise KenianError(f"{path} exists; choose another output, or replace it by --force")
        for path, chunks in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as staging_directory:
                with (staged_path := Path(staging_directory, path.name)).open("wb") as file:
                    file.writelines(chunks)
                staged_path.replace(path)
    except OSError as error:
        raise KenianError(f"cannot write {path}: {error.strerror}") from None
