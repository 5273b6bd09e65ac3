"""torch.nn models."""
