"""After an update, hand each rank's new weights to the ranks that keep them too."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from shardwise.distributed.mesh import Axis
from shardwise.distributed.streams import Transfer, finish
from shardwise.offload.disk import evict
from shardwise.sharding.flat_buffer import FlatBuffer
from shardwise.sharding.unit import Unit

if TYPE_CHECKING:
    from shardwise.sharding.model import ShardedModel


class Publication:
    """On GPUs at stages 1 and 2, later units arrive while the next forward computes with the earlier ones."""

    def __init__(self, model: "ShardedModel") -> None:
        self._model = model
        self._overlaps = False
        self._arriving: dict[Unit, list[Transfer]] = {}

    def overlap_with_forward(self) -> None:
        """Call it once, when the model is built. It does nothing where there is nothing to gain."""
        model = self._model
        spread = any(buffer.placement.optimizer_shards > 1 for buffer in model.buffers)
        if spread and model.groups.default_transport() and not any(unit.reshards for unit in model.units):
            self._overlaps = True
            for unit in model.units:  # for code that takes weights to an extension, past the parameters' own guard
                for module in unit.users:
                    model.platform.wrap(module, "forward", functools.partial(self._before_forward, unit))

    def start(self) -> None:
        """Collective."""
        streams = self._model.groups.streams
        for unit in self._model.units:
            for buffer in (buffer for buffer in unit.buffers if buffer.publish_over):
                self._arriving.setdefault(unit, []).append(transfer := streams.overlapped(self._publish(buffer)))
                next(transfer)
                if buffer.weights.is_offloaded or buffer.weights.is_on_disk:  # one at a time, to bound memory
                    finish(transfer)
                    streams.host_waits_for_copies()
        for unit in list(self._arriving):
            # The script could read weights through an alias that it holds, and we would not hear of it.
            if self._overlaps and not any(parameter.has_aliases() for parameter in unit.parameters):
                for parameter in unit.parameters:
                    parameter.await_arrival()
            else:
                self.finish(unit)

    def finish(self, unit: Unit | None = None) -> None:
        """Make the computation wait for one unit's new weights, or for all."""
        for each in [unit] if unit else list(self._arriving):
            if (transfers := self._arriving.pop(each, None)) is not None:
                with self._model.timeline.waiting():
                    for transfer in transfers:
                        finish(transfer)
                for parameter in each.parameters:
                    parameter.has_arrived()

    def _publish(self, buffer: FlatBuffer) -> Transfer:
        groups, shard = self._model.groups, buffer.weights.shard
        # The script's own collectives may come meanwhile, and only their own communicator keeps order with them.
        is_all = buffer.placement.size(Axis.OPTIMIZER_SHARD) == len(groups.ranks)
        transport = (is_all and self._overlaps and groups.default_transport()) or buffer.publish_over
        assert transport
        if not buffer.weights.is_offloaded:
            yield from transport.gather(shard)
        else:
            staged = groups.streams.copy(groups.pool.take(len(shard), shard.dtype, groups.device), shard)
            yield from transport.gather(staged)
            groups.streams.copy(shard, staged)
        evict(shard)

    def _before_forward(
        self, unit: Unit, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            self._overlaps = False  # such a forward will run again without passing here
        elif self._arriving:
            self.finish(unit)
        return forward(*args, **kwargs)
