"""Checkpoints: the format, saving, loading, export, and reading those of DeepSpeed."""
