"""Simulated CUDA devices for a CPU-only torch. They give real numbers and counts, and are no evidence of speed.

With `startup/` on PYTHONPATH, any process that imports torch gets them. `SIMULATED_GPUS` is their number.

- `shim.cpp` gives torch's C++ side the devices, their autograd threads, and pinned memory.
- `kernels.py` runs each operation at once on the CPU, and reports what it reads and writes.
- `ordering.py` raises if those accesses could race on a real device.
- `nccl.py`, `triton_kernels.py` and `torch_cuda.py` stand in for NCCL, Triton's launcher and `torch.cuda`.
"""
