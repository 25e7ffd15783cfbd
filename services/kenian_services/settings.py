"""The operator's settings, read from `KENIAN_*` variables."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

SHARED_QUEUE = "shared"
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KENIAN_", env_ignore_empty=True, hide_input_in_errors=True
    )

    home: Path = Field(default_factory=lambda: Path.home() / ".kenian")
    database_url: SecretStr | None = None
    token: SecretStr | None = Field(default=None, min_length=16)
    ray_address: str | None = Field(default=None, pattern=r"^([\w.-]+|\[[0-9a-f:]+\]):\d{1,5}$")
    use_ray: bool = Field(default_factory=lambda: find_spec("ray") is not None)
    cpus: int | None = Field(default=None, ge=1)
    workers_per_gpu: int = Field(default=4, ge=1, le=64)
    dashboard_url: str | None = None
    hub_models: Annotated[list[str], NoDecode] = []
    max_active_jobs: int = Field(default=10_000, ge=1)
    max_storage_bytes: int = Field(default=50 << 30, ge=0)
    lease_seconds: float = Field(default=30, ge=2)
    checkpoint_seconds: float = Field(default=60, gt=0)
    drain_seconds: float = Field(default=15, ge=0)
    slice_seconds: float = Field(default=10, gt=0)
    fit_seconds: float = Field(default=300, ge=0)
    retries: int = Field(default=5, ge=0)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def token_text(self) -> str | None:
        return self.token.get_secret_value() if self.token else None

    @field_validator("home")
    @classmethod
    def _make_absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("hub_models", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return names.replace(",", " ").split() if isinstance(names, str) else names
