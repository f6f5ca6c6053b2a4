"""Put the result of `foredraft simulate fleet` into words, figures and plots."""

import math
from itertools import pairwise

from foredraft.cli.output.pages import Page, PlotlyObject
from foredraft.cli.simulate.fleet_setup import FleetOptions, FleetSetup
from foredraft.cli.simulate.report import SimulationReport
from foredraft.cli.simulate.sweep_choice import credit_for
from foredraft.cluster.simulation.fleet import FleetRun
from foredraft.cluster.simulation.rivals import FleetComparison

_MINUTE_AXIS = {"title": {"text": "minute"}}
_SAMPLES_A_MINUTE = 30  # in a run's timeline


def build_report(options: FleetOptions, setup: FleetSetup, outcome: FleetComparison) -> SimulationReport:
    """Return the comparison of the three policies."""
    ours = outcome.acceptance_aware
    default = outcome.request_count
    return SimulationReport(
        verdict=_verdict(options, outcome),
        assumptions=_assumptions(options, setup, outcome),
        figures={
            "acceptance_aware": _figures(ours),
            "request_count": {
                **_figures(default),
                "target_ongoing_requests": default.target_ongoing_requests,
            },
            "fixed": _fixed_figures(outcome.fixed),
            "fixed_at_goal": _fixed_figures(outcome.fixed_at_goal),
            "gpu_hours_saved": _saved(ours, default),
            "gpu_hours_saved_over_fixed": _saved(ours, outcome.fixed),
            "refused_requests": {policy: run.refused for policy, run in outcome.by_policy.items()},
            "shortfall": ours.shortfall and ours.shortfall.cause,
        },
        headings=("policy", "GPU-hours", "SLO attainment", "refused", "most replicas"),
        rows=[
            (policy, f"{run.gpu_hours:.2f}", f"{run.slo_attainment:.2%}", run.refused, run.most_replicas)
            for policy, run in outcome.by_policy.items()
        ],
    )


def _figures(run: FleetRun) -> dict[str, float]:
    return {"gpu_hours": run.gpu_hours, "slo_attainment": run.slo_attainment}


def _fixed_figures(run: FleetRun) -> dict[str, float]:
    return {**_figures(run), "replicas": run.most_replicas}


def _saved(ours: FleetRun, theirs: FleetRun) -> float:
    return 1 - ours.gpu_hours / theirs.gpu_hours


def _verdict(options: FleetOptions, outcome: FleetComparison) -> str:
    ours = outcome.acceptance_aware

    def against(theirs: FleetRun) -> str:
        saved = _saved(ours, theirs)
        return f"{abs(saved):.1%} {'fewer' if saved >= 0 else 'more'}"

    default = outcome.request_count
    verdict = (
        f"{against(default)} GPU-hours than target_ongoing_requests = {default.target_ongoing_requests:g}, "
        f"and {against(outcome.fixed)} than a fixed fleet of {outcome.fixed.most_replicas}"
    )
    smaller = outcome.fixed_at_goal
    if smaller is not outcome.fixed:
        verdict += (
            f". The SLO asks for only {options.slo.attainment:.1%}, and a fixed fleet of "
            f"{smaller.most_replicas} attains {smaller.slo_attainment:.2%} "
            f"in {smaller.gpu_hours:.2f} GPU-hours"
        )
    goal = min(options.slo.attainment, ours.slo_attainment)
    for name, rival in (("Serve's default", default), ("the fixed fleet", smaller)):
        if rival.slo_attainment < goal:
            verdict += f". At its best, {name} attains only {rival.slo_attainment:.2%}"
    if ours.shortfall is not None:
        verdict += f". At the end, the status says that {ours.shortfall.explanation}"
    return verdict


