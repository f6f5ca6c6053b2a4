"""Put the answer of `foredraft size` into words and figures."""

from dataclasses import dataclass

from foredraft.cli.output.terminal import out, print_json, print_table, printable
from foredraft.cli.size.answer import Pools, SizedWay, SizeQuestion
from foredraft.cli.size.sources import is_same_model
from foredraft.cluster.config.section import human_number
from foredraft.cluster.placement.hardware import NAMED
from foredraft.cluster.simulation.sizing import SIZE_SPREAD, SteadyRate
from foredraft.cluster.simulation.speeds import ASSUMED_BATCH, FIXED_SHARE, PREFILL_SPEED

_COMPARED_HARDWARE = ("mi300x", "mi355x")
_BAR_WIDTH = 36
HEADINGS = ("way", "replicas", "GPUs", "range", "batch", "attains", "cost/h")


@dataclass(frozen=True)
class SizeReport:
    """The ways that were sized, and the one that is recommended."""

    question: SizeQuestion
    ways: list[SizedWay]
    best: SizedWay | None

    def show(self, as_json: bool) -> None:
        if as_json:
            print_json(self._as_json())
            return
        out.print(printable(f"{self.verdict}\n"), style="bold")
        print_table(HEADINGS, self.rows)
        out.print()
        self._print_bars()
        for finding in self.findings:
            out.print(printable(f"\n{finding}"))
        out.print("\nSimulated, not measured. It assumes:")
        for assumption in self.assumptions:
            out.print(printable(f"- {assumption}"))

    @property
    def verdict(self) -> str:
        best = self.best
        if best is None or best.likely is None:
            return "No fleet of this model can meet the SLO, by these costs."
        fleet = best.likely
        pools = _count(fleet.replicas, "replica")
        if fleet.drafters:
            pools += f" and {_count(fleet.drafters, 'drafter')}"
        verdict = f"{_count(fleet.gpus, 'GPU')}, as {pools}" if fleet.gpus else pools
        verdict += f": {name_of(best)}. The range is {_range(best)} {_unit(best)}."
        if best.cost_per_hour is not None:
            verdict += (
                f" That costs {best.cost_per_hour:,.2f} an hour, or {self._cost_per_million(best):,.3f} "
                "for a million output tokens."
            )
        if not self._meets_slo(best):
            verdict += " It does not meet the SLO, which no fleet can."
        config = self.question.config
        if not is_same_model(best.way.model, config.model):
            verdict += f" This holds only if {config.model} is as fast as {best.way.model}."
        known = {sized.way.hardware for sized in self.ways}
        if config.hardware != ("auto",) and known.isdisjoint(config.hardware):
            verdict = (
                f"There are no costs for the config's {', '.join(config.hardware)}. Elsewhere: {verdict}"
            )
        return verdict

    @property
    def rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for sized in self.ways:
            fleet = sized.likely
            if fleet is None:
                rows.append((name_of(sized), "too slow", "-", "-", "-", "-", "-"))
                continue
            replicas = f"{fleet.replicas} + {fleet.drafters}" if fleet.drafters else str(fleet.replicas)
            batch = f"{sized.sizing.capacity.batch}{'*' if sized.extrapolates else ''}"
            attains = "-" if sized.is_a_bound else f"{sized.sizing.attainment:.1%}"
            cost = "-" if sized.cost_per_hour is None else f"{sized.cost_per_hour:,.2f}"
            rows.append((name_of(sized), replicas, str(fleet.gpus), _range(sized), batch, attains, cost))
        return rows

    @property
    def findings(self) -> list[str]:
        """What the reader should know beside the table."""
        return [
            *self._about_the_slo(),
            *self._about_pools(),
            *self._about_the_costs(),
            *self._about_the_config(),
        ]

    @property
    def assumptions(self) -> list[str]:
        question = self.question
        slo = question.config.slo
        rate = question.rate
        tokens = f"{rate.prompt_tokens:,.0f} prompt and {rate.output_tokens:,.0f} output tokens on average"
        if isinstance(question.traffic, SteadyRate):
            traffic = (
                f"{rate.per_second:g} requests a second come at random, with {tokens}. The logarithm of each "
                f"count has a standard deviation of {SIZE_SPREAD}. Bursts would need more."
            )
        else:
            count = len(question.traffic.seconds)
            traffic = f"The trace's {count:,} requests come at their own times, with {tokens}."
        lines = [
            traffic,
            f"{slo.attainment:.1%} of them must have a TTFT within {slo.ttft_ms:g} ms and a mean TPOT within "
            f"{slo.tpot_ms:g} ms. The fleet is fixed, has no spare for a failure, and caches no prefix.",
        ]
        for sized in self.ways:
            lines += _assumptions_of(sized)
        lines.append(
            "The range goes from the fastest workload with hopeful guesses to the slowest with wary ones. "
            "Those halve or double what is assumed, and in the wary ones no throughput passes the measured."
        )
        return list(dict.fromkeys(lines))

    def _about_the_slo(self) -> list[str]:
        slo = self.question.config.slo
        findings = []
        for sized in self.ways:
            if sized.likely is not None:
                continue
            if sized.sizing.too_long > 1 - slo.attainment:
                cause = (
                    f"{sized.sizing.too_long:.0%} of the prompts take longer than `slo.ttft_ms` by themselves"
                )
            else:
                cause = (
                    f"a lone request takes {1e3 * sized.speeds.pace(1)[0]:.1f} ms a token on average, and "
                    f"`slo.tpot_ms` is {slo.tpot_ms:g}"
                )
            findings.append(f"No number of replicas helps {name_of(sized)}: {cause}.")
        if self.best is not None and not self._meets_slo(self.best):
            findings.append(
                f"No fleet can meet the SLO: {self.best.sizing.too_long:.1%} of the prompts take longer than "
                "`slo.ttft_ms` by themselves. The answer is sized for the other requests."
            )
        return findings

    def _about_pools(self) -> list[str]:
        findings = []
        for pool in self.ways:
            if pool.way.placement != "disaggregated" or pool.likely is None:
                continue
            others = [each for each in self.ways if each.way.hardware == pool.way.hardware and each.likely]
            rivals = [each for each in others if each.way.placement != "disaggregated"]
            rival = min(rivals, key=lambda each: each.units, default=None)
            if rival is None:
                continue
            verb = "pays" if pool.units < rival.units else "does not pay"
            finding = f"On {pool.way.hardware} a drafter pool {verb}: it takes "
            finding += f"{'at least ' if pool.is_a_bound else ''}{pool.units:g} {_unit(pool)}"
            finding += f", against {rival.units:g} for {rival.way.placement} serving."
            if not pool.is_a_bound and pool.fewest and pool.fewest.units < rival.units <= pool.units:
                finding += " It might, if its targets can share fewer drafters than they had when measured."
            if pool.is_a_bound:
                finding += (
                    " That is calculated: a target waits for its drafts wherever they are made, so a pool "
                    "saves no targets unless their memory is short."
                )
            findings.append(finding)
        return findings

    def _about_the_costs(self) -> list[str]:
        config = self.question.config
        findings = []
        if any(sized.extrapolates and sized.likely for sized in self.ways):
            findings.append(
                "* This extrapolates, to a batch size that is not known to have been measured. Run "
                "`foredraft sweep --concurrency` up to it, and pass the result with --sweeps."
            )
        known = {sized.way.hardware for sized in self.ways}
        if known != {"cpu"}:
            wanted = dict.fromkeys([*_COMPARED_HARDWARE, *config.hardware])
            missing = [kind for kind in wanted if kind not in known and kind != "auto"]
            findings += [f"There are no costs for {kind}, so it is not compared." for kind in missing]
        placements = {sized.way.placement for sized in self.ways}
        for placement in ("plain", "colocated", "disaggregated"):
            if placement not in placements:
                findings.append(f"There are no costs for {placement} serving, so it is not compared.")
        for model, is_other in dict.fromkeys(
            (each.way.model, each.way.is_other_checkpoint) for each in self.ways
        ):
            if is_other:
                findings.append(f"{model} is another checkpoint, so its ways are shown but not recommended.")
        for hardware in self.question.prices:
            if hardware and hardware not in known:
                findings.append(f"The price for {hardware} is not used.")
        return findings

    def _about_the_config(self) -> list[str]:
        """Say where the recommendation differs from the config."""
        config = self.question.config
        best = self.best
        if best is None or best.likely is None:
            return []
        changes = []
        method = best.way.method.partition(" ")[0]
        if method != config.speculation.method:
            changes.append(
                f"`speculation.method: {method}`" + ("" if method == "none" else " with its drafter")
            )
        if best.way.placement not in ("plain", config.placement):
            changes.append(f"`placement: {best.way.placement}`")
        if best.way.gpus not in (0, config.target.ranks):
            changes.append(f"{best.way.gpus} GPUs for a replica, as when it was measured")
        if best.way.hardware in NAMED and not {best.way.hardware, "auto"} & set(config.hardware):
            changes.append(f"`hardware: {best.way.hardware}`")
        if best.likely.replicas > config.target.max_replicas:
            changes.append(f"`target.max_replicas: {best.likely.replicas}` or more")
        findings = [f"To deploy that, set {', '.join(changes)}."] if changes else []

        traffic = self.question.traffic
        context = human_number(config.target.engine_args.get("max_model_len"))
        if context and isinstance(traffic, SteadyRate):
            if traffic.prompt_tokens + traffic.output_tokens > context:
                findings.append("The mean request is longer than `max_model_len`, and would be refused.")
        elif context and not isinstance(traffic, SteadyRate):
            share = float((traffic.prompt_tokens + traffic.output_tokens > context).mean())
            if share:
                findings.append(
                    f"{share:.1%} of the requests are longer than `max_model_len`, yet are counted."
                )
        return findings

    def _meets_slo(self, sized: SizedWay) -> bool:
        return sized.likely is not None and sized.sizing.too_long < 1 - self.question.config.slo.attainment

    def _cost_per_million(self, sized: SizedWay) -> float | None:
        rate = self.question.rate
        millions_an_hour = rate.per_second * rate.output_tokens * 3600 / 1e6
        return None if sized.cost_per_hour is None else sized.cost_per_hour / millions_an_hour

    def _print_bars(self) -> None:
        """Plot each way's range, with a mark at the likely figure."""
        plotted = [sized for sized in self.ways if sized.likely is not None]
        if not plotted:
            return
        greatest = max(units_of(sized.most) or sized.units for sized in plotted)
        for sized in plotted:
            ends = (units_of(sized.fewest) or sized.units, sized.units, units_of(sized.most) or greatest)
            low, likely, high = (round(_BAR_WIDTH * units / greatest) for units in ends)
            bar = " " * low + "-" * (likely - low) + "o" + "-" * (high - likely) + ("" if sized.most else ">")
            out.print(printable(f"|{bar:<{_BAR_WIDTH + 2}} {name_of(sized)}"), soft_wrap=True)
        out.print(f"0{f'{greatest:g} {_unit(plotted[0])}':>{_BAR_WIDTH + 2}}")

    def _as_json(self) -> dict[str, object]:
        nothing = dict.fromkeys(self._figures(self.ways[0])) | {"meets_slo": False}
        return {
            "simulated": True,
            **(nothing if self.best is None else self._figures(self.best)),
            "verdict": self.verdict,
            "options": [self._figures(sized) for sized in self.ways],
            "findings": self.findings,
            "assumptions": self.assumptions,
        }

    def _figures(self, sized: SizedWay) -> dict[str, object]:
        fleet = sized.likely
        return {
            "gpus": fleet and fleet.gpus,
            "gpus_range": [end and end.gpus for end in (sized.fewest, sized.most)],
            "replicas": fleet and fleet.replicas,
            "replicas_range": [end and end.replicas for end in (sized.fewest, sized.most)],
            "drafters": fleet and fleet.drafters,
            "model": sized.way.model,
            "hardware": sized.way.hardware,
            "placement": sized.way.placement,
            "method": sized.way.method,
            "meets_slo": self._meets_slo(sized),
            "slo_attainment": None if sized.is_a_bound or fleet is None else sized.sizing.attainment,
            "batch": sized.sizing.capacity.batch,
            "extrapolates": sized.extrapolates,
            "costs": "lower bound" if sized.is_a_bound else sized.way.origin,
            "cost_per_hour": sized.cost_per_hour,
            "cost_per_million_output_tokens": self._cost_per_million(sized),
        }


