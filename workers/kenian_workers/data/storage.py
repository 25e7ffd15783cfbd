"""The directories of data sets, and atomic downloads into them."""

import os
from collections.abc import Callable
from pathlib import Path

from kenian_workers.errors import InputError

DOWNLOAD_TIMEOUT_SECONDS = 30


def get_home_directory() -> Path:
    return Path(os.environ.get("KENIAN_HOME") or "~/.kenian").expanduser()


def get_dataset_directory(name: str) -> Path:
    """Return the directory `name` in `KENIAN_DATA_DIR`, or else in `KENIAN_HOME/data`."""
    root = os.environ.get("KENIAN_DATA_DIR") or get_home_directory() / "data"
    return Path(root).expanduser() / name


def find_file(directory: Path, name: str) -> Path | None:
    """Find `name` in `directory` or one level below, where archives and hub tools put it."""
    candidates = (directory / name, *sorted(directory.glob(f"*/{name}")))
    return next((path for path in candidates if path.is_file()), None)


def create_once(path: Path, write: Callable[[Path], object]) -> None:
    """Create `path` atomically with `write` if it is missing. Concurrent callers block."""
    from filelock import FileLock

    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        partial_path = path.with_name(f".{path.name}.partial")
        try:
            write(partial_path)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def download_file(url: str, path: Path, max_bytes: int) -> None:
    """Save `url` as `path`. Any failure of the transfer is an OSError."""
    import httpx2 as httpx

    try:
        with (
            httpx.stream(
                "GET", url, follow_redirects=True, timeout=DOWNLOAD_TIMEOUT_SECONDS
            ) as response,
            path.open("wb") as file,
        ):
            if response.is_error:
                raise OSError(f"{url} returned HTTP status {response.status_code}")
            for chunk in response.iter_raw():
                file.write(chunk)
                if file.tell() > max_bytes:
                    raise OSError(f"{url} sent more than the {max_bytes:,} bytes expected")
    except httpx.HTTPError as error:
        raise OSError(f"{url}: {error}") from error


def fetch_hub_file(repo_id: str, name: str, repo_type: str, revision: str | None = None) -> Path:
    """Return a file's path in the Hugging Face cache, downloading it. Failures raise OSError."""
    from huggingface_hub import hf_hub_download

    endpoint = os.environ.get("HF_ENDPOINT")
    try:
        return Path(
            hf_hub_download(
                repo_id, name, repo_type=repo_type, revision=revision, endpoint=endpoint
            )
        )
    except Exception as error:  # the client propagates its HTTP library's exceptions
        raise OSError(str(error).strip().partition("\n")[0]) from error


def make_missing_data_error(title: str, directory: Path, cause: object, remedy: str) -> InputError:
    """Return the error for a data set that is not on disk and could not be downloaded."""
    return InputError(
        f"{title} is not in {directory} and could not be downloaded ({cause}). {remedy} "
        f"To keep it elsewhere, set KENIAN_DATA_DIR to the directory that holds {directory.name}/."
    )
