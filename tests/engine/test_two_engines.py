"""Scripts with more than one engine: chained models, adversaries, and teachers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from twin import Mlp, Twin, at_every_stage, config_for, engine_for, inputs, plain_loss, seeded

import shardwise


def _chained(stage):
    def loss_of(pair, rank, batch):
        return pair[1](pair[0](inputs(rank, batch), [0, 1, 2][: 1 + 2 * rank])).square().mean()

    models = seeded(lambda: nn.ModuleList([Mlp(), nn.Linear(1, 2)]))
    twin = Twin(models)
    engines = [engine_for(model, config_for(stage, 2)) for model in models]
    for batch in range(4):
        engines[0].backward(loss_of(engines, dist.get_rank(), batch))
        for engine in engines:
            engine.step()
        if batch % 2:
            twin.step(loss_of, [batch - 1, batch])
    twin.assert_matches(models)


def test_one_backward_trains_both_engines_while_ranks_differ():
    at_every_stage(_chained)


def _adversaries(stage):
    def train(accumulation, freeze):
        maker, critic = (engine_for(seeded(m), config_for(stage, accumulation)) for m in (lambda: nn.Linear(5, 5), Mlp))
        for batch in range(2):
            critic.zero_grad()
            critic.backward(critic(maker(inputs(0, batch)).detach()).mean())
            critic.step()
            maker.zero_grad()
            critic.requires_grad_(not freeze)
            loss = -critic(maker(inputs(0, batch))).mean()
            critic.requires_grad_(True)
            maker.backward(loss)
            maker.step()
        assert maker.global_steps == critic.global_steps == 2 // accumulation
        return shardwise.full_state_dict(critic.module)

    torch.testing.assert_close(train(1, freeze=False), train(1, freeze=True), rtol=0, atol=0)
    train(2, freeze=True)
    with pytest.raises(shardwise.UsageError, match=r"requires_grad_\(False\)"):
        train(2, freeze=False)


def test_a_critics_gradients_from_the_other_loss_are_dropped_or_refused():
    at_every_stage(_adversaries)


def _teacher(stage):
    twin, student = Twin(seeded(Mlp)), engine_for(seeded(Mlp), config_for(stage))
    teacher = shardwise.initialize(model=Mlp(), config=config_for(3))[0]
    with student.join():
        for batch in range(1 + dist.get_rank()):
            with torch.no_grad():
                teacher(inputs(0, 0))
            student.backward(plain_loss(student, dist.get_rank(), batch))
            student.step()
    twin.step(plain_loss, [0])
    twin.step_on(plain_loss, [(1, 1)])
    twin.assert_matches(student)

    other = engine_for(Mlp(), config_for(stage))
    with pytest.raises(shardwise.RankMismatchError, match=r"rank 0: in step of model \d+; rank 1: in step of model"):
        (student, other)[dist.get_rank()].step()


def test_a_joined_rank_serves_a_sharded_teacher_too():
    at_every_stage(_teacher)
