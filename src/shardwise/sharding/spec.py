"""What is decided about a parameter before it is sharded. The core reads it, and knows no other parallel axis."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from shardwise.distributed.mesh import Placement
from shardwise.offload.stores import Store
from shardwise.precision.policy import Dtypes
from shardwise.sharding.boxes import Boxes, Division

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor import Placement as TensorPlacement


@dataclass(frozen=True)
class Storage:
    """How a parameter is kept. Those of a unit that agree on all of this share a flat buffer."""

    placement: Placement
    dtypes: Dtypes
    weight_store: Store
    state_store: Store
    """For masters, reduced gradients and optimizer state."""

    def frozen(self) -> "Storage":
        """The same with no state, which is all that a parameter needs until it is trained."""
        placement, dtypes = self.placement.without_state(), self.dtypes.frozen()
        return replace(self, placement=placement, dtypes=dtypes, state_store=self.weight_store)


@dataclass(frozen=True)
class Split:
    """A parameter's division among ranks outside the data mesh, such as `parallelize_module` makes."""

    mesh: "DeviceMesh"
    placements: tuple["TensorPlacement", ...]
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    """Of this rank's box, which is what flat buffers cut."""

    @classmethod
    def of(cls, tensor: "DTensor") -> "Split":
        return cls(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape), tuple(tensor.to_local().shape))

    def distributed(self, box: torch.Tensor) -> "DTensor":
        """Differentiable, and without communication."""
        from torch.distributed.tensor import DTensor

        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(box, self.mesh, self.placements, shape=torch.Size(self.shape), stride=stride)

    def box_of(self, whole: torch.Tensor) -> torch.Tensor:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole.detach(), self.mesh, self.placements, src_data_rank=None).to_local()


@dataclass(frozen=True)
class ParameterSpec:
    shape: tuple[int, ...]
    """Of the script's tensor. That is the whole one, as one plain process has it, unless the model splits itself."""
    storage: Storage
    """While it is trained."""
    split: Split | None = None
    division: Division = Division()  # noqa: RUF009 (frozen)

    @property
    def boxes(self) -> Boxes | None:
        """How the script's tensor is cut among the ranks of the model's own mesh."""
        return None if self.division.script_holds_box else self.division.boxes

    @property
    def kin(self) -> tuple[tuple[int, ...], ...] | None:
        """If the script's tensor is not the same on all ranks: the sets of ranks on which it is."""
        return self.division.boxes.holders if self.division.boxes and self.division.script_holds_box else None

    @property
    def local_shape(self) -> tuple[int, ...]:
        if boxes := self.boxes:
            return boxes.shape_of(boxes.own)
        return self.split.local_shape if self.split else self.shape

    @property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @property
    def planned_numel(self) -> int:
        """The same on all ranks, even if their boxes differ in size."""
        return max(self.division.boxes.sizes) if self.division.boxes else self.local_numel

    def box_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The part of the script's tensor that this rank's flat buffers cut."""
        cutter = self.boxes or self.split
        return cutter.box_of(whole) if cutter else whole
