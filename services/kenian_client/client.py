"""A typed client of the REST API."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from pydantic import TypeAdapter

from kenian_client.connection import Connection
from kenian_client.errors import JobError, KenianError, RequestError, UnreachableError
from kenian_client.exports import NamedTrial, Tracker, export_trials, name_trials
from kenian_client.progress import ProgressDisplay
from kenian_client.reports import Report, write_files, write_report
from kenian_client.spec_file import SpecSource, find_upload_fields, load_spec
from kenian_schemas import limits
from kenian_schemas.catalog import ARTIFACT_ID, Catalog
from kenian_schemas.compare import CompareResult
from kenian_schemas.jobs import Artifact, Job, JobPage, JobPlan, JobSummary, Kind, Status
from kenian_schemas.results import RESULT, Result
from kenian_schemas.trials import TrialPage, TrialRecord, TrialStatus

_RECONNECT_SECONDS = 120


class Client:
    """A client of a Kenian service. Use it in a `with` block, or call `close`.

    Every method raises `UnreachableError` if the service does not answer, and `RequestError` if it
    refuses the request.

    Args:
        url: The service's address. Defaults to `KENIAN_URL`, and then to `http://127.0.0.1:8000`.
        token: The service's token. Defaults to `KENIAN_TOKEN`.

    Raises:
        KenianError: If `url` is not an HTTP or HTTPS address.

    Examples:
        >>> with Client("http://127.0.0.1:8000/") as client:
        ...     client.url
        'http://127.0.0.1:8000'
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._connection = Connection(url, token)
        self._is_in_process = False
        self.url = self._connection.url

    @classmethod
    @contextmanager
    def embedded(
        cls,
        plugins: Sequence[str | Path] = (),
        *,
        dashboard: bool = False,
        in_process: bool = False,
    ) -> Iterator[Self]:
        """Start a local service for the duration of a `with` block, and yield its client.

        Args:
            plugins: Python files that register optimizers or workloads.
            dashboard: Whether to start Ray's dashboard.
            in_process: Whether to run trials in this process, without Ray. Optimizers that this
                process has registered are then available, and `breakpoint()` works.

        Raises:
            KenianError: If a plug-in file does not exist, or the service cannot start.
        """
        from kenian_client.local_service import start_embedded

        with (
            start_embedded(plugins, dashboard=dashboard, in_process=in_process) as service,
            cls(service.url, service.token) as client,
        ):
            client._is_in_process = in_process
            yield client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections."""
        self._connection.close()

    def plan(
        self, spec: SpecSource, *, timing: bool = True, base_directory: Path = Path()
    ) -> JobPlan:
        """Return the minimum and maximum cost of a spec, without running it.

        Args:
            spec: As for `submit`.
            timing: Whether a worker times a few steps, which gives the cost in worker hours.
            base_directory: As for `submit`.
        """
        document = self._upload_local_files(*load_spec(spec, base_directory))
        response = self.request("POST", "plans", json=document, params={"timing": timing})
        return JobPlan.model_validate_json(response)

    def run(self, spec: SpecSource, *, progress: bool = True) -> Result:
        """Submit a job and return its result: `submit`, and then `wait`."""
        return self.wait(self.submit(spec).id, progress=progress)

    def submit(
        self, spec: SpecSource, *, idempotency_key: str | None = None, base_directory: Path = Path()
    ) -> Job:
        """Upload the local files that a spec references, and queue it as a job.

        Args:
            spec: A mapping, a spec model, or the path of a JSON or YAML file.
            idempotency_key: Submissions with the same key create one job. A random key is used by
                default, so a retry after a lost response creates no second job.
            base_directory: The base of relative paths in a mapping or a model. Paths in a file are
                relative to the file's directory.

        Returns:
            The queued job, with its resolved spec and its cost in runs.
        """
        document = self._upload_local_files(*load_spec(spec, base_directory))
        return self._create_job("jobs", document, idempotency_key)

    def extend(
        self,
        job_id: str,
        *,
        seeds: int | list[int] | None = None,
        candidates: Sequence[str | Mapping[str, Any]] = (),
        budget: Mapping[str, float] | None = None,
    ) -> Job:
        """Queue a larger version of a finished benchmark, which reuses its trials.

        Args:
            job_id: The job to extend. It is left unchanged.
            seeds: The new total number of seeds, or a list of them.
            candidates: Arms to add, as optimizer names or mappings.
            budget: The new budget, such as `{"runs": 300}`.

        Returns:
            The new job.
        """
        changes = {"seeds": seeds, "candidates": list(candidates) or None, "budget": budget}
        return self._create_job(f"{_get_job_route(job_id)}/extend", _drop_unset(changes), None)

    def wait(self, job_id: str, *, progress: bool = True) -> Result:
        """Block until a job ends, and return its result.

        Args:
            job_id: The job's id.
            progress: Whether to show the job's cost and progress on standard error.

        Raises:
            JobError: If the job fails or is cancelled.
        """
        display = ProgressDisplay(lambda: self.job(job_id).cost, allow_live=not self._is_in_process)
        with closing(display):
            for job in self.follow(job_id):
                if progress:
                    display.update(job)
        if job.status != "succeeded":
            raise JobError.from_job(self.job(job_id))
        return self.results(job_id)

    def follow(self, job_id: str) -> Iterator[JobSummary]:
        """Yield a job's state at each change until it ends, reconnecting after a restart."""
        has_connected, disconnected_at = False, None
        while True:
            try:
                for event in self._connection.stream_events(f"{_get_job_route(job_id)}/events"):
                    has_connected, disconnected_at = True, None
                    yield (job := JobSummary.model_validate_json(event))
                    if job.finished:
                        return
            except KenianError as error:
                is_transient = error.exit_status == UnreachableError.exit_status
                disconnected_at = disconnected_at or time.monotonic()
                has_timed_out = time.monotonic() - disconnected_at > _RECONNECT_SECONDS
                if has_timed_out or not (has_connected and is_transient):
                    raise
            time.sleep(0.25)

    def job(self, job_id: str) -> Job:
        """Return a job's state, spec and cost."""
        return Job.model_validate_json(self.request("GET", _get_job_route(job_id)))

    def jobs(
        self,
        *,
        status: Status | None = None,
        kind: Kind | None = None,
        name: str | None = None,
        limit: int = 50,
    ) -> list[JobSummary]:
        """Return up to `limit` jobs, newest first. `name` matches names, ids and file names."""
        jobs: list[JobSummary] = []
        query = _drop_unset({"status": status, "kind": kind, "name": name or None})
        while len(jobs) < limit:
            query["limit"] = min(limit - len(jobs), limits.PAGE)
            page = JobPage.model_validate_json(self.request("GET", "jobs", params=query))
            jobs += page.jobs
            if page.next is None:
                break
            query["before"] = page.next
        return jobs

    def list_trials(
        self,
        job_id: str,
        *,
        workload: str | None = None,
        arm: str | None = None,
        status: TrialStatus | None = None,
        details: bool = True,
    ) -> list[TrialRecord]:
        """Return a job's trials, oldest first. It works while the job runs.

        Args:
            job_id: The job's id.
            workload: Only the trials of the workload with this label.
            arm: Only the trials of the arm with this label.
            status: Only the trials with this status.
            details: Whether to include each trial's curve, output and traceback.
        """
        trials: list[TrialRecord] = []
        query = _drop_unset({"workload": workload, "arm": arm, "status": status})
        query |= {"details": details, "limit": limits.PAGE}
        while True:
            response = self.request("GET", f"{_get_job_route(job_id)}/trials", params=query)
            page = TrialPage.model_validate_json(response)
            trials += page.trials
            if page.next is None:
                return trials
            query["after"] = page.next

    def get_trial(self, job_id: str, trial_id: int) -> TrialRecord:
        """Return one trial, with its settings, curve, output and traceback."""
        route = f"{_get_job_route(job_id)}/trials/{trial_id:d}"
        return TrialRecord.model_validate_json(self.request("GET", route))

    def results(self, job_id: str, *, partial: bool = False) -> Result:
        """Return a job's result or, with `partial`, its finished comparisons."""
        query = {"partial": True} if partial else {}
        route = f"{_get_job_route(job_id)}/results"
        return RESULT.validate_json(self.request("GET", route, params=query))

    def report(self, job_id: str) -> Report:
        """Return a job's page with its figures, which a notebook displays."""
        return Report(self.request("GET", f"{_get_job_route(job_id)}/report").decode())

    def save_report(
        self, job_id: str, path: str | Path | None = None, *, overwrite: bool = False
    ) -> Path:
        """Write a job's report with its figures and tables.

        Args:
            job_id: The job's id.
            path: A directory, a `.zip` file, or an `.html` file for the page alone. Defaults to
                the directory `kenian-report-ID`.
            overwrite: Whether to replace existing files.

        Returns:
            The file to open.

        Raises:
            KenianError: If a file exists and `overwrite` is false, or cannot be written.
        """

        def fetch_route(route: str) -> bytes:
            return self.request("GET", f"{_get_job_route(job_id)}/{route}")

        return write_report(fetch_route, Path(path or f"kenian-report-{job_id}"), overwrite)

    def save_weights(
        self, job_id: str, directory: str | Path | None = None, *, overwrite: bool = False
    ) -> list[Path]:
        """Download the weights of a job that ran with `"save_weights": true`.

        Args:
            job_id: The job's id.
            directory: Where to write them. Defaults to `kenian-weights-ID`.
            overwrite: Whether to replace existing files.

        Returns:
            One file for each run, named like `adamw-seed0.safetensors`.

        Raises:
            KenianError: If the job has no weights, or a file exists and `overwrite` is false.
        """
        directory = Path(directory or f"kenian-weights-{job_id}")
        files = {
            directory / f"{name}.safetensors": self._connection.stream_bytes(
                f"artifacts/{trial.outcome.weights}/content"
            )
            for name, (trial, _) in self._name_trials(job_id).items()
            if trial.outcome and trial.outcome.weights
        }
        if not files:
            raise KenianError(f'job {job_id} has no weights; run it with "save_weights": true')
        write_files(files, overwrite)
        return list(files)

    def export(
        self,
        job_id: str,
        to: Tracker,
        directory: str | Path | None = None,
        *,
        verdict_only: bool = False,
    ) -> str:
        """Write a benchmark's finished trials as the runs of an experiment tracker.

        Args:
            job_id: The job's id.
            to: The tracker. Its library must be installed, as by the extra of the same name.
            directory: Where the tracker's files go. Defaults to `kenian-TRACKER`, or for MLflow to
                the server in `MLFLOW_TRACKING_URI` if that is set.
            verdict_only: Whether to leave out the trials that no verdict is computed from.

        Returns:
            The directory or URI to give to the tracker.

        Raises:
            KenianError: If the library is missing, there is no trial to export, or the job has
                been exported there before.
        """
        trials = {
            name: named_trial
            for name, named_trial in self._name_trials(job_id).items()
            if named_trial.is_verdict_run or not verdict_only
        }
        return export_trials(self.job(job_id), trials, to, Path(directory) if directory else None)

    def compare(
        self, table: bytes | str | Path, **options: str | float | bool | list[str] | None
    ) -> CompareResult:
        """Compare the per-seed results in `table` (text or a path). See `CompareOptions`."""
        content = table.read_bytes() if isinstance(table, Path) else table
        response = self.request("POST", "compare", content=content, params=_drop_unset(options))
        return CompareResult.model_validate_json(response)

    def cancel(self, job_id: str) -> Job:
        """Stop a queued or running job."""
        return Job.model_validate_json(self.request("POST", f"{_get_job_route(job_id)}/cancel"))

    def resume(self, job_id: str) -> Job:
        """Queue a failed or cancelled job again. It keeps its finished trials."""
        return Job.model_validate_json(self.request("POST", f"{_get_job_route(job_id)}/resume"))

    def delete(self, job_id: str) -> None:
        """Delete a finished job, and the uploads that no other job references."""
        self.request("DELETE", _get_job_route(job_id))

    def is_up(self) -> bool:
        """Return whether a Kenian service answers at `url`."""
        return self._connection.is_up()

    def catalog(self) -> Catalog:
        """Return the workloads and optimizers that the service can run, with their settings."""
        return TypeAdapter(Catalog).validate_json(self.request("GET", "catalog"))

    def upload(self, path: str | Path) -> Artifact:
        """Upload a file, unless the service already has its content, and return its id."""
        try:
            with open(path, "rb") as file:
                if os.fstat(file.fileno()).st_size > limits.UPLOAD_BYTES:
                    raise KenianError(
                        f"{path} is over the limit of {limits.UPLOAD_BYTES >> 30} GiB"
                    )
                digest = hashlib.file_digest(file, "sha256").hexdigest()
                try:
                    response = self.request("GET", f"artifacts/sha256:{digest}")
                except RequestError as error:
                    if error.status != 404:
                        raise
                    file.seek(0)
                    response = self.request("POST", "artifacts", content=file)
        except OSError as error:
            raise KenianError(f"cannot read {path}: {error.strerror}") from None
        return Artifact.model_validate_json(response)

    def request(self, method: str, route: str, **options: Any) -> bytes:
        """Send a request to a route under `/v1/`, and return the response body."""
        return self._connection.request(method, route, **options)

    def _create_job(self, route: str, document: object, idempotency_key: str | None) -> Job:
        key = idempotency_key or secrets.token_hex(16)
        return Job.model_validate_json(self._connection.post_idempotently(route, document, key))

    def _upload_local_files(self, spec: dict[str, Any], base_directory: Path) -> dict[str, Any]:
        """Replace each local path in `spec` by the id of its upload, and return `spec`."""
        for section, field in find_upload_fields(spec, self.catalog):
            if not re.fullmatch(ARTIFACT_ID, str(section[field])):
                path = base_directory / Path(section[field]).expanduser()
                section[field] = self.upload(path).id
                if isinstance(file_names := spec.setdefault("file_names", {}), dict):
                    display_name = "".join(c if c.isprintable() else " " for c in path.name)
                    file_names.setdefault(section[field], display_name)
        return spec

    def _name_trials(self, job_id: str) -> dict[str, NamedTrial]:
        trials, result = self.list_trials(job_id), None
        with suppress(RequestError):  # a job without a verdict has only tuning trials
            result = self.results(job_id, partial=True)
        return name_trials(trials, result)


def _get_job_route(job_id: str) -> str:
    return f"jobs/{quote(job_id, safe='').replace('.', '%2E')}"


def _drop_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
