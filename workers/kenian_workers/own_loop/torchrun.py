"""torchrun for one trial: no rendezvous server, and an equal share of the CPUs for each rank.

torchrun's TCP store listens on every interface without authentication, and queries DNS. On one
node the launcher needs only an in-memory store; `startup` gives the ranks a `FileStore`.
"""

import os
import signal
import socket
import sys

from torch._C._distributed_c10d import HashStore
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import (
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    rendezvous_handler_registry,
)
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

LOOPBACK_ADDRESS = "127.0.0.1"
BACKEND_NAME = "kenian"


class _SingleNodeRendezvous(StaticTCPRendezvous):
    def __init__(self, parameters: RendezvousParameters) -> None:
        with socket.create_server((LOOPBACK_ADDRESS, 0)) as listener:
            free_port = listener.getsockname()[1]  # for a script that uses MASTER_PORT itself
        super().__init__(LOOPBACK_ADDRESS, free_port, 0, 1, parameters.run_id, timeout=600)

    def get_backend(self) -> str:
        return BACKEND_NAME

    @property
    def use_agent_store(self) -> bool:
        return False

    def next_rendezvous(self) -> RendezvousInfo:
        address = RendezvousStoreInfo(self.master_addr, self.master_port)
        return RendezvousInfo(HashStore(), 0, 1, address)


def launch_ranks(arguments: list[str]) -> int:
    """Run torchrun with `arguments` on this node, and return the first failed rank's status."""
    options = run.parse_args(arguments)
    if run.parse_min_max_nnodes(options.nnodes)[1] > 1:
        sys.exit(f"A command runs on one node, so --nnodes must be 1; got {options.nnodes}.")
    rank_count = run.determine_local_world_size(options.nproc_per_node)
    thread_count = int(os.environ.get("OMP_NUM_THREADS", "1"))
    os.environ["OMP_NUM_THREADS"] = str(max(1, thread_count // rank_count))
    rendezvous_handler_registry.register(BACKEND_NAME, _SingleNodeRendezvous)
    options.standalone, options.rdzv_backend = False, BACKEND_NAME
    options.rdzv_endpoint = options.local_addr = LOOPBACK_ADDRESS
    socket.getfqdn = lambda name="": socket.gethostname()  # avoids DNS; only logs use it
    try:
        run.run(options)
    except ChildFailedError as error:
        # torchrun ends the other ranks with SIGTERM, which is not the cause.
        statuses = [failure.exitcode for failure in error.failures.values()]
        status = next((status for status in statuses if status != -signal.SIGTERM), statuses[0])
        return status if status >= 0 else 128 - status
    return 0


if __name__ == "__main__":
    sys.exit(launch_ranks(sys.argv[1:]))
