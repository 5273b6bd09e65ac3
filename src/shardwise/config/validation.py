"""From a config as it was written to typed settings, and everything that there is to say about it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from shardwise.config.auto import BATCH_KEYS, MICRO, TOTAL, Caller, auto_keys, fill_auto, resolve_auto, short_name
from shardwise.config.batch import solve_batch_sizes
from shardwise.config.combinations import check_optimizer, check_scheduler
from shardwise.config.consistency import reconcile
from shardwise.config.findings import Finding, Findings, printable, shown
from shardwise.config.keys import honoured_keys
from shardwise.config.named import typed_arguments, wording
from shardwise.config.reading import read_config
from shardwise.config.schema import FIELDS, Config, NamedWithParams
from shardwise.errors import ConfigError

logger = logging.getLogger(__name__)


@dataclass
class Review:
    config: Config
    """Keys that are wrong, or that await a value, are at their defaults."""
    findings: Findings
    auto: list[str]
    """The keys that were "auto"."""
    resolved: dict[str, Any]
    awaited: list[str]
    strict: bool

    @property
    def errors(self) -> list[Finding]:
        return self.findings.at("error", "warning") if self.strict else self.findings.at("error")

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Around a check made elsewhere, so that its error is reported with the rest."""
        try:
            yield
        except ConfigError as error:
            self.findings.add("error", "", str(error))

    def accept(self, *, quiet: bool = False) -> Config:
        """Return the settings, or raise one error that lists every problem."""
        if self.errors or self.awaited:
            problems = [str(finding) for finding in self.findings.at("error", "warning")]
            problems += [_how_to_supply(self.awaited)] if self.awaited else []
            listed = "\n- ".join([f"the config has {len(problems)} problems:", *problems])
            raise ConfigError(problems[0] if len(problems) == 1 else listed)
        if not quiet:
            for finding in self.findings.at("warning", "notice"):
                logger.warning("config: %s", finding)
            if hints := self.findings.at("hint"):
                logger.warning("config: no effect here: %s", ", ".join(hint.key for hint in hints))
            if values := [f"{short_name(name)} {shown(value)}" for name, value in self.resolved.items()]:
                logger.warning('config: "auto" became: %s', printable(", ".join(values)))
        return self.config


def validate_config(raw: Mapping[str, Any], *, quiet: bool = False) -> Config:
    """Return the typed config, or raise one error that lists every problem."""
    return review_config(raw).accept(quiet=quiet)


def review_config(raw: Mapping[str, Any], caller: Caller | None = None, *, strict: bool = False) -> Review:
    caller, findings = caller or Caller(), Findings()
    values = honoured_keys(read_config(raw, allow_repeats=True), findings)
    auto = list(auto_keys(values))
    resolved = resolve_auto(values, caller, findings)
    values = fill_auto(values, resolved) | {name: resolved[name] for name in BATCH_KEYS if name in resolved}
    for block, replaced in (("optimizer", caller.optimizer_groups is not None), ("scheduler", caller.has_scheduler)):
        if replaced and values.pop(block, None):
            findings.add(
                "notice", block, f"is not used, because initialize was given a{'n' * (block[0] == 'o')} {block}"
            )
    left = list(auto_keys(values))
    for name in left:
        _remove(values, name.split("."))
    has_batch = TOTAL in values or MICRO in values
    awaited = [name for name in left if name not in BATCH_KEYS]
    if not has_batch and (TOTAL in left or MICRO in left):
        awaited.insert(0, MICRO)

    config = reconcile(_typed(values, awaited, findings), findings)
    review = Review(config, findings, auto, resolved, awaited, strict or config.shardwise.strict)
    if caller.world_size and MICRO not in awaited and not findings.fault_in(*BATCH_KEYS):
        with review.collecting():
            batch = solve_batch_sizes(config, caller.world_size)
            sizes = zip(BATCH_KEYS, (batch.total, batch.micro, batch.accumulation), strict=True)
            resolved.update((name, size) for name, size in sizes if name in auto)
    return review


def _typed(values: dict[str, Any], awaited: list[str], findings: Findings) -> Config:
    config = _validated(values, awaited, findings)
    specs = {}
    for block in ("optimizer", "scheduler"):
        if spec := getattr(config, block):
            params = dict(spec.params)
            if block == "optimizer" and "max_grad_norm" in params:
                _report_clipping(params.pop("max_grad_norm"), config.gradient_clipping, findings)
            typed = typed_arguments(block, {"type": spec.type, "params": params}, awaited, findings)
            specs[block] = NamedWithParams(**typed)
    # An argument that is wrong in itself has been left out, and would now seem to be missing.
    faulty = {finding.key.partition(".")[0] for finding in findings.at("error")}
    if "optimizer" in specs.keys() - faulty:
        check_optimizer(specs["optimizer"], awaited, findings)
    if "scheduler" in specs.keys() - faulty:
        check_scheduler(specs["scheduler"], specs.get("optimizer"), awaited, findings)
    return config.model_copy(update=specs)


def _validated(values: dict[str, Any], awaited: list[str], findings: Findings) -> Config:
    """Wrong keys are reported and removed, so that the rest can still be judged."""
    while True:
        try:
            return Config.model_validate(values)
        except ValidationError as error:
            problems: dict[str, list[Any]] = {}
            for problem in error.errors():
                path = [str(part) for part in problem["loc"]]
                while ".".join(path) not in FIELDS:  # pydantic adds list positions and the members of unions
                    path.pop()
                problems.setdefault(".".join(path), []).append(problem)
        for name, found in problems.items():
            missing = found[0]["type"] == "missing"
            if name not in awaited and not findings.fault_in(name):
                complaint = ", or ".join(dict.fromkeys(map(wording, found))).partition(" or instance of")[0]
                findings.add("error", name, complaint if missing else f"{complaint} (got {shown(found[0]['input'])})")
            _remove(values, name.split(".")[: -1 if missing else None])


def _report_clipping(value: Any, clipping: float, findings: Findings) -> None:
    harmless = isinstance(value, int | float) and value in (0, clipping)
    advice = f"has no effect; did you mean gradient_clipping, at the top level? That is {clipping:g}"
    findings.add("warning" if harmless else "error", "optimizer.params.max_grad_norm", advice)


def _remove(block: Any, path: Sequence[str]) -> None:
    if isinstance(block, dict) and path:
        block.pop(".".join(path), None)
        _remove(block.get(path[0]), path[1:])


def _how_to_supply(awaited: Sequence[str]) -> str:
    example = ", ".join(f'"{short_name(name)}": ...' for name in awaited)
    return printable(
        f'nothing supplies a value for "auto" at {", ".join(awaited)}; '
        f"write the values in the config, or call initialize(..., auto={{{example}}})"
    )
