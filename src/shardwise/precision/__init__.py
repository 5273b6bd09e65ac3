"""Half precision: which dtype holds what, input casting, loss scaling, and matmul on CPUs."""
