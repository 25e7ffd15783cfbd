"""The errors that the curvature estimators raise."""

from kenian.objective import UnsupportedModelError as UnsupportedModelError


class UndefinedCurvatureError(ValueError):
    """The loss or its curvature is not finite on this data, or has no targets."""


class NoSecondDerivativeError(UnsupportedModelError):
    """Autograd cannot differentiate one of the model's operations twice."""


def create_no_targets_error(batch_count: int) -> UndefinedCurvatureError:
    return UndefinedCurvatureError(
        f"the target count over {batch_count} batches is 0; check ignore_index, masks and count_fn"
    )
