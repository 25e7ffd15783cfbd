"""Build the spec of a job that extends another."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from kenian_schemas.jobs import Extension, Job
from kenian_schemas.results import BenchmarkResult
from kenian_schemas.specs import BenchmarkSpec
from kenian_services.planning.checks import SpecError


def extend_spec(
    job: Job, result_document: str | None, extension: Extension
) -> tuple[BenchmarkSpec, BenchmarkSpec]:
    """Return the new job's spec to resolve, and its spec to record as submitted.

    They differ for `equal: cost`: the resolved spec keeps the step counts from the job's timing. A
    new timing would give different step counts, and no trial could be reused.
    """
    if not isinstance(job.spec, BenchmarkSpec):
        raise SpecError("", f"job {job.id} is a trace job; only a benchmark can be extended")
    if extension.seeds is None and not extension.candidates and extension.budget is None:
        raise SpecError("", "give 'seeds', 'candidates' or 'budget'")
    if extension.seeds is not None:
        _check_seeds(job.spec, result_document, extension.seeds)
    original = BenchmarkSpec.model_validate(job.submitted_spec) if job.submitted_spec else job.spec
    submitted = _apply_extension(original, extension)
    if job.spec.equal == "cost":
        return _apply_extension(job.spec, extension), submitted
    return submitted, submitted


def _check_seeds(spec: BenchmarkSpec, result_document: str | None, seeds: int | list[int]) -> None:
    """Raise if `seeds` omits any of the job's seeds, as when a count was meant as an increment."""

    def expand_seeds(value: int | list[int]) -> set[int]:
        first_seed = spec.first_seed
        return set(value if isinstance(value, list) else range(first_seed, first_seed + value))

    old_seeds = expand_seeds(spec.seeds or [])
    if spec.seeds is None and result_document:
        comparisons = BenchmarkResult.model_validate_json(result_document).comparisons
        old_seeds = {seed for comparison in comparisons for seed in comparison.seeds}
    if missing_seeds := old_seeds - expand_seeds(seeds):
        raise SpecError(
            "seeds",
            f"is the new total, so it must include the job's {len(old_seeds)} seeds; "
            f"seed {min(missing_seeds)} is missing",
        )


def _apply_extension(spec: BenchmarkSpec, extension: Extension) -> BenchmarkSpec:
    document: dict[str, Any] = spec.model_dump(exclude_unset=True)
    document |= extension.model_dump(exclude={"candidates"}, exclude_none=True)
    if extension.candidates:
        arms = [*spec.candidates, *extension.candidates]
        document["candidates"] = [arm.model_dump(exclude_unset=True) for arm in arms]
    if not spec.cache:
        document["cache"] = True
    try:
        return BenchmarkSpec.model_validate(document)
    except ValidationError as error:
        errors = [item | {"loc": ("body", *item["loc"])} for item in error.errors()]
        raise RequestValidationError(errors) from None
