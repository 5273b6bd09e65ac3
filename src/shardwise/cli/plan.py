"""`shardwise plan`: memory, traffic and time for every layout, before anything is started."""

import dataclasses
import json
import math
import re
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardwise.errors import ConfigError

if TYPE_CHECKING:
    from shardwise.config.schema import Config
    from shardwise.planning.choices import Choice
    from shardwise.planning.estimate import Job
    from shardwise.planning.timing import Speeds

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
_LABELS = ("method", "stage", "mesh", "offload", "activations")
_SAVINGS = {
    "recompute_activations": "recompute",
    "tiled_loss": "tiled loss",
    "tiled_mlp": "tiled MLP",
    "offload_activations": "on host",
}
_BEST_FEW = 5


def _speed(meaning: str) -> Any:
    return typer.Option(help=meaning, min=1e-3, rich_help_panel="Speeds, for the step time")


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
    lora: Annotated[bool, typer.Option("--lora", help="Plan for adapters on frozen weights.")] = False,
    qlora: Annotated[bool, typer.Option("--qlora", help="As --lora, with the frozen weights in 4 bits.")] = False,
    lora_rank: Annotated[int, typer.Option(min=1, max=1 << 16, help="Of the adapters.")] = 16,
    pipeline: Annotated[
        bool, typer.Option("--pipeline", help="Search pipeline stages too, for a script that builds a PipelineModule.")
    ] = False,
    show_all: Annotated[bool, typer.Option("--all", help="Print every choice, and not only the best few.")] = False,
    tflops: Annotated[float | None, _speed("What a rank achieves.")] = None,
    node_bandwidth: Annotated[float | None, _speed("GB/s from a rank to others on its node.")] = None,
    network_bandwidth: Annotated[float | None, _speed("GB/s from a rank to other nodes.")] = None,
    host_bandwidth: Annotated[float | None, _speed("GB/s between a device and its host.")] = None,
    disk_bandwidth: Annotated[float | None, _speed("GB/s between a node and its disk.")] = None,
) -> None:
    """Search stages, parallel axes, offload and ways to save activations, and recommend the fastest that fits."""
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
    stated = {
        "compute": tflops and 1000 * tflops,
        "within_node": node_bandwidth,
        "between_nodes": network_bandwidth,
        "to_host": host_bandwidth,
        "disk": disk_bandwidth,
    }
    if not all(math.isfinite(speed) for speed in stated.values() if speed):
        raise ConfigError("--tflops and the bandwidths must be finite numbers")

    from shardwise.config.reading import read_config
    from shardwise.planning.choices import starting_config
    from shardwise.planning.estimate import Job
    from shardwise.planning.models import outline_of_pretrained, outline_of_size, with_adapters
    from shardwise.planning.search import ranked, search
    from shardwise.planning.timing import Speeds

    speeds = Speeds(**{name: 1e9 * speed for name, speed in stated.items() if speed})
    raw = None if config is None else read_config(config, allow_repeats=True)
    outline = outline_of_size(size) if size else outline_of_pretrained(str(model))
    job = Job(outline, ranks, ranks_per_node, seq_len or min(2048, outline.longest_input or 2048))
    base, review = starting_config(raw, job)
    for warning in review.findings.at("warning"):
        typer.echo(f"warning: {warning}", err=True)

    def choices_with(method: str) -> list["Choice"]:
        adapted = outline if method == "full" else with_adapters(outline, lora_rank, four_bit=method == "QLoRA")
        axes = ["tensor", "expert", *["pipeline"] * pipeline] if method == "full" else []
        return search(dataclasses.replace(job, outline=adapted), base, nvme_path, speeds, axes)

    def fits(choice: "Choice") -> bool | None:
        return choice.fits(device_limit, host_limit) if device_limit else None

    asked, *lighter = ["full", "LoRA", "QLoRA"][2 if qlora else lora :]
    lighter = [method for method in lighter if method != "QLoRA" or review.config.tensor_parallel.size == 1]
    choices = choices_with(asked)
    best = advised = next(filter(fits, choices), None)
    others: list[Choice] = []
    if device_limit and not any(fits(choice) and choice.offload[0] == "none" for choice in choices):
        others = [choice for method in lighter for choice in choices_with(method)]
        advised = next(filter(fits, ranked([*choices, *others])), None)
    assumptions = _assumptions(job, review.config, speeds, lora_rank if others or asked != "full" else None)
    if as_json:
        rows = [_row(choice, fits(choice)) for choice in choices]
        plan = {"parameters": outline.parameters, "assumptions": assumptions, "choices": rows}
        instead = {**_row(advised, True), "config": advised.config} if advised and advised is not best else None
        typer.echo(json.dumps({**plan, "recommended": best and best.config, "instead": instead}, indent=2))
    else:
        everything = ranked([*choices, *others])
        shown = everything if show_all else _best_few(everything, fits, best)
        rest = [] if show_all else [f"--all prints the other {len(everything) - len(shown):,}."]
        prose = [textwrap.fill(sentence, 110) for sentence in assumptions]
        verdict = _verdict(choices, best, advised, memory)
        typer.echo("\n".join([*prose, "", *_table(shown, fits, advised), *rest, "", *verdict]))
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


