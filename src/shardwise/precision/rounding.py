"""Masters and their rounded copies."""

import torch


def adopt_edits(master: torch.Tensor, rounded: torch.Tensor) -> None:
    """Take over the elements that were written to since `master` was rounded. The others keep their precision."""
    rounded = rounded.to(master.device)
    if master.dtype == rounded.dtype:
        master.copy_(rounded)
    else:
        torch.where(master.to(rounded.dtype) == rounded, master, rounded.to(master.dtype), out=master)
