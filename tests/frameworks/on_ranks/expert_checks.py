import pytest
import torch
from oracle import arguments, assert_same_weights, auto_config, samples, snapshot, train_plainly, watch, windows
from transformers import AutoModelForCausalLM, Trainer


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_trainer_with_its_own_optimizer_trains_saves_and_resumes(pretrained, folder, stage):
    path, config = pretrained("mixtral"), auto_config(stage, expert_parallel={"enabled": True, "autoep_size": 2})
    plain = AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")
    before = snapshot(plain)

    def new_trainer():
        settings = {"max_grad_norm": 0.1, "gradient_checkpointing": stage == 3, "logging_steps": 1}
        args = arguments(folder, config, save_strategy="steps", save_steps=2, **settings)
        return Trainer(AutoModelForCausalLM.from_pretrained(path), args, train_dataset=samples(20))

    seen = watch(trainer := new_trainer())
    trainer.train()
    assert any(parameter.spec.boxes for parameter in trainer.model_wrapped._sharded.parameters)
    norms = train_plainly(plain, torch.optim.SGD(plain.parameters(), 0.5), windows(seen), clip=0.1)
    assert [entry["grad_norm"] for entry in trainer.state.log_history[:3]] == pytest.approx(norms, rel=1e-4)
    assert_same_weights(trainer.model, plain, before)
    assert trainer.evaluate(samples(5))["eval_loss"] > 0

    trainer.save_model(folder / "saved")
    torch.distributed.barrier()
    saved = AutoModelForCausalLM.from_pretrained(folder / "saved")
    assert_same_weights(saved, plain, before)

    (resumed := new_trainer()).train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert_same_weights(resumed.model, plain, before)
