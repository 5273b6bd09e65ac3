"""Python runs this at start-up in the processes of an aliased job, which alone have this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.dirname(os.path.realpath(__file__))]

if importlib.util.find_spec("shardwise"):  # the job may start a Python of another environment
    import shardwise

    shardwise.as_deepspeed()

if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules[__name__])
