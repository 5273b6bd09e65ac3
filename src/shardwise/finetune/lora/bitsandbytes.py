"""Import bitsandbytes so that it fetches nothing."""

import importlib.util
import logging
import sys


def import_offline() -> None:
    """If it is installed. Left to itself, it downloads a kernel for inference and runs that code."""
    if importlib.util.find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would ask for that kernel
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        sys.modules.pop("kernels")
        sys.modules.update({"kernels": kernels} if kernels else {})
