import re
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from shardwise.errors import CheckpointError, ConfigError


def command(
    checkpoint: Annotated[
        Path, typer.Argument(help="The folder saved to, by Shardwise or DeepSpeed, or one tag in it.")
    ],
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: as saved.")] = None,
    max_shard_size: Annotated[
        str, typer.Option("--max-shard-size", "--max_shard_size", help="Of one file, such as 500MB or 2GiB.")
    ] = "5GB",
    tag: Annotated[str | None, typer.Option(help="Default: the one that `latest` names.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is in OUT.")] = False,
) -> None:
    """Write a checkpoint's weights as Hugging Face-style safetensors."""
    from shardwise.config.value_types import DtypeName

    try:
        name = TypeAdapter[str | None](DtypeName | None).validate_python(dtype)
    except ValidationError:
        raise ConfigError(f"--dtype must be float32, bfloat16 or float16, not {dtype!r}") from None
    size = _bytes_in(max_shard_size)

    import torch

    from shardwise.checkpoint.export import export
    from shardwise.checkpoint.finding import open_checkpoint

    try:
        opened = open_checkpoint(checkpoint, tag)
        files = export(opened, out, getattr(torch, name) if name else None, size, overwrite=overwrite)
    except OSError as error:
        raise CheckpointError(f"nothing was exported: {error}") from None
    total = ByteSize(sum(file.stat().st_size for file in files)).human_readable(decimal=True, separator=" ")
    typer.echo(f"wrote {len(files)} file(s), {total}, to {out}")


def _bytes_in(text: str) -> int:
    # The whole text has to match: pydantic alone reads "1,5GB" as one byte.
    if re.fullmatch(r"\s*\d+(\.\d+)?\s*([kmgt]i?)?b?\s*", text, re.IGNORECASE):
        unit = "b" if text.strip()[-1].lower() in "kmgti" else ""
        if size := TypeAdapter(ByteSize).validate_python(text.strip() + unit):
            return size
    raise ConfigError(f"--max-shard-size must be a size such as 500MB or 2GiB, not {text!r}")
