"""The DeepSpeed-style engine: `initialize`, and what it returns."""
