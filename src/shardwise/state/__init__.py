"""Read and write whole parameters, gradients and optimizer state, however they are sharded."""
