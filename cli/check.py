"""`foredraft check`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.output.terminal import JsonFlag, out, print_json, printable
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import DeploymentSpec, deployment_specs
from foredraft.deployments.startup.vetting import Engine, Verdict, vet
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review


def _demands(config: Config) -> list[DeploymentSpec]:
    """`hardware: auto` means what it would to `serve run` on this machine."""
    if "auto" not in (*config.hardware, config.drafter.hardware):
        return deployment_specs(config, [])
    from foredraft.deployments.startup.nodes import running_cluster, this_machine

    try:
        cluster = running_cluster()
    except ConnectionError:
        cluster = None
    return deployment_specs(config, cluster or [this_machine()])


def _engine_fields(engine: Engine) -> dict[str, Any]:
    graphs = engine.graphs
    return {
        "deployment": engine.deployment,
        "hardware": engine.hardware,
        "full_graphs": graphs and graphs.full,
        "colocated_drafter_graphs": graphs and graphs.colocated_drafter,
        "all_reduce_buffers": graphs and graphs.all_reduces,
    }


def _draw(verdict: Verdict) -> None:
    result = verdict.findings
    by_reason: dict[str, list[str]] = {}
    for name, reason in result.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    lines = [("passed", "green", ", ".join(result.passed))] if result.passed else []
    lines += [
        (
            "engine",
            "green",
            f"{engine.deployment} on {engine.hardware}, with {engine.graphs.full} full graphs",
        )
        for engine in verdict.engines
        if engine.graphs
    ]
    lines += [("skipped", "dim", f"{', '.join(names)}: {reason}") for reason, names in by_reason.items()]
    lines += [("note", "yellow", advice) for advice in result.advice]
    lines += [("crashed", "red", f"{name}: {what}") for name, what in result.crashed.items()]
    lines += [("problem", "red", problem) for problem in result.problems]
    for label, colour, text in lines:
        out.print(Text(f"{label:<8}", colour), printable(text), soft_wrap=True)


def check(
    config: ConfigArgument,
    offline: Annotated[
        bool, typer.Option("--offline", help="Download nothing, and say what that skips.")
    ] = False,
    app: AppOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check that a config's target and drafter fit each other, and that vLLM takes it on its hardware."""
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        parsed = read_config(config, app)
        verdict = vet(Pair.open(parsed, Path.cwd(), offline), _demands(parsed), always_ask_vllm=as_json)
    except DeployError as error:
        verdict = Verdict(Review(problems=str(error).splitlines()), [])
    findings = verdict.findings
    is_ok = not (findings.problems or findings.crashed)
    if as_json:
        engines = [_engine_fields(engine) for engine in verdict.engines]
        print_json({"ok": is_ok, **asdict(findings), "engines": engines})
    else:
        _draw(verdict)
    raise typer.Exit(not is_ok)
