"""With this directory on PYTHONPATH, Ray's workers accept a simulated GPU and compute on the CPU.

Task processes find their worker's share of it in SIMULATED_GPU_SHARE.
"""

import sys

if "kenian_workers.process.server" in sys.orig_argv:
    from kenian_workers.context import Context
    from kenian_workers.process import execution

    execution.probe_gpu = lambda: ""
    execution.Context = lambda device="cpu", *args, **fields: Context("cpu", *args, **fields)
elif any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from kenian_workers.process.isolation import IsolatedExecutor

    initialize = IsolatedExecutor.__init__

    def initialize_with_share(executor, environment):
        resources = sys.modules["ray"].get_runtime_context().get_assigned_resources()
        initialize(executor, environment | {"SIMULATED_GPU_SHARE": str(resources.get("GPU", 0))})

    IsolatedExecutor.__init__ = initialize_with_share
