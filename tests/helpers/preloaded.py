"""What every test rank would otherwise import for itself."""

import offline_bitsandbytes  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401  (the first optimizer imports it)
import transformers.modeling_utils  # noqa: F401

import shardwise.composable.api
import shardwise.engine.initialize
import shardwise.finetune.worker  # noqa: F401
