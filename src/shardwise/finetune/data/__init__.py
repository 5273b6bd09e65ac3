"""From the files that people save to examples that all ranks share. Nothing here imports torch."""
