"""Masters and their rounded copies."""

import torch


def adopt_edits(master: torch.Tensor, low_precision: torch.Tensor) -> None:
    """Take over the elements that were written to since `master` was rounded. The others keep their precision."""
    low_precision = low_precision.to(master.device)
    if master.dtype == low_precision.dtype:
        master.copy_(low_precision)
    else:
        torch.where(master.to(low_precision.dtype) == low_precision, master, low_precision.to(master.dtype), out=master)
