"""Uploads and saved weights, addressed by their content."""

import errno
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from starlette.requests import ClientDisconnect

from kenian.tables import TableError, read_names
from kenian_schemas import limits
from kenian_schemas.catalog import ARTIFACT_ID
from kenian_schemas.jobs import Artifact
from kenian_services.api.backend import UsesBackend
from kenian_services.api.problems import describe_content, describe_errors

router = APIRouter(tags=["artifacts"])

_MEDIA_TYPE = "application/octet-stream"
_ENCODINGS = r"^(utf-8|utf-16|cp125[0-8]|cp932|cp949|mac-roman|gb18030|big5)$"
_RAW_BODY = {
    "requestBody": {
        "required": True,
        "content": {_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    }
}


def _find_artifact(id: Annotated[str, Path(pattern=ARTIFACT_ID)], backend: UsesBackend) -> Artifact:
    if (artifact := backend.store.artifacts.find(id)) is None:
        raise HTTPException(404, f"there is no artifact {id}")
    return artifact


ExistingArtifact = Annotated[Artifact, Depends(_find_artifact)]


@router.post(
    "/artifacts",
    status_code=201,
    max_body_size=limits.UPLOAD_BYTES,
    responses=describe_errors(413),
    openapi_extra=_RAW_BODY,
)
async def upload_artifact(request: Request, backend: UsesBackend) -> Artifact:
    """Store the request body. The id is a hash of its bytes."""
    artifacts, max_bytes = backend.store.artifacts, backend.settings.max_storage_bytes
    used_bytes = sum(artifact.size for artifact in await run_in_threadpool(artifacts.list_all))
    try:
        with artifacts.upload() as upload:
            async for chunk in request.stream():
                await run_in_threadpool(upload.write, chunk)
                if used_bytes + upload.size > max_bytes:
                    raise HTTPException(413, f"the artifacts exceed {max_bytes} bytes; delete some")
            if not upload.size:
                raise HTTPException(422, "the upload is empty")
            return await run_in_threadpool(upload.publish)
    except ClientDisconnect:
        raise HTTPException(400, "the upload was truncated") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise HTTPException(413, "the service's disk is full") from None


@router.get("/artifacts")
def list_artifacts(backend: UsesBackend) -> list[Artifact]:
    return backend.store.artifacts.list_all()


@router.get("/artifacts/{id}", responses=describe_errors(404))
async def get_artifact(artifact: ExistingArtifact) -> Artifact:
    """Return the artifact's metadata, or 404 if it is not stored."""
    return artifact


@router.get(
    "/artifacts/{id}/content",
    response_class=Response,
    responses=describe_content(_MEDIA_TYPE) | describe_errors(404),
)
def download_artifact(artifact: ExistingArtifact, backend: UsesBackend) -> Response:
    """Return the artifact's bytes, such as the safetensors file of a run's `weights`."""
    path = backend.store.artifacts.get_path(artifact.id)
    return FileResponse(path, media_type=_MEDIA_TYPE, filename=path.name)


@router.get("/artifacts/{id}/columns", responses=describe_errors(404))
def list_columns(
    artifact: ExistingArtifact,
    backend: UsesBackend,
    encoding: Annotated[str, Query(pattern=_ENCODINGS)] = "utf-8",
) -> list[str]:
    """Return the names in the header of an uploaded CSV or Parquet table."""
    try:
        with backend.store.artifacts.get_path(artifact.id).open("rb") as file:
            return read_names(file, encoding)
    except TableError as error:
        raise HTTPException(422, str(error)) from None


@router.post("/artifacts/{id}/hold", status_code=204, responses=describe_errors(404))
def hold_artifact(artifact: ExistingArtifact, backend: UsesBackend) -> None:
    """Protect the artifact from deletion for 24 hours, while a copy of a job is being edited.

    It is deleted afterwards if no job references it.
    """
    backend.store.references.hold_artifact(artifact.id)


@router.delete("/artifacts/{id}", status_code=204, responses=describe_errors(404, 409))
def delete_artifact(artifact: ExistingArtifact, backend: UsesBackend) -> None:
    if job_id := backend.store.references.find_job(artifact.id):
        raise HTTPException(409, f"job {job_id} uses this artifact; delete the job first")
    backend.store.artifacts.delete(artifact.id)
