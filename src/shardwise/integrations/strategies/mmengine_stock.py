"""What MMEngine's `DeepSpeedStrategy` needs in an aliased job. The rest of it runs on the engine as it is."""

import functools
from typing import Any

from shardwise.integrations.strategies.mmengine_startup import place_preprocessors, start_ranks
from shardwise.integrations.strategies.mmengine_state import at_its_true_position, with_objects, without_objects
from shardwise.integrations.strategies.saving import opting_in_by


def adjust_strategy(module: Any) -> None:
    strategy, wrapper = module.DeepSpeedStrategy, module.MMDeepSpeedEngineWrapper
    wrap_model = strategy._wrap_model

    def wrap_and_place(self: Any, model: Any) -> Any:
        wrapped = wrap_model(self, model)
        place_preprocessors(wrapped.model)
        return wrapped

    def save_checkpoint(self: Any, *args: Any, client_state: Any = None, **kwargs: Any) -> Any:
        state = without_objects(at_its_true_position(client_state or {}))
        saved = self.model.save_checkpoint(*args, client_state=state, **kwargs)
        self.model.wait_for_checkpoint()  # the hook goes on to name it as the one to resume from
        return saved

    def load_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Any:
        with opting_in_by("strategy=dict(type='ShardwiseStrategy', allow_pickle=True)"):
            path, state = self.model.load_checkpoint(*args, **kwargs)
        return path, state and with_objects(state, trusted=kwargs.get("allow_pickle", False))

    # Each new strategy calls it, and a second call would raise.
    module.register_deepspeed_optimizers = functools.cache(module.register_deepspeed_optimizers)
    strategy._wrap_model = wrap_and_place
    strategy._setup_distributed = lambda self, *args, **options: start_ranks(*args, **options)
    wrapper.save_checkpoint, wrapper.load_checkpoint = save_checkpoint, load_checkpoint
