"""The types and models that benchmark and trace specs share."""

from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from kenian_schemas import catalog, limits
from kenian_schemas.spelling import describe_unknown_name

MAX_SEED = 2**30 - 1  # larger seeds are reserved for tuning, so no verdict uses them
_LINE_PATTERN = r"^[^\x00-\x1f\x7f-\x9f]*$"


def _unify_value_errors(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    try:
        return handler(value)
    except ValidationError:
        raise ValueError(
            "expected a finite number, a string, a boolean, null, or a list of numbers or strings"
        ) from None


def _require_distinct_seeds(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        repeated = next(seed for seed in seeds if seeds.count(seed) > 1)
        raise ValueError(f"seed {repeated} is listed twice")
    return seeds


def _require_integer_gpus(gpus: float) -> float:
    if gpus > 1 and not float(gpus).is_integer():
        raise ValueError(f"a GPU count above 1 must be an integer, not {gpus:g}")
    return gpus


def get_shape_tag(value: object) -> str:
    return "<list>" if isinstance(value, list) else "<other>"


Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=200, pattern=_LINE_PATTERN)]
FileName: TypeAlias = Annotated[str, Field(min_length=1, max_length=255, pattern=_LINE_PATTERN)]
Value: TypeAlias = Annotated[catalog.Value, WrapValidator(_unify_value_errors)]
Seed: TypeAlias = Annotated[int, Field(ge=0, le=MAX_SEED)]
Seeds: TypeAlias = Annotated[
    Annotated[int, Field(ge=1, le=limits.SEEDS), Tag("<other>")]
    | Annotated[
        list[Seed],
        Field(min_length=1, max_length=limits.SEEDS),
        AfterValidator(_require_distinct_seeds),
        Tag("<list>"),
    ],
    Discriminator(get_shape_tag),
]

_CONFIG = ConfigDict(strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Section(BaseModel):
    """A part of a request. An unknown field is an error that suggests the closest field name."""

    model_config = _CONFIG | ConfigDict(extra="forbid")
    _workload_settings: ClassVar[tuple[str, ...]] = ()  # fields that belong in `workload`

    @classmethod
    def _describe_unknown_field(cls, name: str) -> str:
        if name in cls._workload_settings:
            return (
                f"{name!r} is a setting of the workload; move it there, as in "
                f'"workload": {{"name": ..., "{name}": ...}}'
            )
        return describe_unknown_name("field", name, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, data: Any) -> Any:
        known = cls.model_fields
        unknown = [str(key) for key in data if key not in known] if isinstance(data, dict) else []
        if unknown:
            errors = [
                InitErrorDetails(
                    type=PydanticCustomError(
                        "unknown_field", "{text}", {"text": cls._describe_unknown_field(key)}
                    ),
                    loc=(key,),
                    input=None,
                )
                for key in unknown[:10]
            ]
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return data


class WorkloadSpec(BaseModel):
    """A workload from the catalog. Any further field is one of its settings, such as `steps`.

    A string is short for `{"name": ...}`.
    """

    model_config = _CONFIG | ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Value] = Field(init=False)

    name: Name
    label: Name | None = None
    """The name shown in results; by default `name`."""
    target_loss: float | None = None
    """The validation loss for `steps_to_target` and `seconds_to_target`; by default the median of
    the baseline's final ones."""

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @property
    def settings(self) -> catalog.Settings:
        return self.__pydantic_extra__

    @property
    def choice(self) -> catalog.Choice:
        return catalog.Choice(name=self.name, settings=self.settings)

    @property
    def title(self) -> str:
        return self.label or self.name


class Resources(Section):
    """The CPUs and GPUs of each worker of a trial."""

    cpus: Annotated[float, Field(ge=0.01, le=1024)] = 1.0
    """Also sets the worker's thread count: this value rounded down, and at least 1."""
    gpus: (
        Annotated[float, Field(ge=0, le=limits.RANKS), AfterValidator(_require_integer_gpus)] | None
    ) = None
    """By default one if the cluster has any. Only a registered command can use more than one."""

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))


class JobOptions(Section):
    _workload_settings = ("steps", "batch_size", "micro_batch_size", "precision", "compile", "data")

    name: Name | None = None
    file_names: dict[str, FileName] = {}
    """The name to show for each upload, by its id."""
    cache: bool = True
    """Whether to reuse equal trials that any job has finished."""
    workers_per_trial: Annotated[int, Field(ge=1, le=limits.RANKS)] = 1
    resources: Resources = Resources()
    priority: Annotated[int, Field(ge=-100, le=100)] = 0
    """Jobs with a higher priority run first."""
    time_limit: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """The job fails after running for this many seconds."""
