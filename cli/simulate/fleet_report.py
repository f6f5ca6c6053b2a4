"""Put the result of `foredraft simulate fleet` into words, figures and plots."""

from dataclasses import dataclass
from itertools import pairwise

from foredraft.cli.output.pages import Page, PlotlyObject
from foredraft.cli.simulate.fleet_setup import FleetOptions, FleetSetup
from foredraft.cli.simulate.report import SimulationReport
from foredraft.cluster.simulation.fleet import FleetRun

_MINUTE_AXIS = {"title": {"text": "minute"}}
_SAMPLES_A_MINUTE = 30  # in a run's timeline


@dataclass(frozen=True)
class FleetComparison:
    """The runs of both policies."""

    acceptance_aware: FleetRun  # Foredraft's policy
    search: list[FleetRun]  # Serve's default, at each `target_ongoing_requests` tried, the best first

    @property
    def request_count(self) -> FleetRun:
        """The run of Serve's default at its best setting."""
        return self.search[0]

    @property
    def by_policy(self) -> dict[str, FleetRun]:
        """The two runs that are compared, under the names that the report gives them."""
        return {"acceptance_aware": self.acceptance_aware, "request_count": self.request_count}


def build_report(options: FleetOptions, setup: FleetSetup, outcome: FleetComparison) -> SimulationReport:
    """Return the comparison of the two policies."""
    ours = outcome.acceptance_aware
    theirs = outcome.request_count
    saved = 1 - ours.gpu_hours / theirs.gpu_hours
    fewer_or_more = "fewer" if saved >= 0 else "more"
    return SimulationReport(
        verdict=(
            f"{abs(saved):.1%} {fewer_or_more} GPU-hours than "
            f"target_ongoing_requests = {theirs.target_ongoing_requests:g}"
        ),
        assumptions=_assumptions(options, setup, outcome),
        figures={
            "acceptance_aware": {"gpu_hours": ours.gpu_hours, "slo_attainment": ours.slo_attainment},
            "request_count": {
                "gpu_hours": theirs.gpu_hours,
                "slo_attainment": theirs.slo_attainment,
                "target_ongoing_requests": theirs.target_ongoing_requests,
            },
            "gpu_hours_saved": saved,
        },
        headings=("policy", "GPU-hours", "SLO attainment", "most replicas"),
        rows=[
            (policy, f"{run.gpu_hours:.2f}", f"{run.slo_attainment:.2%}", max(_replica_counts(run)))
            for policy, run in outcome.by_policy.items()
        ],
    )


def _assumptions(options: FleetOptions, setup: FleetSetup, outcome: FleetComparison) -> list[str]:
    scenario = setup.scenario
    easy, hard = scenario.workloads
    prefill_tokens_per_second = 1 / scenario.costs.prefill_token_seconds
    goal = min(options.slo.attainment, outcome.acceptance_aware.slo_attainment)
    return [
        f"{len(setup.requests):,} requests: the arrivals x{setup.scale:.1f}, each copy within 30 s of its "
        "original.",
        f"Costs follow {setup.sweep.name}, at proposal length {setup.proposal_length} under both policies, "
        f"on {options.gpus} GPU a replica.",
        f"That sweep ran at concurrency {setup.sweep_batch}; {options.fixed_share:.0%} of its round is "
        f"fixed, and the rest grows with the batch, up to {scenario.costs.max_batch}.",
        f"Prefill runs at {prefill_tokens_per_second:,.0f} tokens a second, and stalls decoding. Nothing is "
        "cached.",
        f"The mix goes from the sweeps' highest acceptance at that length ({easy.tokens:.2f} tokens a "
        f"round) to their lowest ({hard.tokens:.2f}) and back every {options.mix_period:g} s.",
        f"A request attains the SLO with a TTFT within {options.slo.ttft_ms:g} ms and a mean TPOT within "
        f"{options.slo.tpot_ms:g} ms.",
        f"Both start with {scenario.first_replicas} replicas, may have {scenario.max_replicas}, and route by "
        f"expected wait. A replica is paid for through its {options.startup_seconds:g} s start and its "
        "drain.",
        f"Serve's delays are {options.upscale_delay:g} s up and {options.downscale_delay:g} s down. Its "
        f"default policy is tuned in hindsight to the cheapest run that attains {goal:.1%}.",
    ]


def build_page(report: SimulationReport, outcome: FleetComparison) -> Page:
    """Return a page that plots both policies over time, and lists the settings tried for Serve's."""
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


def _replica_counts(run: FleetRun) -> list[int]:
    return [sample.replicas for sample in run.timeline]


def _replicas_curve(policy: str, run: FleetRun) -> PlotlyObject:
    minutes = [sample.seconds / 60 for sample in run.timeline]
    return {"name": policy, "x": minutes, "y": _replica_counts(run)}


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
