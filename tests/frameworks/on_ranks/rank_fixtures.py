"""A pytest plugin for the checks in this folder, which every rank of an aliased job runs side by side."""

import os
import re
from pathlib import Path

import offline_bitsandbytes  # noqa: F401
import pytest
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from tiny_pretrained import save_pretrained
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


@pytest.fixture(autouse=True)
def as_in_a_new_script():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    for name in ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_MIXED_PRECISION"):
        os.environ.pop(name, None)
    if dist.is_initialized():
        dist.barrier()


@pytest.fixture
def folder(request):
    """The same on all ranks."""
    path = Path.cwd() / re.sub(r"\W", "-", request.node.name)
    path.mkdir(exist_ok=True)
    return path


@pytest.fixture
def pretrained(tmp_path):
    """Saves a tiny model of some kind, and returns its folder. Each rank has its own copy."""

    def save(kind, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: False)  # or only rank 0 writes
            return save_pretrained(tmp_path / kind, kind, **settings)

    return save
