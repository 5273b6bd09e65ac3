"""The two passes of the fused step: numba's for CPUs (`cpu`), Triton's for GPUs (`gpu`), or torch's (`foreach`).

An update kernel takes these operands, contiguous and of one size, and then its algorithm's scalars:
master, the rounded weights (or None), gradient, first moment (or None), second moment (or None).
It scales the gradient, updates, and writes the rounded weights, having first adopted any edit of them if asked.
"""
