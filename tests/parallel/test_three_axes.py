"""Pipeline, tensor and data parallelism at once on eight ranks, and experts among them."""

from pipelines import WIDTH, Block, Job, layers
from ranks import run_ranks
from torch import nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock
from twin import STAGES

COLUMN = {"patterns": [r".*\.up\.weight"], "partition_type": "column"}
ROW = {"patterns": [r".*\.down\.weight"], "partition_type": "row"}
VOCABULARY = {"patterns": [r".*\.words\.weight"], "partition_type": "row"}
EXPERTS = {"enabled": True, "autoep_size": 2}


def tensor(*rules):
    return {"autotp_size": 2, "partition_config": {"layer_specs": [COLUMN, ROW, *rules]}}


class Mixture(Block):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 5, "num_attention_heads": 1, "num_key_value_heads": 1}
        self.moe = MixtralSparseMoeBlock(MixtralConfig(num_local_experts=4, experts_implementation="eager", **sizes))
        for weight in self.moe.parameters():
            nn.init.normal_(weight, std=0.3)

    def forward(self, x):
        x = super().forward(x)
        return x + self.moe(x)


def _local_shapes(job, ending):
    return {p.spec.local_shape for p in job.engine._sharded.parameters if p.name.endswith(ending)}


def _three_axes(folder):
    for zero in STAGES:
        recompute = {"recompute_activations": zero == 3}
        job = Job(2, zero, count=2, tensor_parallel=tensor(*[VOCABULARY] * (zero % 2)), shardwise=recompute)
        assert (job.engine.dp_world_size, _local_shapes(job, "up.weight")) == (2, {(7, WIDTH)})
        assert _local_shapes(job, "words.weight") <= ({(10, WIDTH), (9, WIDTH)} if zero % 2 else {(19, WIDTH)})
        job.assert_trains_alike()
        job.assert_ties_are_equal()
    job.assert_evaluates_alike()

    job = Job(
        2, 2, count=2, tensor_parallel=tensor(), fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    )
    job.assert_skips_an_overflow(rank=5)
    job.assert_trains_alike(tolerance=2e-3)

    def mixtures():
        return layers(block=Mixture)

    for zero in (1, 3):
        job = Job(2, zero, mixtures, count=2, tensor_parallel=tensor(), expert_parallel=EXPERTS)
        assert _local_shapes(job, "experts.down_proj") == {(2, WIDTH, 5)}
        job.assert_trains_alike()

    job.engine.save_checkpoint(folder)
    resumed = Job(4, 1, mixtures, count=2)
    resumed.engine.load_checkpoint(folder)
    resumed.twin, resumed.seen = job.twin, job.seen
    resumed.assert_trains_alike()


def test_all_axes_together_match_the_twin_and_resume_on_another_mesh(tmp_path):
    run_ranks(8, _three_axes, tmp_path, timeout=280)
