"""Drive OpenRLHF's own DeepspeedStrategy through training, offloading, saving and resuming, on 2 GPUs.

    pip install --no-deps --target build/openrlhf openrlhf==0.11.2 torchdata pylatexenc
    PYTHONPATH=build/openrlhf:tests/helpers shardwise run --as-deepspeed --nproc 2 scripts/openrlhf_strategy.py FOLDER

Use the environment of `make test-frameworks`. Without GPUs, add tests/helpers/simulated_cuda/startup to PYTHONPATH.
"""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import offline_bitsandbytes  # noqa: F401
import peft
import torch
import torch.distributed as dist
import transformers.modeling_flash_attention_utils
from tiny_pretrained import save_pretrained

import shardwise

if not importlib.util.find_spec("flash_attn"):  # imported at the top, and called only to pack samples
    padding = "index_first_axis pad_input rearrange unpad_input"
    for name, content in {"": "", ".bert_padding": padding, ".utils": "", ".utils.distributed": "all_gather"}.items():
        sys.modules[f"flash_attn{name}"] = ModuleType(name)
        vars(sys.modules[f"flash_attn{name}"]).update(dict.fromkeys(content.split()))

from openrlhf.models import Actor
from openrlhf.utils.deepspeed import DeepspeedStrategy
from openrlhf.utils.deepspeed.deepspeed_utils import offload_deepspeed_states, reload_deepspeed_states

# OpenRLHF patches a private function of the transformers that it pins, 5.15, which has changed since.
sys.modules["openrlhf.models.actor"]._patch_zero3_weight_mapping = lambda: None

os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers fetches some for the GPU

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
BASE = str(save_pretrained(FOLDER / f"base{RANK}", "neox"))
ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}
TRAINING = {"optim": "adam", "adam": ADAM, "lr_scheduler": "constant", "max_norm": 1.0, "scheduler_steps": 4}


def tokens(batch, rank):
    return torch.randint(3, 32, (2, 8), generator=torch.Generator().manual_seed(2 * batch + rank))


def start(stage, lora_rank):
    settings = SimpleNamespace(param_dtype="bf16", zero_stage=stage, tensor_parallel_size=1)
    args = SimpleNamespace(ds=settings, train=SimpleNamespace(), local_rank=-1)
    strategy = DeepspeedStrategy(micro_train_batch_size=2, train_batch_size=8, zero_stage=stage, args=args)
    strategy.setup_distributed()
    lora = {"lora_rank": lora_rank, "target_modules": ["dense"]}
    actor = Actor(BASE, attn_implementation="eager", ds_config=strategy.get_ds_train_config(), **lora)
    return strategy, strategy.prepare((actor, TRAINING))[0]


def train(strategy, actor, batches):
    for batch in batches:
        ids = tokens(batch, RANK).cuda()
        loss = -actor(ids, attention_mask=torch.ones_like(ids), return_logprobs=True).mean()
        strategy.backward(loss, actor, None)
        strategy.optimizer_step(None, actor, None)
    return shardwise.full_state_dict(actor.model.module)


def error_against_one_process(weights):
    """Relative to the length of the whole update."""
    model = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16).float()
    before = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    groups = [[t for name, t in model.named_parameters() if ("bias" in name or "norm" in name) == b] for b in (0, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], **ADAM)
    for step in range(4):
        ids = torch.cat([tokens(2 * step + batch, rank) for batch in range(2) for rank in range(2)])
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    after = dict(model.named_parameters())
    error, update = (torch.cat([(other[n] - t).flatten() for n, t in after.items()]) for other in (weights, before))
    return (error.norm() / update.norm()).item()


for stage, lora_rank in ((2, 0), (3, 0), (3, 2)):
    out = FOLDER / f"stage{stage}-lora{lora_rank}"
    strategy, actor = start(stage, lora_rank)
    train(strategy, actor, range(4))
    strategy.save_ckpt(actor.model, str(out / "saves"), "global_step2", client_state={"consumed_samples": 16})
    in_use = torch.cuda.memory_allocated()
    offload_deepspeed_states(actor.model)
    freed = in_use - torch.cuda.memory_allocated()
    reload_deepspeed_states(actor.model)
    unbroken = train(strategy, actor, range(4, 8))
    strategy.save_model(actor, transformers.AutoTokenizer.from_pretrained(BASE), str(out / "model"))

    strategy, actor = start(stage, lora_rank)
    assert strategy.load_ckpt(actor.model, str(out / "saves"))[1] == {"consumed_samples": 16}
    torch.testing.assert_close(train(strategy, actor, range(4, 8)), unbroken, rtol=0, atol=0)

    saved = transformers.AutoModelForCausalLM.from_pretrained(BASE if lora_rank else out / "model")
    saved = peft.PeftModel.from_pretrained(saved, out / "model", torch_device="cpu") if lora_rank else saved
    for name, tensor in saved.state_dict().items():
        assert torch.equal(tensor.bfloat16(), unbroken[name].bfloat16()), name
    error = None if lora_rank else error_against_one_process(unbroken)
    assert freed > 0 and (error or 0) < 0.1, (freed, error)
    apart = f", {error:.1%} of the update from one fp32 process" if error else ""
    strategy.print(f"stage {stage}, LoRA rank {lora_rank}: saved, resumed to the bit, {freed} bytes offloaded{apart}")
dist.barrier()
