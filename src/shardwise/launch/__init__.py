"""Start ranks through torchrun, stop them, and say which failed first."""
