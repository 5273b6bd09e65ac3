"""`shardwise check`: what a config will do, without starting anything."""

import dataclasses
import json
import math
import sys
from typing import Annotated, Any

import typer

from shardwise.errors import ConfigError

_MOST_RANKS = 1 << 20
_SECTIONS = {
    "hints": "No effect here",
    "notices": "Notices",
    "warnings": "Warnings",
    "errors": "Errors",
}


def command(
    file: Annotated[str, typer.Argument(help="A DeepSpeed config.")],
    strict: Annotated[bool, typer.Option("--strict", help="Treat warnings as errors.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    world_size: Annotated[
        int | None, typer.Option(min=1, max=_MOST_RANKS, help="Judge it for this many ranks, not for any that fits.")
    ] = None,
) -> None:
    """Show a config's effective settings and its problems. Exits 0 if it can train."""
    try:
        report = _report(file, strict, world_size)
    except ConfigError as error:
        if not as_json:
            raise
        report = {"ok": False, "world_size": world_size, "settings": {}, "auto": {}, **{key: [] for key in _SECTIONS}}
        report["errors"] = [{"level": "error", "key": "", "line": None, "message": str(error)}]
    text = json.dumps(report, indent=2, default=dataclasses.asdict) if as_json else "\n".join(_lines(report))
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))
    raise typer.Exit(0 if report["ok"] else 1)


def _report(file: str, strict: bool, world_size: int | None) -> dict[str, Any]:
    from shardwise.config.auto import BATCH_KEYS, SOURCES, flattened, short_name
    from shardwise.config.batch import data_parallel_size, smallest_world_size, solve_batch_sizes
    from shardwise.config.reading import read_config
    from shardwise.config.shards import shard_sizes
    from shardwise.config.tensor_parallel import counting_groups_once
    from shardwise.config.validation import review_config

    raw = read_config(file, allow_repeats=True)
    if world_size:
        raw = counting_groups_once(raw, review_config(raw).config.tensor_parallel.size, world_size)
    review = review_config(raw, strict=strict)
    config, findings = review.config, review.findings
    ranks = world_size or smallest_world_size(config)
    settings = {name: value for name, value in flattened(config.model_dump()) if name not in review.auto}
    with review.collecting():
        data_parallel_size(config, ranks)
        if (config.train_batch_size or config.train_micro_batch_size_per_gpu) and not findings.fault_in(*BATCH_KEYS):
            sizes = dataclasses.astuple(solve_batch_sizes(config, ranks))
            settings = settings | dict(zip(BATCH_KEYS, sizes, strict=True)) if world_size else settings
    with review.collecting():
        if ranks > _MOST_RANKS:
            raise ConfigError(f"the config needs {ranks:,} ranks")
        shard_sizes(config.zero_optimization, max(1, ranks // config.pipeline.size))
    auto = {name: SOURCES.get(name, "") for name in review.auto}
    for name in review.awaited:
        auto[name] = ", or ".join(filter(None, [f'auto={{"{short_name(name)}": ...}} in initialize', auto.get(name)]))
    return {
        "ok": not review.errors,
        "world_size": ranks,
        "settings": {name: str(value) if value == math.inf else value for name, value in settings.items()},
        "auto": auto,
        "hints": findings.at("hint"),
        "notices": findings.at("notice"),
        "warnings": [] if review.strict else findings.at("warning"),
        "errors": review.errors,
    }


def _lines(report: dict[str, Any]) -> list[str]:
    from shardwise.config.findings import printable

    settings = _worth_showing(report["settings"])
    sections = {
        "Settings": [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()],
        '"auto" awaits': [f"{name}: {source}" for name, source in report["auto"].items()],
        **{title: [str(finding) for finding in report[key]] for key, title in _SECTIONS.items()},
    }
    lines = []
    for title, entries in sections.items():
        lines += [title, *(f"  {printable(entry)}" for entry in entries), ""] if entries else []
    verdict = f"It can train, on {report['world_size']} rank(s) for example."
    return [*lines, verdict if report["ok"] else f"It cannot train: {len(report['errors'])} error(s)."]


def _worth_showing(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what is switched off, and defaults that few people change."""
    from shardwise.config.schema import FIELDS

    always = ("gradient_clipping", "zero_optimization.stage")
    off = tuple(
        name.removesuffix("enabled") for name, on in settings.items() if name.endswith(".enabled") and on is False
    )
    scaled = settings.get("torch_autocast.dtype") == "float16"
    return {
        name: value
        for name, value in settings.items()
        if name in always
        or (name.startswith("fp16.") and "scale" in name and (scaled or settings.get("fp16.enabled")))
        or (not name.startswith(off) and (name not in FIELDS or value != FIELDS[name].default))
    }
