"""One mechanism for every ZeRO stage: flat buffers, cut by a placement, moved by a scheduler."""
