"""Errors whose message is written for the person who submitted the job."""

from collections.abc import Iterator


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of `__cause__` or `__context__`."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


class InputError(Exception):
    """A user's mistake, such as a missing data set. The job shows its message, with no traceback.

    Examples:
        >>> str(InputError("The file rows.csv has no column 'label'."))
        "The file rows.csv has no column 'label'."
    """


class PluginError(InputError):
    """A plug-in that cannot be loaded, or that violates the plug-in API."""
