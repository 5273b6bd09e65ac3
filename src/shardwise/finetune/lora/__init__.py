"""Train low-rank adapters, through PEFT, on frozen weights that may be held in 4 bits."""