def name_of(sized: SizedWay) -> str:
    way = sized.way
    name = "plain" if way.placement == "plain" else f"{way.method} {way.placement}"
    name += f" on {way.hardware}"
    if way.is_other_checkpoint:
        name += f" ({way.model})"
    return f"{name}, at best" if sized.is_a_bound else name


def units_of(fleet: Pools | None) -> int | None:
    return None if fleet is None else fleet.units


def _unit(sized: SizedWay) -> str:
    return "GPUs" if sized.way.gpus else "replicas"


def _range(sized: SizedWay) -> str:
    fewest = units_of(sized.fewest)
    return f"{fewest} or more" if sized.most is None else f"{fewest} to {units_of(sized.most)}"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _assumptions_of(sized: SizedWay) -> list[str]:
    way = sized.way
    speeds = sized.speeds
    where = f"On {way.hardware}"
    origin = f"published in {way.source}" if way.origin == "published" else f"measured, in {way.source}"
    size = f", with {_count(way.gpus, 'GPU')} a replica" if way.gpus else ""
    lines = [f"{where}, the costs are those {origin}{size}. They hold for contexts and text like theirs."]
    if len(way.workloads) > 1:
        lines.append(f"{where}, {len(way.workloads)} workloads were measured, and the slowest is sized for.")
    if speeds.is_batch_assumed:
        lines.append(
            f"{where}, the concurrency of the measurements is not known, and is taken as {ASSUMED_BATCH}."
        )
    if len(speeds.throughputs) == 1:
        lines.append(f"{where}, {FIXED_SHARE:.0%} of a round's time is taken to be the same for any batch.")
    if speeds.is_prefill_assumed:
        lines.append(
            f"{where}, prefill was not measured. It is taken to run at about {PREFILL_SPEED} times plain "
            "decoding's throughput; --prefill-rate replaces that guess."
        )
    cache = (
        "and the KV cache is counted" if sized.is_cache_counted else "and the KV cache is taken to hold them"
    )
    lines.append(f"{where}, a batch has at most {sized.max_batch} requests, {cache}.")
    if way.drafters_per_target:
        lines.append(
            f"{where}, there are {way.drafters_per_target:.2g} drafters for each target, as when they were "
            "measured. The low end of the range has one in all."
        )
    return lines