def _assumptions(job: "Job", config: "Config", speeds: "Speeds", lora_rank: int | None) -> list[str]:
    from shardwise.config.batch import solve_batch_sizes
    from shardwise.planning.activations import activation_assumptions
    from shardwise.planning.choices import USABLE_SHARE

    batch = solve_batch_sizes(config, job.ranks)
    precision = "fp16" if config.fp16.enabled else "bf16" if config.bf16.enabled else "fp32"
    return [
        f"{job.outline.parameters:,} parameters ({job.outline.name}) on {job.ranks:,} rank(s), "
        f"{job.ranks_per_node} to a node.",
        f"{precision} weights, {config.optimizer.type if config.optimizer else 'AdamW'}, "
        f"{batch.accumulation} micro-batch(es) a step."
        + (f" Adapters have rank {lora_rank}, on every linear layer but the head." if lora_rank else ""),
        activation_assumptions(job.outline, job.sequence_length, config, batch.micro),
        f"device is the peak of state, buffers and activations. It may fill {USABLE_SHARE:.0%} of memory.",
        "Sizes are for one rank. Traffic, off-node and offloaded are what it moves in one step.",
        str(speeds),
    ]


def _row(choice: "Choice", fits: bool | None) -> dict[str, Any]:
    layout = {"method": choice.method, "stage": choice.stage, "mesh": choice.mesh}
    offload = {"offload_optimizer": choice.offload[0], "offload_param": choice.offload[1]}
    savings = {key: key in choice.savings for key in _SAVINGS}
    figures = {"device": choice.estimate.device, **dataclasses.asdict(choice.estimate), "seconds": choice.seconds}
    split = {"sequence_parallel_size": choice.sequence_parallel_size}
    split |= {f"{axis}_parallel_size": choice.axes.get(axis, 1) for axis in ("tensor", "expert", "pipeline")}
    return {**layout, **offload, **savings, **split, **figures, "fits": fits}


def _best_few(
    choices: list["Choice"], fits: Callable[["Choice"], bool | None], best: "Choice | None"
) -> list["Choice"]:
    """Each layout at most once, where one rank's stages count as one. If none fits, the smallest."""
    fitting = [choice for choice in choices if fits(choice) is not False]
    firsts: dict[tuple[str, ...], Choice] = {}
    for choice in fitting or sorted(choices, key=lambda choice: choice.estimate.device):
        method, stage, mesh, offload, _ = _labels(choice)
        firsts.setdefault((method, stage if choice.estimate.traffic else "", mesh, offload), choice)
    few = list(firsts.values())[:_BEST_FEW]
    return few if best is None or best in few else [*few, best]


def _table(choices: list["Choice"], fits: Callable[["Choice"], bool | None], best: "Choice | None") -> list[str]:
    rows = [[*_LABELS, *_COLUMNS, "step", ""]]
    for choice in choices:
        sizes = [_bytes(getattr(choice.estimate, name)) for name in _COLUMNS.values()]
        mark = "best" if choice is best else "fits" if fits(choice) else ""
        rows.append([*_labels(choice), *sizes, _seconds(choice), mark])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if number < len(_LABELS) else '>'}{width}}}" for number, width in enumerate(widths))
    return [line.format(*row).rstrip() for row in rows]


def _labels(choice: "Choice") -> tuple[str, ...]:
    mesh = " ".join(f"{'hpz' if 'hpz' in key else 'mics'} {size}" for key, size in choice.mesh.items())
    optimizer, weights = choice.offload
    offload = "none" if optimizer == "none" else f"optimizer {optimizer}" if weights == "none" else f"both {weights}"
    split = [f"split {choice.sequence_parallel_size}"] * (choice.sequence_parallel_size > 1)
    savings = " + ".join([*(_SAVINGS[key] for key in choice.savings), *split])
    mesh = " + ".join([mesh or "all", *(f"{axis} {size}" for axis, size in choice.axes.items())])
    return choice.method, str(choice.stage), mesh, offload, savings or "kept"


def _verdict(choices: list["Choice"], best: "Choice | None", advised: "Choice | None", memory: str | None) -> list[str]:
    def described(choice: "Choice") -> str:
        method = "" if choice.method == "full" else f"{choice.method} (--{choice.method.lower()}), "
        return method + "stage {}, mesh {}, offload {}, activations {}.".format(*_labels(choice)[1:])

    if not memory:
        return ["Give --memory for a recommendation."]
    lines = [f"Recommended: {described(advised)}"] if advised else []
    asked = "to train every weight" if choices[0].method == "full" else f"for {choices[0].method}"
    if best is None:
        least = _bytes(min(choice.estimate.device for choice in choices))
        advice = "Try a smaller micro-batch, shorter samples, more ranks or more host memory."
        lines.append(f"Nothing fits {memory} {asked}: the least is {least}. {advice}")
    elif best is not advised:
        lines.append(f"The best {asked}, which --write writes, takes {_seconds(best)}: {described(best)}")
    return lines


def _seconds(choice: "Choice") -> str:
    return f"{choice.seconds:.3g} s" if choice.seconds < 100 else f"{choice.seconds:,.0f} s"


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
