"""bitsandbytes, without the kernel that it fetches from the model hub on import if it finds the `kernels` package."""

import sys

_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None
try:
    import bitsandbytes as bnb
finally:
    del sys.modules["kernels"]
    if _kernels:
        sys.modules["kernels"] = _kernels

__all__ = ["bnb"]
