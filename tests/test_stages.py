"""Every stage and layout against one plain process."""

import pytest
from ranks import run_ranks
from twin import STAGES, Mlp, adamw, assert_trains_like_twin, config_for, seeded, sgd


def _train(stage):
    for make_optimizer in (sgd, adamw):
        for accumulation, clip in ((1, 0), (3, 0.5)):
            config = config_for(stage, accumulation, gradient_clipping=clip)
            assert_trains_like_twin(seeded(Mlp), config, make_optimizer=make_optimizer, steps=4)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("stage", STAGES)
def test_weights_match_plain_pytorch(stage, world_size):
    run_ranks(world_size, _train, stage)
