"""MindSpore Cells, in PyNative mode on CPUs."""
