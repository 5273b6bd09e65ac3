from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize

from shardwise.errors import CheckpointError

if TYPE_CHECKING:
    from shardwise.checkpoint.stored import Checkpoint


def command(
    checkpoint: Annotated[
        Path, typer.Argument(help="The folder saved to, by Shardwise or DeepSpeed, or one tag in it.")
    ],
    verify: Annotated[bool, typer.Option("--verify", help="Read every byte and compare it with its checksum.")] = False,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every parameter and buffer.")] = False,
    tag: Annotated[str | None, typer.Option(help="Default: the one that `latest` names.")] = None,
) -> None:
    """Describe a checkpoint, and check it."""
    from shardwise.checkpoint.finding import open_checkpoint

    try:
        opened = open_checkpoint(checkpoint, tag)
    except OSError as error:
        raise CheckpointError(f"{checkpoint} cannot be read: {error}") from None
    for label, text in _facts(opened).items():
        if text is not None:
            typer.echo(f"{label:<11} {text}")
    for name, stored in opened.weights.items() if tensors else ():
        ties = "".join(f", also {other}" for other, target in opened.ties.items() if target == name)
        typer.echo(f"  {name}  {list(stored.shape)}, {_short(stored.dtype)}, {opened.kinds[name]}{ties}")
    problems = []
    for path in opened.files():
        try:
            opened.check_file(path, contents=verify)
        except (CheckpointError, OSError) as error:
            problems.append(str(error))
    if problems:
        raise CheckpointError("\n       ".join(problems))
    outcome = "every checksum matches" if verify else "all files are there; --verify reads them through"
    typer.echo(f"{'check':<11} {outcome}")


def _facts(checkpoint: "Checkpoint") -> dict[str, object]:
    from shardwise.checkpoint.stored import some_of

    tensors, elements = Counter[str](), Counter[str]()
    for name, stored in checkpoint.weights.items():
        kind = f"{checkpoint.kinds[name]} {_short(stored.dtype)}"
        tensors[kind] += 1
        elements[kind] += stored.numel
    size = ByteSize(sum(path.stat().st_size for path in checkpoint.files() if path.exists()))
    stage = "" if checkpoint.stage is None else f", ZeRO stage {checkpoint.stage}"
    return {
        "checkpoint": checkpoint.path.parent,
        "written by": f"{checkpoint.writer} on {checkpoint.ranks} rank(s){stage}",
        "saved at": checkpoint.saved_at,
        "step": checkpoint.step,
        "weights": "; ".join(f"{elements[kind]:,} {kind} in {count} tensor(s)" for kind, count in tensors.items()),
        "ties": some_of([f"{name} = {target}" for name, target in checkpoint.ties.items()]) or None,
        "left out": some_of(checkpoint.excluded) or None,
        "also holds": ", ".join(checkpoint.contents()) or None,
        "files": f"{len(checkpoint.files())}, {size.human_readable(decimal=True, separator=' ')}",
    }


def _short(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
