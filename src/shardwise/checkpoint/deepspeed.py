"""Read a checkpoint that DeepSpeed wrote, at any ZeRO stage."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.deepspeed_layouts import Place, each_cut, end_to_end, joined, recognised, stale_ranks
from shardwise.checkpoint.encoding import needs_opt_in
from shardwise.checkpoint.load_model import warn_once
from shardwise.checkpoint.stored import Member, StoredOptimizer, StoredTensor, inside, some_of
from shardwise.checkpoint.torch_pickles import Inert, check_archive, first_inert, read_pickle
from shardwise.checkpoint.training_state import plain_name
from shardwise.errors import CheckpointError

_WHOLE_MODEL = "mp_rank_00_model_states.pt"
_MODEL_PART = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_OPTIMIZER_PART = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_OTHER_PARALLELISM = re.compile(r"layer_\d+.*model_states|expp_rank_|.*mp_rank_(?!00_)")
# Client state is merged into the same dict as these.
_OWN_KEYS = frozenset(
    {"module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"}
    | {"shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names"}
    | {"skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version"}
    | {"checkpoint_parallel_dimensions", "universal_checkpoint_info"}
)


def is_deepspeed_folder(folder: Path) -> bool:
    return any(folder.glob("*_states.pt"))


class DeepSpeedCheckpoint:
    checks_pieces = False
    saved_at: str | None = None
    excluded: Sequence[str] = ()
    stage_leaders: Sequence[int] = (0,)

    def __init__(self, folder: Path, *, allow_pickle: bool) -> None:
        self._folder = folder
        self._allow_pickle = allow_pickle
        self._files: list[Path] = []
        self.weights: dict[str, StoredTensor] = {}
        self.gradients: dict[str, StoredTensor] = {}
        self.ties: dict[str, str] = {}
        self._places: dict[str, Place] = {}
        self._extras: dict[str, Any] = {}
        self._refuse_other_layouts()
        try:
            self._open()
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            raise CheckpointError(f"{folder} is not laid out as DeepSpeed's checkpoints are: {error!r}") from error

    def optimizer(self, training: Sequence[Sequence[Member]], rank: int) -> StoredOptimizer | None:
        if self._lacks_optimizer_files:
            raise CheckpointError(
                f"{self._folder / _OPTIMIZER_PART.format(0)} is missing; for weights alone, pass load_module_only=True"
            )
        if not self._wrappers:
            return None
        states = self._optimizer_states()
        if self._places:
            return _Optimizer(states, self._places)
        try:
            return _Optimizer(states, _by_position(states[0], training))
        except CheckpointError as error:  # which matters only if the state is asked for
            return _Optimizer(states, {}, error)

    def record(self, name: str, rank: int) -> Any:
        model = self._models[rank if rank < len(self._models) else 0]
        value: Any = None
        if name == "client_state":
            value = {key: value for key, value in model.items() if key not in _OWN_KEYS}
        elif name == "counters":
            value = {key: model[key] for key in ("global_steps", "global_samples", "skipped_steps") if key in model}
        elif name == "scheduler" and model.get("lr_scheduler") is not None:
            value = {"class": None, "state": model["lr_scheduler"]}
        elif name == "loss_scale" and self._wrappers:
            value = _loss_scale(self._wrappers[0])
        elif name == "optimizer_extras" and self._wrappers:
            inner = self._optimizer_states()[0]
            state = {key: value for key, value in inner["state"].items() if not isinstance(key, int)}
            entries = {key: value for key, value in inner.items() if key not in ("state", "param_groups")}
            value = {"state": state, "entries": entries} if state or entries else None
        elif name == "extra_state":
            value = dict(self._extras)
        elif name == "buffers":
            value = {plain_name(key): model["module"][key] for key in model["buffer_names"] if key in model["module"]}
        if kind := first_inert(value):
            raise needs_opt_in(name, kind)
        return value

    def is_uniform(self, name: str) -> bool:
        return name == "optimizer_extras"

    def contents(self) -> list[str]:
        model = self._models[0]
        held = {
            "optimizer state": self._wrappers,
            "scheduler": model.get("lr_scheduler"),
            "loss scale": self.record("loss_scale", 0),
            "client state": model.keys() - _OWN_KEYS,
        }
        return [name for name, value in held.items() if value]

    def files(self) -> list[Path]:
        return self._files

    def check_file(self, path: Path, *, contents: bool = True) -> None:
        if contents:
            check_archive(path)

    def _optimizer_states(self) -> list[Mapping[str, Any]]:
        """Each rank's, as torch's `state_dict` gives it."""
        return list(map(_inner_state, self._wrappers))

    def _refuse_other_layouts(self) -> None:
        for path in sorted(self._folder.glob("*_states.pt")):
            if _OTHER_PARALLELISM.match(path.name):
                raise CheckpointError(f"{path} is of tensor, pipeline or expert parallelism, whose files are not read")
        if (self._folder / "offloaded_tensors").exists():
            raise CheckpointError(f"{self._folder} was saved with NVMe offload, whose files Shardwise does not read")

    def _read(self, name: str) -> Any:
        self._files.append(inside(self._folder, name))
        return read_pickle(self._files[-1], allow_pickle=self._allow_pickle)

    def _open(self) -> None:
        is_cut = any(self._folder.glob(_MODEL_PART.format("*")))
        first = self._read(_MODEL_PART.format(0) if is_cut else _WHOLE_MODEL)
        self.path = self._files[0]
        self.writer = f"DeepSpeed {first.get('ds_version', '')}".strip()
        self.ranks: int = first["dp_world_size"]
        self.step: int | None = first["global_steps"]
        self._models = [first, *(self._read(_MODEL_PART.format(rank)) for rank in range(1, self.ranks) if is_cut)]
        if len({model["global_steps"] for model in self._models}) > 1:
            raise CheckpointError(f"the model states in {self._folder} are of different saves")
        self._read_optimizer(first, is_cut=is_cut)
        zero = first.get("ds_config", {}).get("zero_optimization", {})
        self.stage: int | None = zero.get("stage", 0) if isinstance(zero, Mapping) else int(zero)
        self._find_weights(first, is_cut=is_cut)

    def _read_optimizer(self, first: Mapping[str, Any], *, is_cut: bool) -> None:
        self._wrappers = [first["optimizer"]] if first.get("optimizer") else []
        self._lacks_optimizer_files = first.get("param_shapes") is not None and not any(
            self._folder.glob("*optim_states.pt")
        )
        if self._lacks_optimizer_files and not is_cut:
            warn_once(f"{self._folder} has no optim_states files, so its weights are the model's and not the masters")
        elif first.get("param_shapes") is not None:
            name = "bf16_" * any(self._folder.glob(f"bf16_{_OPTIMIZER_PART.format('*')}")) + _OPTIMIZER_PART
            self._wrappers = [self._read(name.format(rank))["optimizer_state_dict"] for rank in range(self.ranks)]
        for count in (wrapper.get("partition_count", self.ranks) for wrapper in self._wrappers):
            if set(count if isinstance(count, list) else [count]) != {self.ranks}:
                raise CheckpointError(f"{self._folder} is cut {count} ways among {self.ranks} ranks, which is not read")

    def _find_weights(self, first: Mapping[str, Any], *, is_cut: bool) -> None:
        module = {key: value for key, value in first["module"].items() if isinstance(value, torch.Tensor)}
        self._extras = {key: value for key, value in first["module"].items() if key not in module}
        buffers, ties = set(first["buffer_names"]), dict(first.get("shared_params") or {})
        by_memory: dict[object, str] = {}
        for name, tensor in module.items():
            if tensor.numel() and (seen := by_memory.setdefault((tensor.data_ptr(), tensor.shape), name)) != name:
                ties[name] = seen
        # At stage 3, the model's own entries for parameters are empty.
        whole = {
            name: t for name, t in module.items() if name not in ties and (t.numel() or name in buffers or not is_cut)
        }
        found = {name: joined(name, tensor.shape, [tensor]) for name, tensor in whole.items()}
        for name, shape in (first.get("frozen_param_shapes") or {}).items() if is_cut else ():
            found[name] = joined(name, shape, [model["frozen_param_fragments"][name] for model in self._models])
        found |= self._find_masters(first, whole, is_cut=is_cut)
        self.weights = {plain_name(name): found[name] for name in {**module, **found} if name in found}
        self.ties = {plain_name(name): plain_name(to) for name, to in ties.items() if to in found and name not in found}
        # Without masters, nothing says which parameters were frozen.
        trained = self._places or self.weights
        buffers = set(map(plain_name, buffers))
        self.kinds: Mapping[str, str] = {
            name: "buffer" if name in buffers else "trained" if name in trained else "frozen" for name in self.weights
        }

    def _find_masters(
        self, first: Mapping[str, Any], whole: Mapping[str, torch.Tensor], *, is_cut: bool
    ) -> dict[str, StoredTensor]:
        """`whole` is what the model's own file holds."""
        found: dict[str, StoredTensor] = {}
        masters = [_flat_masters(wrapper) for wrapper in self._wrappers]
        if not (masters and masters[0]):
            return found
        candidates = {name: tensor for name, tensor in whole.items() if name not in first["buffer_names"]}
        gaps = self._wrappers[0].get("param_alignment_paddings")
        for flat, shapes in enumerate(first.get("param_shapes") or recognised(masters[0], candidates)):
            lengths = [theirs[flat].numel() for theirs in masters]
            places = (
                each_cut(flat, shapes, lengths) if is_cut else end_to_end(flat, shapes, lengths, gaps and gaps[flat])
            )
            found |= {name: place.within(name, [theirs[flat] for theirs in masters]) for name, place in places.items()}
            self._places |= {plain_name(name): place for name, place in places.items()}
        if not is_cut:
            self._require_one_save({name: (found[name], whole[name]) for name in whole if name in found})
        return found

    def _require_one_save(self, pairs: Mapping[str, tuple[StoredTensor, torch.Tensor]]) -> None:
        """DeepSpeed overwrites a tag file by file. A few weights that differ are more likely a script's own edits."""
        verdicts = {name: stale_ranks(masters, weight) for name, (masters, weight) in pairs.items()}
        for rank in range(len(self._wrappers)):
            theirs = [verdict[rank] for verdict in verdicts.values() if rank in verdict]
            if 2 * sum(theirs) > len(theirs):
                raise CheckpointError(
                    f"rank {rank}'s masters do not match the weights in {self.path}: the files are of different saves"
                )
        if names := [name for name, verdict in verdicts.items() if any(verdict.values())]:
            warn_once(f"in {self._folder}, these weights differ from their masters, which are used: {some_of(names)}")


