"""The two passes of the fused step: numba kernels for CPUs (`cpu`), and torch's for any device (`foreach`).

An update kernel takes these operands, flat and of one length, and then its algorithm's scalars:
master, the rounded weights (or None), gradient, first moment (or None), second moment (or None).
It scales the gradient, updates, and writes the rounded weights, having first carried over any edit of them.
"""
