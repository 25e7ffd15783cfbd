"""Turn a submitted spec into a job that can be stored."""

from fnmatch import fnmatchcase

from kenian_schemas.catalog import Catalog
from kenian_schemas.specs import BenchmarkSpec, JobSpec
from kenian_services.api.backend import Backend
from kenian_services.planning.checks import SpecError
from kenian_services.planning.planner import estimate_cost
from kenian_services.planning.resolution import list_references, list_warnings, resolve_spec
from kenian_services.store.jobs import Submission

_MAX_NAME_LENGTH = 200


def validate_job(submitted: JobSpec, catalog: Catalog, backend: Backend) -> Submission:
    """Resolve a spec, and check that its uploads exist and its hub models are allowed."""
    spec = resolve_spec(submitted, catalog)
    if spec.workers_per_trial > 1 and 0 < (spec.resources.gpus or 0) <= 0.5:
        raise SpecError(
            "resources.gpus", "two ranks of a trial cannot share a GPU; give each 1, or 0 for CPUs"
        )
    for field, model in list_references(spec, catalog, "hub_model"):
        if not any(fnmatchcase(model, allowed) for allowed in backend.settings.hub_models):
            raise SpecError(
                field, f"this service may not load {model}; its operator sets KENIAN_HUB_MODELS"
            )
    uploads = dict(list_references(spec, catalog, "artifact"))
    for field, upload in uploads.items():
        if backend.store.artifacts.find(upload) is None:
            raise SpecError(field, f"there is no upload {upload}; send it to POST /v1/artifacts")
    names = {upload: name for upload, name in spec.file_names.items() if upload in uploads.values()}
    spec = spec.model_copy(update={"file_names": names})
    return Submission(
        spec=spec,
        submitted=submitted,
        name=spec.name or _build_default_name(spec)[:_MAX_NAME_LENGTH],
        queue=backend.queue,
        warnings=list_warnings(spec),
        artifacts=uploads.values(),
        cost=estimate_cost(spec, {}).cost,
    )


def _build_default_name(spec: JobSpec) -> str:
    workloads = ", ".join(workload.title for workload in spec.suite)
    if spec.file_names:
        workloads += f" ({', '.join(spec.file_names.values())})"
    if isinstance(spec, BenchmarkSpec):
        candidates = ", ".join(candidate.title for candidate in spec.candidates)
        return f"{candidates} against {spec.baseline.title} on {workloads}"
    return f"{spec.operator} trace of {workloads}"
