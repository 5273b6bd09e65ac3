"""DeepSpeed configs: reading, "auto" values, validation. Nothing here imports torch."""
