"""The model with the lowest held-out loss so far, kept beside the checkpoints so that it outlasts a stop."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

_EVALUATION = "evaluation.json"


class Best:
    """Each candidate has a folder, in which the evaluation is written last. The one before goes only after that."""

    def __init__(self, checkpoints: Path, write_model: Callable[[Path], None], *, resuming: bool) -> None:
        self._folder = checkpoints / "best"
        self._write_model = write_model
        paths = self._folder.glob(f"*/{_EVALUATION}") if resuming else ()
        # Folders are not named by step, since a resumed run may reach a step twice.
        found = {int(path.parent.name): json.loads(path.read_bytes()) for path in paths}
        self._number = max(found, default=0)
        self.evaluation: dict[str, Any] | None = found.get(self._number)

    @property
    def model(self) -> Path:
        return self._folder / str(self._number) / "model"

    def is_beaten_by(self, evaluation: dict[str, Any]) -> bool:
        lowest = self.evaluation["loss"] if self.evaluation else math.inf
        return bool(evaluation["step"] and evaluation["loss"] is not None and evaluation["loss"] < lowest)

    def replace(self, evaluation: dict[str, Any]) -> None:
        """All ranks call it."""
        self.evaluation, self._number = evaluation, self._number + 1
        self._write_model(self.model)
        if dist.get_rank() == 0:
            own = self.model.parent
            (own / "draft.json").write_text(json.dumps(self.evaluation))
            (own / "draft.json").replace(own / _EVALUATION)
            for other in set(self._folder.iterdir()) - {own}:
                (other / _EVALUATION).unlink(missing_ok=True)
                shutil.rmtree(other)
        dist.barrier()
