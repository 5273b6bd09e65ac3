"""Build the shim, and put the simulator in place around the imports of torch and Triton."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

DEVICES = int(os.environ.get("SIMULATED_GPUS", "4"))
_SOURCE = Path(__file__).with_name("shim.cpp")
_BUILD = Path(__file__).parents[3] / "build"

shim = None


def with_torch(import_torch, libraries):
    global shim
    for name in ("libtorch_global_deps.so", "libtorch_cpu.so"):
        ctypes.CDLL(str(libraries / name), ctypes.RTLD_GLOBAL)
    shim = ctypes.PyDLL(str(_built(libraries)))
    shim.set_device_count(DEVICES)
    import_torch()
    from simulated_cuda import kernels, nccl, torch_cuda

    for part in (kernels, nccl, torch_cuda):
        part.install()


def with_triton(import_triton, _libraries):
    os.environ.setdefault("TRITON_INTERPRET", "1")
    import_triton()
    if os.environ["TRITON_INTERPRET"] == "1":
        from simulated_cuda import triton_kernels

        triton_kernels.install()


def _built(libraries):
    version = (libraries.parent / "version.py").read_bytes()
    target = _BUILD / f"simulated_cuda-{hashlib.sha256(_SOURCE.read_bytes() + version).hexdigest()[:16]}.so"
    if not target.exists():
        _BUILD.mkdir(exist_ok=True)
        own = target.with_suffix(f".{os.getpid()}")
        flags = [f"-I{libraries.parent / 'include'}", f"-L{libraries}", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", own, *flags], check=True)
        own.rename(target)
    return target
