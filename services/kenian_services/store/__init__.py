"""All state: jobs, trials and results in SQL, and artifacts and checkpoints in files."""

from kenian_services.settings import ServiceSettings
from kenian_services.store.database import Database, StoreUnavailableError
from kenian_services.store.files import Artifacts, Checkpoints, make_private
from kenian_services.store.jobs import Jobs
from kenian_services.store.leases import Leases
from kenian_services.store.plans import Plans
from kenian_services.store.references import References
from kenian_services.store.schedulers import Schedulers
from kenian_services.store.trials import Trials

__all__ = ["Store", "StoreUnavailableError"]


class Store:
    """The database and the file stores. The constructor migrates the schema if needed."""

    def __init__(self, settings: ServiceSettings) -> None:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        url = settings.database_url
        self.database = Database(url.get_secret_value() if url else settings.home / "kenian.db")
        self.artifacts = Artifacts(settings.home / "artifacts")
        self.checkpoints = Checkpoints(settings.home / "checkpoints")
        make_private(settings.home / "artifacts", settings.home / "checkpoints")
        self.artifacts.remove_orphans()
        self.references = References(self.database, self.artifacts)
        self.plans = Plans(self.database)
        self.jobs = Jobs(self.database, self.plans)
        self.trials = Trials(self.database)
        self.leases = Leases(self.database, settings.lease_seconds, settings.retries)
        self.schedulers = Schedulers(self.database, settings.lease_seconds, settings.home / "runs")

    def remove_expired(self) -> None:
        """Remove orphaned uploads, expired estimates and the artifacts whose holds have expired."""
        self.artifacts.remove_orphans()
        self.references.release_expired_holds()
        self.jobs.delete_expired_estimates()
