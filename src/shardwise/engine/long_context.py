"""What a config's keys for long sequences ask of one model."""

import functools
from typing import Any

from torch import nn

from shardwise.config.schema import Config
from shardwise.errors import ConfigError
from shardwise.parallel.attention import SequenceParallelAttention, refuse_token_mixing
from shardwise.parallel.group import SequenceGroup
from shardwise.parallel.pretrained_head import has_tileable_head, runs_as_its_class_does, tiled_forward
from shardwise.parallel.pretrained_layers import SplitLayers, pretrained_models
from shardwise.parallel.pretrained_mlp import mlps_in, tiled_mlp_forward
from shardwise.parallel.script_groups import TransformersMpu, initialize_sequence_parallel
from shardwise.sharding.platform import Platform


class LongContext:
    """Building it changes nothing, and refuses what the model cannot do."""

    def __init__(self, model: nn.Module, config: Config, mpu: Any) -> None:
        self._config, own = config, config.shardwise
        is_split, parts = config.sequence_parallel_size > 1, pretrained_models(model).values()
        modules = dict(model.named_modules()) if is_split else {}
        self._attentions = {name: m for name, m in modules.items() if isinstance(m, SequenceParallelAttention)}
        self._layers = None
        if is_split and isinstance(mpu, TransformersMpu):
            self._layers = SplitLayers(model, given_slices=True, whole_in_eval=mpu.whole_in_eval)
        elif is_split and not config.script_cuts_sequences and self._attentions:
            refuse_token_mixing(modules.items())
        elif is_split and not config.script_cuts_sequences:
            self._layers = SplitLayers(model, given_slices=False)
        self.members_share_loss = self._layers is not None and not config.script_cuts_sequences
        """Each rank of a sequence group has the loss of the whole batch, not that of its slice."""

        self._heads = [part for part in parts if has_tileable_head(part)] if own.tiled_loss or self._layers else []
        if own.tiled_loss and not self._heads:
            raise ConfigError(
                "shardwise.tiled_loss needs a transformers causal language model with the library's own loss; "
                "in any other, call shardwise.tiled_cross_entropy"
            )
        self._mlps = dict.fromkeys(mlp for part in parts for mlp in mlps_in(part)) if own.tiled_mlp else {}
        if own.tiled_mlp and not self._mlps:
            raise ConfigError(
                "shardwise.tiled_mlp needs a transformers model with modules whose class is named ...MLP, and that "
                "have no router or convolution; in any other, call shardwise.tiled"
            )

    def install(self, group: SequenceGroup, platform: Platform) -> None:
        """Before the units are built. Their wrappers then lie outside these, and serve the other ranks at the end."""
        config = self._config
        if config.script_cuts_sequences:
            initialize_sequence_parallel(group.size)
        for name, attention in self._attentions.items():
            attention.split_over(group, name, platform, needs_cut=not config.script_cuts_sequences)
        if self._layers:
            self._layers.install(group, platform)
        for model in self._heads:
            # A forward that another library has replaced may not use the head, and then needs whole sequences.
            layers = self._layers if self.members_share_loss and runs_as_its_class_does(model) else None
            if layers or config.shardwise.tiled_loss:
                around = functools.partial(tiled_forward, model, config.shardwise.tile_size, layers)
                platform.wrap(model, "forward", around)
        for mlp in self._mlps:
            platform.wrap(mlp, "forward", functools.partial(tiled_mlp_forward, config.shardwise.tile_size))
