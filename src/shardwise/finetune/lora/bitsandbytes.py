"""Import bitsandbytes so that it fetches nothing."""

import importlib.util
import sys


def import_offline() -> bool:
    """False if it is not installed. Left to itself, it downloads a kernel for inference and runs that code."""
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        sys.modules.pop("kernels")
        sys.modules.update({"kernels": kernels} if kernels else {})
    return True
