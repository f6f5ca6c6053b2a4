"""`foredraft check`: run the builder's checks on a config without deploying it, and print what they find."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.output.terminal import JsonFlag, out, print_json, printable
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.auto_hardware import uses_auto_hardware
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.startup.vetting import Engine, Verdict, vet
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review

OfflineFlag = Annotated[bool, typer.Option("--offline", help="Download nothing, and say what that skips.")]


def check(
    config: ConfigArgument,
    offline: OfflineFlag = False,
    app: AppOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a config's target and drafter fit each other, and that vLLM takes it on its hardware."""
    _silence_the_hub()
    try:
        parsed = read_config(config, app)
        pair = Pair.open(parsed, Path.cwd(), offline)
        specs = deployment_specs(parsed, _nodes_for_auto_hardware(parsed))
        # The JSON lists the engines even if the review fails, as it does for a checkpoint without weights.
        verdict = vet(pair, specs, always_ask_vllm=as_json)
    except DeployError as error:
        verdict = Verdict(Review(problems=str(error).splitlines()), engines=[])

    findings = verdict.findings
    is_ok = not findings.problems and not findings.crashed
    if as_json:
        engines = [asdict(_EngineEntry.of(engine)) for engine in verdict.engines]
        print_json({"ok": is_ok, **asdict(findings), "engines": engines})
    else:
        _print_verdict(verdict)
    raise typer.Exit(0 if is_ok else 1)


@dataclass(frozen=True)
class _EngineEntry:
    """One entry of `engines` in the JSON. The counts are None if vLLM built no configuration."""

    deployment: str
    hardware: str
    full_graphs: int | None = None
    colocated_drafter_graphs: int | None = None
    all_reduce_buffers: int | None = None

    @classmethod
    def of(cls, engine: Engine) -> "_EngineEntry":
        if engine.graphs is None:
            return cls(engine.deployment, engine.hardware)
        return cls(
            deployment=engine.deployment,
            hardware=engine.hardware,
            full_graphs=engine.graphs.full,
            colocated_drafter_graphs=engine.graphs.colocated_drafter,
            all_reduce_buffers=engine.graphs.all_reduces,
        )


def _silence_the_hub() -> None:
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def _nodes_for_auto_hardware(config: Config) -> list[Node]:
    """Return the nodes by which `serve run` would settle `hardware: auto` here, if the config has that.

    They are the running cluster's, or else this machine alone.
    """
    if not uses_auto_hardware(config):
        return []
    # This imports Ray, which is slow.
    from foredraft.deployments.startup.nodes import running_cluster, this_machine

    try:
        nodes = running_cluster()
    except ConnectionError:
        nodes = None
    return nodes or [this_machine()]


def _print_verdict(verdict: Verdict) -> None:
    findings = verdict.findings
    if findings.passed:
        _print_line("passed", "green", ", ".join(findings.passed))
    for engine in verdict.engines:
        if engine.graphs:
            summary = f"{engine.deployment} on {engine.hardware}, with {engine.graphs.full} full graphs"
            _print_line("engine", "green", summary)

    skipped_by_reason: dict[str, list[str]] = {}
    for name, reason in findings.skipped.items():
        skipped_by_reason.setdefault(reason, []).append(name)
    for reason, names in skipped_by_reason.items():
        _print_line("skipped", "dim", f"{', '.join(names)}: {reason}")

    for advice in findings.advice:
        _print_line("note", "yellow", advice)
    for name, exception in findings.crashed.items():
        _print_line("crashed", "red", f"{name}: {exception}")
    for problem in findings.problems:
        _print_line("problem", "red", problem)


def _print_line(label: str, style: str, text: str) -> None:
    out.print(Text(f"{label:<8}", style), printable(text), soft_wrap=True)
