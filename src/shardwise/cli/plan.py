"""`shardwise plan`: memory and traffic for every layout, before anything is started."""

import dataclasses
import json
import math
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwise.errors import ConfigError

if TYPE_CHECKING:
    from shardwise.config.schema import Config
    from shardwise.planning.choices import Choice
    from shardwise.planning.estimate import Job

_COUNT_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_BYTE_UNITS = {
    **{prefix + suffix: 1000**power for power, prefix in enumerate("kmgt", 1) for suffix in ("", "b")},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_COLUMNS = {
    "state": "device_state",
    "buffers": "buffers",
    "device": "device",
    "host": "host",
    "disk": "disk",
    "traffic": "traffic",
    "off-node": "traffic_between_nodes",
    "offloaded": "offload_traffic",
}


def command(
    ranks: Annotated[int, typer.Option(min=1, max=1 << 17, help="The number of ranks, on all nodes together.")],
    model: Annotated[str | None, typer.Option(help="A transformers model's name or folder.")] = None,
    params: Annotated[str | None, typer.Option(help="Or a number of parameters, such as 7B.")] = None,
    memory: Annotated[str | None, typer.Option(help="Device memory of one rank, such as 80GB.")] = None,
    config: Annotated[str | None, typer.Option(help="Take precision, optimizer and batch sizes from this.")] = None,
    ranks_per_node: Annotated[int, typer.Option(min=1, help="Ranks on one machine.")] = 8,
    host_memory: Annotated[str | None, typer.Option(help="Host memory of one node. By default no limit.")] = None,
    seq_len: Annotated[int | None, typer.Option(min=1, help="Tokens in a sample. By default up to 2,048.")] = None,
    nvme_path: Annotated[str | None, typer.Option(help="The folder to name if disk offload is needed.")] = None,
    write: Annotated[Path | None, typer.Option(help="Write the recommended config to this new file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON, in bytes.")] = False,
) -> None:
    """Tabulate memory and traffic for each stage, mesh and offload, and recommend the cheapest that fits."""
    if (model is None) == (params is None):
        raise ConfigError("give either --model or --params")
    if write and not memory:
        raise ConfigError("--write needs --memory, to know what fits")
    size = None if params is None else _quantity("--params", params, _COUNT_UNITS, "7B", 1e6, 1e14)
    device_limit = None if memory is None else _quantity("--memory", memory, _BYTE_UNITS, "80GB", 1, 1e18)
    node_limit = (
        math.inf if host_memory is None else _quantity("--host-memory", host_memory, _BYTE_UNITS, "1TB", 0, 1e18)
    )
    ranks_per_node = min(ranks, ranks_per_node)
    host_limit = node_limit / ranks_per_node

    from shardwise.config.reading import read_config
    from shardwise.planning.choices import cheapest, choices_for, starting_config
    from shardwise.planning.estimate import Job
    from shardwise.planning.models import outline_of_pretrained, outline_of_size

    raw = None if config is None else read_config(config, allow_repeats=True)
    outline = outline_of_size(size) if size else outline_of_pretrained(str(model))
    job = Job(outline, ranks, ranks_per_node, seq_len or min(2048, outline.longest_input or 2048))
    base, review = starting_config(raw, job)
    for warning in review.findings.at("warning"):
        typer.echo(f"warning: {warning}", err=True)
    choices = choices_for(job, base, nvme_path)
    best = cheapest(choices, device_limit, host_limit) if device_limit else None
    fits = [choice.fits(device_limit, host_limit) if device_limit else None for choice in choices]
    assumptions = _assumptions(job, review.config, choices[0].estimate.activations)
    if as_json:
        rows = [_row(choice, fit) for choice, fit in zip(choices, fits, strict=True)]
        plan = {"parameters": outline.parameters, "assumptions": assumptions, "choices": rows}
        typer.echo(json.dumps({**plan, "recommended": best and best.config}, indent=2))
    else:
        prose = [textwrap.fill(sentence, 110) for sentence in assumptions]
        typer.echo("\n".join([*prose, "", *_table(choices, fits, best), "", _verdict(choices, best, memory)]))
    if best and write:
        _write(write, best.config)
    raise typer.Exit(1 if memory and not best else 0)


def _quantity(option: str, text: str, units: Mapping[str, float], example: str, least: float, most: float) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) *([a-z]*)", text.strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise ConfigError(f"{option} must be a number with a unit, such as {example}, not {text!r}")
    if not least <= (amount := float(match[1]) * units[match[2]]) <= most:
        raise ConfigError(f"{option} must lie between {least:,.0f} and {most:,.0f}, and {text} does not")
    return round(amount)


