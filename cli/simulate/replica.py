"""`foredraft simulate replica`: the throughput that one target's measured costs predict."""

from bisect import bisect_left
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.status import read_costs
from foredraft.cli.output.pages import Page
from foredraft.cli.output.terminal import JsonFlag, fail
from foredraft.cli.simulate.report import HtmlOption, SeedOption, SimulationReport
from foredraft.cluster.status import MeasuredCosts

_EXAMPLE = Path(__file__).with_name("example-status.json")
_ABOUT_THE_EXAMPLE = "The status is an example, of SmolLM2-1.7B with a 135M drafter on two CPU cores."


def replica(
    status: Annotated[
        Path | None,
        Argument(help="What `foredraft status --json` printed after some traffic. Default: an example."),
    ] = None,
    concurrency: Annotated[int, Option("--concurrency", "-c", min=1)] = 1,
    requests: Annotated[int, Option("--requests", "-n", min=1, max=1_000_000)] = 256,
    prompt_tokens: Annotated[int, Option(min=1)] = 100,
    output_tokens: Annotated[int, Option(min=1)] = 128,
    seed: SeedOption = 0,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
    app: Annotated[str | None, Option(help="Which application, if it is a door's status.")] = None,
) -> None:
    """Predict one target's throughput from the costs that it has measured."""
    try:
        costs = read_costs(status or _EXAMPLE, app)
    except FileError as error:
        fail(error)
    predict_at = partial(
        predict, costs, requests=requests, prompt=prompt_tokens, output=output_tokens, seed=seed
    )
    levels = _plotted_levels(concurrency) if html else [concurrency]
    throughputs = {level: predict_at(level) for level in levels}

    report = SimulationReport(
        verdict=f"{throughputs[concurrency]:,.2f} output tokens a second",
        assumptions=[
            *([] if status else [_ABOUT_THE_EXAMPLE]),
            f"{requests} requests of {prompt_tokens} + {output_tokens} tokens, {concurrency} at a time, with "
            "no prefix cached.",
            "Round times, prefill speed and per-position acceptance are those that the first target "
            "measured.",
            "Batch sizes that it has not run are extrapolated.",
        ],
        figures={"output_tokens_per_second": throughputs[concurrency]},
    )
    report.show(as_json)
    if html:
        _page(report, throughputs).save(html)


def predict(
    costs: MeasuredCosts,
    concurrency: int,
    requests: int,
    prompt: int,
    output: int,
    seed: int = 0,
) -> float:
    """Return a target's output tokens a second, from the `costs` in its status.

    Each request has `prompt` and `output` tokens. Every round uses the proposal length that the target has
    chosen for a batch of `concurrency`.
    """
    import numpy as np

    from foredraft.cluster.simulation.replica import Costs, Request, closed_loop_throughput
    from foredraft.cluster.simulation.sweeps import Point
    from foredraft.cluster.simulation.traffic import rounds_needed

    max_batch = costs.batches[-1]
    tier = bisect_left(costs.batches, min(concurrency, max_batch))
    length = costs.chosen[tier]
    column = costs.lengths.index(length)
    seconds_by_tier = np.array(costs.round_seconds, float)[:, column]  # [tiers]
    if costs.round_tokens is not None:  # simulated rounds commit by `survival`, but keep the true pace
        seconds_by_tier *= (1 + sum(costs.survival[:length])) / np.array(costs.round_tokens)[:, column]

    def round_seconds(batch: int) -> float:
        return float(np.interp(batch, costs.batches, seconds_by_tier))

    acceptance = Point(tokens_per_second=0, survival=tuple(costs.survival[:length]))
    tokens_after_first = np.full(requests, output - 1.0)  # [requests]; the prefill gives the first
    rounds = rounds_needed(tokens_after_first, acceptance, np.random.default_rng(seed))  # [requests]
    traffic = [
        Request(arrived=0, prompt_tokens=prompt, output_tokens=output, rounds=int(count)) for count in rounds
    ]
    replica_costs = Costs(round_seconds, costs.prefill_token_seconds, max_batch)
    return closed_loop_throughput(replica_costs, concurrency, traffic)


def _plotted_levels(concurrency: int) -> list[int]:
    """Return the concurrency itself, and the powers of two up to the second one above it."""
    powers_of_two = {2**power for power in range(concurrency.bit_length() + 2)}
    return sorted(powers_of_two | {concurrency})


def _page(report: SimulationReport, throughputs: dict[int, float]) -> Page:
    page = report.start_page("One target's throughput, simulated")
    page.figure(
        [{"x": list(throughputs), "y": list(throughputs.values())}],
        height=360,
        xaxis={"title": {"text": "concurrency"}, "type": "log"},
        yaxis={"title": {"text": "tokens a second"}},
    )
    return page
