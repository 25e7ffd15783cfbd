"""Python imports this file at start-up in each process of a command, through `PYTHONPATH`."""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

sys.path.remove(str(Path(__file__).parent))

# This file shadows the environment's own `sitecustomize`, so import that one too.
_this_module = sys.modules.pop(__name__)
with suppress(ImportError):
    import_module(__name__)
sys.modules.setdefault(__name__, _this_module)

if find_spec("kenian_workers"):  # a command may also start a Python that has no Kenian
    import_module("kenian_workers.own_loop.startup").prepare_process()
