"""Uses DeepSpeed's MoE layer, on the real DeepSpeed or under the alias, and saves what it gave."""

import inspect
import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe import utils
from deepspeed.moe.layer import MoE
from torch import nn

name, facts, tensors = sys.argv[1], {}, {}
deepspeed.init_distributed("gloo")
rank = dist.get_rank()

CASES = [
    {},
    {"use_rts": False, "min_capacity": 0, "eval_capacity_factor": 0.5},
    {"noisy_gate_policy": "RSample", "capacity_factor": 1.1, "use_residual": True},
    {"noisy_gate_policy": "Jitter", "drop_tokens": False},
    {"k": 2, "capacity_factor": 0.5},
    {"k": 2, "top2_2nd_expert_sampling": False, "drop_tokens": False},
    {"k": 3, "capacity_factor": 0.6},
    {"k": 3, "drop_tokens": False, "ep_size": 1},
]


class Net(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.first = nn.Linear(5, 6)
        expert = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 6))
        self.moe = MoE(6, expert, num_experts=4, **{"ep_size": 2, **options})

    def forward(self, x, used):
        return self.moe(self.first(x), used)


def described(groups, model):
    names = {parameter: key for key, parameter in model.named_parameters()}
    return [{**group, "params": [names[p] for p in group["params"]]} for group in groups]


for number, options in enumerate(CASES):
    torch.manual_seed(10 * number + rank)  # so that each rank's experts differ
    model = Net(options)
    whole = {"params": list(model.parameters()), "name": "all", "lr": 0.3}
    groups = utils.split_params_into_different_moe_groups_for_optimizer(whole, max_group_size=100)
    facts[number] = {
        "groups": described(groups, model),
        "configured": described(utils.configure_moe_param_groups(list(model.parameters())), model),
        "marks": [utils.is_moe_param(p) for p in model.parameters()] + list(map(utils.is_moe_param_group, groups)),
        "layers": (utils.has_moe_layers(model), utils.has_moe_layers(model.first), model.moe.num_local_experts),
    }
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": number % 3, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(groups, 0.3), config=config)[0]
    for step in range(3):
        torch.manual_seed(100 * step + rank)
        engine.train(step < 2)
        output, balance, counts = engine(torch.randn(4, 10, 5), torch.arange(40) % 7 > 0 if step == 1 else None)
        tensors[number, step] = output.detach(), balance.detach(), counts
        if step < 2:
            engine.backward((output - 1).square().mean() + balance)
            engine.step()
    tensors[number] = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}

functions = MoE, MoE.forward, utils.split_params_into_different_moe_groups_for_optimizer
facts["arguments"] = [[(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in functions]
torch.save({"facts": repr(facts), "tensors": tensors}, f"{name}{rank}.pt")
