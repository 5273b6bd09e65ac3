"""What a run will need, worked out from the engine's own layout, with no weights and no ranks."""
