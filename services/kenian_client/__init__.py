"""The Python client of a Kenian service, and the `kenian` command.

`Client` is imported lazily, to keep the command's startup fast.
"""

from typing import TYPE_CHECKING

from kenian_client.errors import JobError, KenianError, RequestError, UnreachableError

if TYPE_CHECKING:
    from kenian_client.client import Client

__all__ = ["Client", "JobError", "KenianError", "RequestError", "UnreachableError"]


def __getattr__(name: str) -> object:
    if name != "Client":
        raise AttributeError(f"module 'kenian_client' has no attribute {name!r}")
    from kenian_client.client import Client

    return Client