def _assumptions(job: "Job", config: "Config", activations: int) -> list[str]:
    from shardwise.config.batch import solve_batch_sizes
    from shardwise.planning.activations import activation_assumptions
    from shardwise.planning.choices import USABLE_SHARE

    batch = solve_batch_sizes(config, job.ranks)
    precision = "fp16" if config.fp16.enabled else "bf16" if config.bf16.enabled else "fp32"
    return [
        f"{job.outline.parameters:,} parameters ({job.outline.name}), all trained, on {job.ranks:,} rank(s), "
        f"{job.ranks_per_node} to a node.",
        f"{precision} weights, {config.optimizer.type if config.optimizer else 'AdamW'}, "
        f"{batch.accumulation} micro-batch(es) a step.",
        activation_assumptions(job.outline, job.sequence_length, config, batch.micro),
        f"device = state + buffers + {_bytes(activations)} of activations. It may fill {USABLE_SHARE:.0%} of memory.",
        "Sizes are for one rank. The last three are what it moves in one step.",
    ]


def _row(choice: "Choice", fits: bool | None) -> dict[str, Any]:
    layout = {"stage": choice.stage, "mesh": choice.mesh}
    offload = {"offload_optimizer": choice.offload[0], "offload_param": choice.offload[1]}
    return {**layout, **offload, "device": choice.estimate.device, **dataclasses.asdict(choice.estimate), "fits": fits}


def _table(choices: list["Choice"], fits: list[bool | None], best: "Choice | None") -> list[str]:
    rows = [["stage", "mesh", "offload", *_COLUMNS, ""]]
    for choice, fit in zip(choices, fits, strict=True):
        sizes = [_bytes(getattr(choice.estimate, name)) for name in _COLUMNS.values()]
        rows.append([*_labels(choice), *sizes, "best" if choice is best else "fits" if fit else ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if number < 3 else '>'}{width}}}" for number, width in enumerate(widths))
    return [line.format(*row).rstrip() for row in rows]


def _labels(choice: "Choice") -> tuple[str, str, str]:
    mesh = " ".join(f"{'hpz' if 'hpz' in key else 'mics'} {size}" for key, size in choice.mesh.items())
    optimizer, weights = choice.offload
    offload = "none" if optimizer == "none" else f"optimizer {optimizer}" if weights == "none" else f"both {weights}"
    return str(choice.stage), mesh or "all", offload


def _verdict(choices: list["Choice"], best: "Choice | None", memory: str | None) -> str:
    if best:
        return "Recommended: stage {}, mesh {}, offload {}.".format(*_labels(best))
    if not memory:
        return "Give --memory for a recommendation."
    return (
        f"Nothing fits {memory}: the least is {_bytes(min(choice.estimate.device for choice in choices))}. "
        "Try shardwise.recompute_activations, tiled_loss, tiled_mlp or offload_activations, sequence_parallel_size, "
        "a smaller micro-batch, shorter samples or more ranks."
    )


def _bytes(count: int) -> str:
    unit, size = next(
        (unit, 1000**power) for power, unit in enumerate("KMGTP", 1) if count < 1000 ** (power + 1) or unit == "P"
    )
    return f"{count / size:.1f} {unit}B" if count else "-"


def _write(path: Path, config: dict[str, Any]) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
