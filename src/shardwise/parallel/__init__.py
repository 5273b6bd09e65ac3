"""Long sequences: split among ranks, and computed a tile at a time. Nothing here changes how weights are sharded."""
