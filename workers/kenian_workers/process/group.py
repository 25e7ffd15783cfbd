"""The process group in which several workers run one task. Each task gets a new one."""

import os
import socket
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

# Optimizers import this late. If a group exists by then, its default arguments keep it alive.
import torch.distributed.nn  # noqa: F401
from torch import distributed
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

TIMEOUT = timedelta(minutes=10)
"""How long a rank waits for another, which may be loading data or saving a checkpoint."""

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_servers: dict[str, Store] = {}


def open_group(location: Path | str) -> str:
    """Return the rendezvous address of the ranks. Call it on rank 0's node.

    If `location` is a directory, the ranks share a node, and use a file in it and only loopback.
    Otherwise it is the IP address of rank 0's node, on which a `TCPStore` is started.
    """
    _servers.clear()
    if isinstance(location, Path):
        return f"file:{location / uuid.uuid4().hex}"
    family = socket.AF_INET6 if ":" in location else socket.AF_INET
    listener = socket.create_server((location, 0), family=family)  # TCPStore binds all interfaces
    port = listener.getsockname()[1]
    address = f"tcp:{location}:{port}"
    _servers[address] = TCPStore(
        location,
        port,
        is_master=True,
        timeout=TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return address


@contextmanager
def join_group(
    address: str, rank: int, world_size: int, device: str
) -> Iterator[distributed.ProcessGroup]:
    """Initialize the process group, with NCCL on GPUs and gloo on CPUs.

    Successive groups can share an address if each appends a different `#suffix` to it.

    After an `Exception` the group stays open until the next one is joined. Closing it would fail
    the other ranks too, and their lost connections would hide the cause.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()
    excepthook, interface = sys.excepthook, os.environ.get("GLOO_SOCKET_IFNAME")
    if address.startswith("file:") and interface is None:
        os.environ["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
    try:
        distributed.init_process_group(
            "nccl" if device.startswith("cuda") else "gloo",
            store=_connect_store(address, world_size),
            rank=rank,
            world_size=world_size,
            timeout=TIMEOUT,
        )
    finally:
        sys.excepthook = excepthook  # each `init_process_group` wraps it again
        if interface is None:
            os.environ.pop("GLOO_SOCKET_IFNAME", None)
    assert distributed.group.WORLD is not None
    try:
        yield distributed.group.WORLD
        distributed.barrier()  # no rank may leave while another still reads from it
    except Exception:
        raise
    except BaseException:
        distributed.destroy_process_group()
        raise
    distributed.destroy_process_group()


def _connect_store(address: str, world_size: int) -> Store:
    scheme, _, location = address.partition(":")
    if scheme == "file":
        store = FileStore(location, world_size)
        store.set_timeout(TIMEOUT)
        return store
    endpoint, _, suffix = location.partition("#")
    host, _, port = endpoint.rpartition(":")
    return PrefixStore(suffix, TCPStore(host, int(port), timeout=TIMEOUT))
