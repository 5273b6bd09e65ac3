"""Read what DeepSpeed's `ds_to_universal.py` makes: the model's files, and in `zero/` a folder for each parameter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.deepspeed import DeepSpeedCheckpoint
from shardwise.checkpoint.deepspeed_layouts import Place, joined
from shardwise.checkpoint.stored import StoredTensor
from shardwise.checkpoint.training_state import plain_name
from shardwise.errors import CheckpointError

_MOMENTS = ("exp_avg", "exp_avg_sq")


def open_deepspeed(folder: Path, *, allow_pickle: bool) -> DeepSpeedCheckpoint:
    kind = UniversalCheckpoint if (folder / "zero").is_dir() else DeepSpeedCheckpoint
    return kind(folder, allow_pickle=allow_pickle)


class UniversalCheckpoint(DeepSpeedCheckpoint):
    def _refuse_other_layouts(self) -> None:
        """Tensor parallelism's splits have been joined. Frozen ones have not, and will not fit the model."""
        for path in (*self._folder.glob("layer_*"), *self._folder.glob("expp_rank_*")):
            raise CheckpointError(f"{path} is of pipeline or expert parallelism, whose files are not read")

    def _optimizer_states(self) -> list[Mapping[str, Any]]:
        return [self._state]

    def _read_optimizer(self, first: Mapping[str, Any], *, is_cut: bool) -> None:
        self._wrappers = [self._read("zero/optimizer_state.pt")]
        self._lacks_optimizer_files = False

    def _find_masters(
        self, first: Mapping[str, Any], whole: Mapping[str, torch.Tensor], *, is_cut: bool
    ) -> dict[str, StoredTensor]:
        """It also numbers the parameters, and makes the state of an optimizer that holds them one by one."""
        common = self._wrappers[0]
        groups = [{**group, "params": []} for group in common["param_groups"]]
        group_of = {flat: place for place, group in enumerate(common["param_groups"]) for flat in group["params"]}
        of_flats = common.get("optimizer_state_dict", {}).get("state", {})  # stage 3 has its step counts only there
        found, states = {}, dict[int, dict[str, Any]]()
        for flat, shapes in enumerate(first["param_shapes"]):
            for name, shape in shapes.items():
                master, number = self._tensor(name, "fp32", shape), len(states)
                found[name] = joined(name, master.shape, [master])
                self._places[plain_name(name)] = Place(number, tuple(master.shape), [slice(None)])
                groups[group_of[flat]]["params"].append(number)
                states[number] = {key: self._tensor(name, key, master.shape) for key in _MOMENTS}
                if (self._folder / (path := f"zero/{name}/step.pt")).exists():
                    states[number]["step"] = self._read(path)
                elif "step" in of_flats.get(flat, {}):
                    states[number]["step"] = of_flats[flat]["step"]
                elif groups[group_of[flat]].get("step") is None:
                    raise CheckpointError(f"{self._folder / path} is missing")
        self._state = {"state": states, "param_groups": groups}
        return found

    def _tensor(self, name: str, key: str, shape: torch.Size) -> torch.Tensor:
        """Stage 3 leaves it flat. Otherwise it has its true shape, and `shape` may be that of one rank's split."""
        content = self._read(path := f"zero/{name}/{key}.pt")
        tensor = content["param"] if isinstance(content, Mapping) else content
        if not isinstance(tensor, torch.Tensor):
            raise CheckpointError(f"{self._folder / path} holds no tensor")
        if isinstance(content, Mapping) and key == "fp32":
            return tensor
        if tensor.numel() != torch.Size(shape).numel():
            raise CheckpointError(f"{self._folder / path} has {tensor.numel()} elements, for the shape {list(shape)}")
        return tensor.reshape(shape)