def _assumptions(options: FleetOptions, setup: FleetSetup, outcome: FleetComparison) -> list[str]:
    scenario = setup.scenario
    prefill_tokens_per_second = 1 / scenario.costs.prefill_token_seconds
    goal = min(options.slo.attainment, outcome.acceptance_aware.slo_attainment)
    serves = outcome.serves_scenario
    source = f"the arrivals x{setup.scale:.1f}, each copy within 30 s of its original"
    if setup.pattern is not None:
        source = f"synthetic, with {setup.pattern.description}, from the seed {options.seed}"
    return [
        f"{len(setup.requests):,} requests: {source}.",
        *credit_for(options.sweeps),
        f"Costs follow {setup.sweep.name}, at proposal length {setup.proposal_length} under every policy, "
        f"on {options.gpus} GPU a replica.",
        f"That sweep ran at concurrency {setup.sweep_batch}; {options.fixed_share:.0%} of its round is "
        f"fixed, and the rest grows with the batch, up to {scenario.costs.max_batch}.",
        f"Prefill runs at {prefill_tokens_per_second:,.0f} tokens a second, and stalls decoding. Nothing is "
        "cached.",
        _acceptance(setup),
        f"A request attains the SLO with a TTFT within {options.slo.ttft_ms:g} ms and a mean TPOT within "
        f"{options.slo.tpot_ms:g} ms. It misses if the gateway refuses it, which happens once "
        f"{options.max_queued} wait beyond the replicas' batches. It is not sent again.",
        f"The two autoscalers start with {scenario.first_replicas} replicas. Each policy may have from "
        f"{scenario.min_replicas} to {scenario.max_replicas}, and routes by expected wait. A replica is paid "
        f"for through its {scenario.startup_seconds:g} s start and its drain.",
        f"Serve's delays are {options.upscale_delay:g} s up and {options.downscale_delay:g} s down. Its "
        f"default policy is tuned in hindsight to the cheapest run that attains {goal:.1%}. That run has "
        f"scaling factors of {serves.scaling_factor:g}, and a delay of {serves.downscale_delay:g} s down.",
        "The fixed fleet runs from the start. It is the smallest, in hindsight, that attains what "
        "Foredraft's policy does, or else the largest that is allowed.",
    ]


def _acceptance(setup: FleetSetup) -> str:
    easy, hard = setup.scenario.workloads
    highest = f"the sweeps' highest acceptance at that length ({easy.tokens:.2f} tokens a round)"
    lowest = f"their lowest ({hard.tokens:.2f})"
    falls_at = setup.pattern.acceptance_falls_at if setup.pattern else math.inf
    fall = f" From {falls_at:g} s on, they have {lowest}." if falls_at < math.inf else ""
    if setup.mix_period == math.inf:
        return f"Requests have {highest}.{fall}"
    return f"The mix goes from {highest} to {lowest} and back every {setup.mix_period:g} s.{fall}"


def build_page(report: SimulationReport, outcome: FleetComparison) -> Page:
    """Return a page that plots the policies over time, and lists the settings tried for Serve's."""
    page = report.start_page("Autoscaling, simulated")

    replicas = [_replicas_curve(policy, run) for policy, run in outcome.by_policy.items()]
    page.add("h2", "Replicas, starting and draining ones included")
    page.figure(replicas, xaxis=_MINUTE_AXIS, yaxis={"rangemode": "tozero"})

    attainment = [_attainment_curve(policy, run) for policy, run in outcome.by_policy.items()]
    page.add("h2", "Requests within the SLO")
    page.figure(attainment, xaxis=_MINUTE_AXIS, yaxis={"tickformat": ".0%"})

    settings = sorted(
        (run.target_ongoing_requests, f"{run.gpu_hours:.2f}", f"{run.slo_attainment:.2%}")
        for run in outcome.search
    )
    page.add("h2", "The search for target_ongoing_requests")
    page.table(("target_ongoing_requests", "GPU-hours", "SLO attainment"), settings)
    return page


def _replicas_curve(policy: str, run: FleetRun) -> PlotlyObject:
    minutes = [sample.seconds / 60 for sample in run.timeline]
    return {"name": policy, "x": minutes, "y": [sample.replicas for sample in run.timeline]}


def _attainment_curve(policy: str, run: FleetRun) -> PlotlyObject:
    """Return, for each minute, the share of the requests that finished in it that were within the SLO."""
    minutes: list[float] = []
    shares: list[float] = []
    for before, after in pairwise(run.timeline[::_SAMPLES_A_MINUTE]):
        finished = after.finished - before.finished
        missed = after.missed - before.missed
        minutes.append(after.seconds / 60)
        shares.append(1 - missed / max(finished, 1))
    return {"name": policy, "x": minutes, "y": shares}
