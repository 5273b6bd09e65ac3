"""The script's optimizer, turned to this rank's masters for the length of an update."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise.distributed.coordinator import digest
from shardwise.errors import UsageError
from shardwise.optim import groups
from shardwise.optim.masters import in_master_dtype, introduce, optimizers_in
from shardwise.optim.own_step import FusedStep
from shardwise.optim.rows import ShardRow, masters_in_place
from shardwise.optim.rules import Rule, keep_state_in_store
from shardwise.optim.state import StateLayout, gather_in_state_dicts, share_outlines
from shardwise.optim.whole import WholeStep, choose_owner
from shardwise.sharding.model import ShardedModel
from shardwise.sharding.parameter import ShardedParameter, sharded_parameter


class OptimizerShards:
    """Between updates its groups hold the model's parameters, and its state means their whole tensors."""

    def __init__(self, optimizer: Optimizer, model: ShardedModel, choose_rule: Callable[[], Rule], rule: Rule) -> None:
        """Collective. `choose_rule` is asked again when the groups change."""
        self.optimizers = optimizers_in(optimizer)
        self.rule = rule
        self.rows: list[ShardRow] = []
        """One for each trained parameter, in the same order on all ranks."""
        self.are_in_place = False
        self._optimizer = optimizer
        self._model = model
        self._choose_rule = choose_rule
        self._layouts: dict[ShardedParameter, StateLayout] = {}
        self._burdens: dict[frozenset[int], Counter[int]] = {}
        self._members: list[list[int]] = []
        self._group_of: dict[ShardedParameter, int] = {}
        self._read_groups()
        model.coordinator.require_same("optimizers", self.facts())
        # Owners of whole state are chosen in the order of the groups, and state dicts of single ranks rely on that.
        first_ranks = model.coordinator.share_json([parameter.number for parameter in self._group_of])[0]
        self._make_rows([model.parameters[number] for number in first_ranks])
        gather_in_state_dicts(optimizer)
        self.share_outlines()

    def holds(self, parameter: ShardedParameter) -> bool:
        if parameter not in self._group_of and self._groups_have_changed():
            return any(
                tensor is parameter.tensor for group in self._optimizer.param_groups for tensor in group["params"]
            )
        return parameter in self._group_of

    def layout_of(self, parameter: ShardedParameter) -> StateLayout:
        """Of a parameter that it holds. A frozen one is given masters."""
        if parameter not in self._layouts:
            self._model.gradients.start_keeping(parameter)
            self.refresh()
        return self._layouts[parameter]

    def refresh(self) -> None:
        """Follow groups that were added or changed, and parameters that were unfrozen. It needs no other rank."""
        if changed := self._groups_have_changed():
            self._read_groups()
        if changed or len(self.rows) != sum(parameter.trainable for parameter in self._group_of):
            was_whole, self.rule = isinstance(self.rule, WholeStep), self._choose_rule()
            if was_whole != isinstance(self.rule, WholeStep):
                raise UsageError("the optimizer's new options need another layout of its state; call initialize again")
            self._make_rows(sorted(self._group_of, key=lambda parameter: parameter.number))

    def facts(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {**groups.membership(self._optimizer, self.order), **groups.options(self._optimizer, self.order)}

    def options_digest(self) -> int:
        """Of the groups' options, the rates aside."""
        # An optimizer that sees other parameters on each rank may keep what it learns of them in its groups.
        options = {} if isinstance(self.rule, WholeStep) else groups.options(self._optimizer, self.order)
        return digest([text for key, text in options.items() if not key.startswith("lr ")])

    def rates(self) -> list[float]:
        rates = (self._optimizer.param_groups[place].get("lr") for place in self.order)
        return [math.nan if rate is None else float(rate) for rate in rates]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Inside, masters stand in the groups, and the state is this rank's."""
        self.are_in_place = True
        try:
            with masters_in_place(self.optimizers, self.rows):
                yield
        finally:
            self.are_in_place = False

    def apply(self, rows: list[tuple[ShardRow, torch.Tensor]], gradient_factor: float) -> None:
        """Update these rows with their gradients. Collective."""
        # The fused kernels find this rank's part of the state by themselves.
        with contextlib.nullcontext() if isinstance(self.rule, FusedStep) else self.in_place():
            self.rule.apply(rows, gradient_factor)
        if isinstance(self.rule, WholeStep):
            self.share_outlines()

    def share_outlines(self) -> None:
        """After state has changed on the ranks that store it. All ranks must be here."""
        for each in {id(each.state): each for each in self.optimizers}.values():
            share_outlines(each, (row.layout for row in self.rows))

    def load_state_dict(self, load: Callable[..., None], state_dict: dict[str, Any], **options: Any) -> None:
        """Load whole state, or what this rank's `state_dict` held when that gave shards. All ranks call it."""
        self.refresh()
        own = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        given = {
            parameter: number
            for number, tensor in zip(numbers, own, strict=False)
            if (parameter := sharded_parameter(tensor)) and state_dict["state"].get(number)
        }
        is_sharded = any(p.spec.storage.placement.state_shards > 1 or p.spec.boxes for p in self._group_of)
        wanted = [parameter.number for parameter in given]
        if is_sharded:
            self._model.barrier("optimizer.load_state_dict")
            wanted = [number for theirs in self._model.coordinator.share_json(wanted) for number in theirs]
        state = dict(state_dict["state"])
        for parameter in (self._model.parameters[number] for number in sorted(set(wanted))):
            layout = self.layout_of(parameter)
            if parameter in given:
                layout.require_fit(state[given[parameter]])
                state[given[parameter]] = layout.to_local(state[given[parameter]])
        with self.in_place():
            load({**state_dict, "state": {key: value for key, value in state.items() if value != {}}}, **options)
            self._keep_state_in_stores()
        self.share_outlines()

    def _groups_have_changed(self) -> bool:
        return self._members != [list(map(id, group["params"])) for group in self._optimizer.param_groups]

    def _read_groups(self) -> None:
        group_of = {}
        for number, group in enumerate(self._optimizer.param_groups):
            for tensor in group["params"]:
                parameter = sharded_parameter(tensor)
                if parameter is None or parameter.model is not self._model:
                    raise UsageError(
                        f"the optimizer holds a tensor of shape {list(tensor.shape)} that was not a parameter of the "
                        "model when it was sharded; register it on the model, and call initialize again"
                    )
                if self._model.gradients.was_dropped(parameter) and not parameter.trainable:
                    raise UsageError(f"{parameter.name} joined the optimizer after backward; add its group before that")
                group_of[parameter] = number
        self._group_of, self.order = group_of, groups.group_order(self._optimizer)
        self._members = [list(map(id, group["params"])) for group in self._optimizer.param_groups]
        self.membership_digest = digest(groups.membership(self._optimizer, self.order))

    def _make_rows(self, parameters: list[ShardedParameter]) -> None:
        new = [parameter for parameter in parameters if parameter.trainable and parameter not in self._layouts]
        masters = {row.parameter: row.master for row in self.rows}
        for parameter in new:
            owner = choose_owner(parameter, self._burdens) if isinstance(self.rule, WholeStep) else None
            self._layouts[parameter] = StateLayout(parameter, owner)
        self.rows = [
            ShardRow.of(layout, self._group_of[parameter], masters.get(parameter))
            for parameter, layout in self._layouts.items()
            if parameter in self._group_of
        ]
        fresh = [row for row in self.rows if row.parameter not in masters]
        introduce(self._optimizer, {row.parameter.tensor: row.master for row in fresh})
        with self.in_place():
            for row in fresh:
                for state in (each.state[row.master] for each in self.optimizers if row.master in each.state):
                    state.update(in_master_dtype(state, row.parameter.came_in, row.master.dtype))
            self._keep_state_in_stores()

    def _keep_state_in_stores(self) -> None:
        for row in self.rows:
            for each in self.optimizers:
                keep_state_in_store(each, row)