def _flat_masters(wrapper: Mapping[str, Any]) -> list[torch.Tensor]:
    """One for each tensor that the inner optimizer updates. Plain fp32 training has none."""
    for key in ("single_partition_of_fp32_groups", "fp32_flat_groups", "fp32_groups_flat"):
        if key in wrapper:
            return list(wrapper[key])
    return [master for group in wrapper.get("fp32_groups", ()) for master in group]


def _inner_state(wrapper: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = wrapper.get("base_optimizer_state") or wrapper.get("optimizer_state_dict") or wrapper
    if isinstance(inner, list):  # `elastic_checkpoint` keeps the state of each group, and not its options
        step = wrapper.get("base_optimizer_state_step")
        return {
            "state": dict(enumerate(inner)),
            "param_groups": [{"params": [n], "step": step} for n in range(len(inner))],
        }
    return inner


def _loss_scale(wrapper: Mapping[str, Any]) -> dict[str, Any] | None:
    if not wrapper.get("dynamic_loss_scale"):
        return None
    fields = scaler.fields if isinstance(scaler := wrapper.get("loss_scaler"), Inert) else wrapper
    clean_steps = fields["cur_iter"] - fields["last_overflow_iter"] - 1
    return {"scale": float(fields["cur_scale"]), "credit": fields.get("cur_hysteresis", 1), "clean_steps": clean_steps}


def _by_position(saved: Mapping[str, Any], training: Sequence[Sequence[Member]]) -> dict[str, Place]:
    """Stage 0 in fp32 numbers its parameters, with or without the frozen ones, and drops empty groups."""
    numbers = [group["params"] for group in saved["param_groups"] if group["params"]]
    for with_frozen in (True, False):
        groups = [kept for group in training if (kept := [member for member in group if with_frozen or member.trained])]
        if list(map(len, groups)) == list(map(len, numbers)):
            pairs = [pair for both in zip(groups, numbers, strict=True) for pair in zip(*both, strict=True)]
            moments = [(member, saved["state"].get(number, {})) for member, number in pairs]
            if all(_fits(value, member.shape) for member, state in moments for value in state.values()):
                return {member.name: Place(number, member.shape, [slice(None)]) for member, number in pairs}
    raise CheckpointError(
        "DeepSpeed's stage 0 does not name its optimizer state, so the optimizer must have the same parameters in the "
        "same order; to start with fresh state, pass load_optimizer_states=False"
    )


def _fits(value: Any, shape: tuple[int, ...]) -> bool:
    """Factored state has 1 for a dimension, or lacks it."""
    return not isinstance(value, torch.Tensor) or set(value.shape) <= {1, *shape}


class _Optimizer:
    classes: Sequence[str] = ()
    joins_unlike_stages = False

    def __init__(
        self, ranks: Sequence[Mapping[str, Any]], places: Mapping[str, Place], unnamed: CheckpointError | None = None
    ) -> None:
        self._states = [rank["state"] for rank in ranks]
        self._places = places
        self._unnamed = unnamed
        groups = ranks[0]["param_groups"]
        self._group_of = {number: group for group in groups for number in group["params"]}
        self.groups: Sequence[Sequence[str]] = [
            [name for name, place in places.items() if self._group_of[place.flat] is group] for group in groups
        ]
        self.options: Sequence[Mapping[str, Any]] = [
            {k: v for k, v in group.items() if k not in ("params", "param_names", "step") and not first_inert(v)}
            for group in groups
        ]

    def state_of(self, name: str) -> dict[str, Any]:
        if self._unnamed:
            raise self._unnamed
        if name not in self._places:
            return {}
        place = self._places[name]
        ranks, group = [states.get(place.flat, {}) for states in self._states], self._group_of[place.flat]
        if len({float(theirs.get("step", 0)) for theirs in ranks}) > 1:
            raise CheckpointError(f"its ranks' optimizer states of {name} are of different saves")
        state: dict[str, Any] = {}
        for key, value in ranks[0].items():
            is_array = isinstance(value, torch.Tensor) and value.dim() > 0
            if is_array and (value.shape == place.shape or place.ranges[0] != slice(None)):
                state[key] = place.within(f"{key} of {name}", [theirs[key] for theirs in ranks])
            elif kind := first_inert(value):
                raise needs_opt_in(f"the optimizer's {key} of {name}", kind)
            else:
                state[key] = value.clone() if isinstance(value, torch.Tensor) else value
        # DeepSpeed's kernels count in an int, some of them for the whole group. torch counts in a tensor.
        if state and (step := state.get("step", group.get("step"))) is not None:
            state["step"] = torch.tensor(float(step), device="cpu")
        if state.keys() == {"step", "exp_avg_sq"} and "betas" not in group:  # its Adagrad
            state["sum"] = state.pop("exp_avg_sq")
        return state
