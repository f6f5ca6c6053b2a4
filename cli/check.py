"""`foredraft check`: run the builder's checks on a config without deploying it, and print what they find."""

import contextlib
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.text import Text

from foredraft.cli.doors import describe_name_clashes, review_door
from foredraft.cli.inputs.configs import AppOption, ConfigArgument, ConfigFile, read_config_file
from foredraft.cli.output.terminal import JsonFlag, out, print_json, printable
from foredraft.cluster.config import Config
from foredraft.cluster.engine_settings import Trimming
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.auto_hardware import uses_auto_hardware
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.startup.vetting import Engine, Verdict, vet
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review
from foredraft.engine.launch.proposals import Proposals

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
        file = read_config_file(config)
        door = file.choose_door(app)
        names = file.choose(app) if door is None else file.applications_meant(door, app)
        clashes = describe_name_clashes(file, names[0]) if door is None else []
    except DeployError as error:
        _finish(_refusal(error), as_json)

    verdicts = {name: _check_application(file, name, offline, as_json) for name in names}
    if door is None:
        verdicts[names[0]].findings.problems.extend(clashes)
        _finish(verdicts[names[0]], as_json)
    else:
        _finish_several({door: _check_door(file, door, names)} | verdicts, as_json)


def _check_application(file: ConfigFile, name: str, offline: bool, as_json: bool) -> Verdict:
    try:
        config = file.config(name)
        pair = Pair.open(config, Path.cwd(), offline)
        specs = deployment_specs(config, _nodes_for_auto_hardware(config))
        # The JSON lists the engines even if the review fails, as it does for a checkpoint without weights.
        return vet(pair, specs, always_ask_vllm=as_json)
    except DeployError as error:
        return _refusal(error)


def _check_door(file: ConfigFile, door: str, names: list[str]) -> Verdict:
    configs = {}
    for name in names:
        with contextlib.suppress(DeployError):  # the application's own verdict has it
            configs[name] = file.config(name)
    findings = review_door(file, door, configs)
    if not findings.problems:
        findings.passed.append("the door's applications")
    return Verdict(findings, engines=[])


def _refusal(error: DeployError) -> Verdict:
    return Verdict(Review(problems=str(error).splitlines()), engines=[])


def _is_ok(verdict: Verdict) -> bool:
    return not verdict.findings.problems and not verdict.findings.crashed


def _as_json(verdict: Verdict) -> dict[str, object]:
    engines = [asdict(_EngineEntry.of(engine)) for engine in verdict.engines]
    return {"ok": _is_ok(verdict), **asdict(verdict.findings), "engines": engines}


def _finish(verdict: Verdict, as_json: bool) -> NoReturn:
    if as_json:
        print_json(_as_json(verdict))
    else:
        _print_verdict(verdict)
    raise typer.Exit(0 if _is_ok(verdict) else 1)


def _finish_several(verdicts: dict[str, Verdict], as_json: bool) -> NoReturn:
    is_ok = all(_is_ok(verdict) for verdict in verdicts.values())
    if as_json:
        applications = {name: _as_json(verdict) for name, verdict in verdicts.items()}
        problems = [f"{name}: {each}" for name in verdicts for each in verdicts[name].findings.problems]
        print_json({"ok": is_ok, "problems": problems, "applications": applications})
    else:
        for name, verdict in verdicts.items():
            out.print(printable(name), style="bold")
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
    # These are None for a drafter and for plain decoding too.
    longest_proposal: int | None = None
    lookup: bool | None = None
    lengths: str | None = None  # `per request` or `per step`
    lengths_reason: str | None = None  # why they are per step

    @classmethod
    def of(cls, engine: Engine) -> "_EngineEntry":
        if engine.graphs is None:
            return cls(engine.deployment, engine.hardware)
        entry = cls(
            deployment=engine.deployment,
            hardware=engine.hardware,
            full_graphs=engine.graphs.full,
            colocated_drafter_graphs=engine.graphs.colocated_drafter,
            all_reduce_buffers=engine.graphs.all_reduces,
        )
        proposals = engine.proposals
        if proposals is None:
            return entry
        return replace(
            entry,
            longest_proposal=proposals.longest,
            lookup=proposals.why_no_lookup is None,
            lengths="per step" if proposals.trimming is Trimming.NONE else "per request",
            lengths_reason=proposals.why_not_trimmed,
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
        if engine.proposals:
            _print_line("lookup", "green", _describe_lookup(engine.proposals))
            _print_line("lengths", "green", _describe_lengths(engine.proposals))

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


def _describe_lookup(proposals: Proposals) -> str:
    if proposals.why_no_lookup is not None:
        return f"off beside the drafter: {proposals.why_no_lookup}"
    return f"up to {proposals.longest} tokens, beside the drafter's {proposals.longest_draft}"


def _describe_lengths(proposals: Proposals) -> str:
    if proposals.trimming is Trimming.NONE:
        return f"one for each step: {proposals.why_not_trimmed}"
    if proposals.trimming is Trimming.ON_DEVICE:
        return "one for each request, by vLLM's adaptive verification"
    return "one for each request"


def _print_line(label: str, style: str, text: str) -> None:
    out.print(Text(f"{label:<8}", style), printable(text), soft_wrap=True)
