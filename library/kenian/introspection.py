"""Read the signatures of users' functions."""

import inspect
import sys
from collections.abc import Callable


def read_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature with string annotations, which may use `TYPE_CHECKING` imports."""
    if sys.version_info < (3, 14):  # as in GPU images
        return inspect.signature(function)
    import annotationlib

    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
