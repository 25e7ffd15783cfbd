"""Track which jobs and holds reference each artifact, and delete it with its last reference."""

import time
from collections.abc import Collection

import sqlalchemy as sa

from kenian_schemas.jobs import Artifact
from kenian_services.store.database import Database, acquire_advisory_lock
from kenian_services.store.files import Artifacts, Upload
from kenian_services.store.lifecycle import lock_active_job
from kenian_services.store.tables import artifact_holds, job_artifacts, jobs

HOLD_SECONDS = 24 * 3600
_REFERENCES_LOCK = 0x6B656E69616F


class References:
    def __init__(self, database: Database, artifacts: Artifacts) -> None:
        self._database = database
        self._artifacts = artifacts

    def list_uploads(self, job_id: str) -> list[str]:
        """Return the ids of the artifacts that the job's spec names."""
        query = _select_artifacts(job_id).where(~job_artifacts.c.is_output)
        with self._database.read() as connection:
            return list(connection.scalars(query))

    def find_job(self, artifact_id: str) -> str | None:
        """Return the id of a job that names or produced the artifact."""
        with self._database.read() as connection:
            return _find_job(connection, artifact_id)

    def save_output(self, job_id: str, upload: Upload) -> Artifact | None:
        """Publish a file that a trial produced. Return None if the job is no longer active."""
        upload.flush()  # slow for a large file, so it precedes the transaction
        with self._database.write() as connection:
            if not lock_active_job(connection, job_id):
                return None
            lock_references(connection)
            artifact = upload.publish()
            add_output_references(connection, job_id, [artifact.id])
        return artifact

    def hold_artifact(self, artifact_id: str) -> None:
        """Keep the artifact for `HOLD_SECONDS`, even if no job references it."""
        row = {"artifact_id": artifact_id, "expires_at": time.time() + HOLD_SECONDS}
        with self._database.write() as connection:
            lock_references(connection)
            connection.execute(
                artifact_holds.delete().where(artifact_holds.c.artifact_id == artifact_id)
            )
            connection.execute(artifact_holds.insert(), row)

    def release_expired_holds(self) -> None:
        has_expired = artifact_holds.c.expires_at < time.time()
        with self._database.read() as connection:
            if not connection.scalar(sa.select(sa.exists().where(has_expired))):
                return
        statement = artifact_holds.delete().where(has_expired)
        with self._database.write() as connection:
            lock_references(connection)
            released = connection.scalars(statement.returning(artifact_holds.c.artifact_id)).all()
        self._delete_unreferenced(released)

    def delete_job(self, job_id: str) -> None:
        """Delete a job with its trials, result and output, and the artifacts that only it uses."""
        with self._database.write() as connection:
            connection.execute(sa.select(jobs.c.id).where(jobs.c.id == job_id).with_for_update())
            lock_references(connection)
            artifact_ids = connection.scalars(_select_artifacts(job_id)).all()
            connection.execute(jobs.delete().where(jobs.c.id == job_id))
        self._delete_unreferenced(artifact_ids)

    def _delete_unreferenced(self, artifact_ids: Collection[str]) -> None:
        """Delete unreferenced files. Call it after the commit, so that a rollback loses none."""
        if not artifact_ids:
            return
        with self._database.write() as connection:
            lock_references(connection)
            held_ids = set(connection.scalars(sa.select(artifact_holds.c.artifact_id)))
            for artifact_id in artifact_ids:
                if artifact_id not in held_ids and _find_job(connection, artifact_id) is None:
                    self._artifacts.delete(artifact_id)


def lock_references(connection: sa.Connection) -> None:
    """Serialize new references with the deletion of files. Lock the job's row first."""
    acquire_advisory_lock(connection, _REFERENCES_LOCK)


def add_output_references(
    connection: sa.Connection, job_id: str, artifact_ids: Collection[str | None]
) -> None:
    """Reference each of `artifact_ids` that is not None and that the job does not reference yet."""
    new_ids = {artifact_id for artifact_id in artifact_ids if artifact_id}
    if new_ids and (new_ids := new_ids - set(connection.scalars(_select_artifacts(job_id)))):
        rows = [{"job_id": job_id, "artifact_id": id_, "is_output": True} for id_ in new_ids]
        connection.execute(job_artifacts.insert(), rows)


def _select_artifacts(job_id: str) -> sa.Select[str]:
    return sa.select(job_artifacts.c.artifact_id).where(job_artifacts.c.job_id == job_id)


def _find_job(connection: sa.Connection, artifact_id: str) -> str | None:
    query = sa.select(job_artifacts.c.job_id).where(job_artifacts.c.artifact_id == artifact_id)
    job_id: str | None = connection.scalar(query.limit(1))
    return job_id
