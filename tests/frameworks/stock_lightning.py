"""A script for Lightning's own DeepSpeedStrategy. `test_lightning.py` runs it under the alias."""

import importlib
import sys

import torch
from regression import OPTIMIZERS, SHARD_ALL, samples
from torch.utils.data import DataLoader, DistributedSampler
from twin import Mlp, seeded


def runs_of(package):
    pl = importlib.import_module(package)

    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = seeded(Mlp, depth=2)
            self.gain = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return ((self.net(batch["x"]) * self.gain).float() - batch["y"].float()).square().mean()

        def test_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def configure_optimizers(self):
            options = dict(OPTIMIZERS["sgd"])
            optimizer = getattr(torch.optim, options.pop("type"))(self.parameters(), **options)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7), "interval": "step"}]

    def fit(name, strategy, resume=None, **options):
        saving = pl.callbacks.ModelCheckpoint(f"{package}/{name}", "{epoch}", save_top_k=-1)
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 6.0, "logger": False, "max_epochs": 2}
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[saving], **options)
        assert isinstance(trainer.strategy, pl.strategies.DeepSpeedStrategy)
        data = DataLoader(samples(), 6, sampler=DistributedSampler(samples(), 2, trainer.global_rank, shuffle=False))
        trainer.fit(Regression(), data, ckpt_path=resume and f"{package}/{resume}/epoch=0.ckpt")
        engine = trainer.strategy.deepspeed_engine
        facts = {"stage": engine.zero_optimization_stage(), "scale": engine.optimizer.cur_scale}
        facts["loss"] = trainer.test(dataloaders=data, ckpt_path=saving.best_model_path)[0]["loss"]
        if trainer.is_global_zero:
            torch.save(facts, f"{package}/{name}/facts.pt")
            converter = importlib.import_module(f"{package}.utilities.deepspeed")
            converter.convert_zero_checkpoint_to_fp32_state_dict(saving.best_model_path, f"{package}/{name}/fp32.ckpt")

    strategy = pl.strategies.DeepSpeedStrategy
    # LightningCLI finds a strategy by its short name.
    assert [kind.__name__ for kind in pl.strategies.DDPStrategy.__subclasses__()].count(strategy.__name__) == 1
    fit("named", "deepspeed_stage_2")
    fit("config", strategy(config={"zero_optimization": {"stage": 3, **SHARD_ALL}}))
    fit("resumed", "deepspeed_stage_3_offload", resume="config")
    fit("fp16", strategy(stage=1, initial_scale_power=10), precision="16-mixed")


for name in sys.argv[1:]:
    runs_of(name)
