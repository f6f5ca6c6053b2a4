"""`foredraft simulate replica`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foredraft.cli.inputs.tables import FileError, reading
from foredraft.cli.output.terminal import JsonFlag, fail
from foredraft.cli.simulate.report import HtmlOption, SeedOption, show, start_page


def predict(
    costs: dict[str, Any], concurrency: int, requests: int, prompt: int, output: int, seed: int = 0
) -> float:
    """Output tokens a second, from the `costs` in a target's status."""
    import numpy as np

    from foredraft.cluster.simulation.replica import Costs, Request, closed_loop_throughput
    from foredraft.cluster.simulation.sweeps import Point
    from foredraft.cluster.simulation.traffic import rounds_needed

    batches = costs["batches"]
    column = costs["lengths"].index(
        length := costs["chosen"][np.searchsorted(batches, min(concurrency, batches[-1]))]
    )
    seconds = [row[column] for row in costs["round_seconds"]]
    model = Costs(
        lambda batch: float(np.interp(batch, batches, seconds)), costs["prefill_token_seconds"], batches[-1]
    )
    point = Point(0, tuple(costs["survival"][:length]))
    rounds = rounds_needed(np.full(requests, output - 1.0), point, np.random.default_rng(seed))
    return closed_loop_throughput(
        model, concurrency, [Request(0, prompt, output, int(count)) for count in rounds]
    )


def replica(
    status: Annotated[Path, Argument(help="What `foredraft status --json` printed after some traffic.")],
    concurrency: Annotated[int, Option("--concurrency", "-c", min=1)] = 1,
    requests: Annotated[int, Option("--requests", "-n", min=1, max=1_000_000)] = 256,
    prompt_tokens: Annotated[int, Option(min=1)] = 100,
    output_tokens: Annotated[int, Option(min=1)] = 128,
    seed: SeedOption = 0,
    html: HtmlOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict one target's throughput from the costs that it has measured."""
    try:
        with reading(status) as text:
            costs = next(
                (target["costs"] for target in json.loads(text)["targets"] if target.get("costs")), None
            )
        if costs is None:
            fail(f"{status}: no target in it has timed a round; send some requests first")
        levels = sorted({concurrency, *(2**power for power in range(concurrency.bit_length() + 2) if html)})
        rates = {
            level: predict(costs, level, requests, prompt_tokens, output_tokens, seed) for level in levels
        }
    except FileError as error:
        fail(error)
    except (ValueError, LookupError, TypeError, AttributeError):
        fail(f"{status}: expected the output of `foredraft status --json`")
    assumptions = [
        f"{requests} requests of {prompt_tokens} + {output_tokens} tokens, {concurrency} at a time, with "
        "no prefix cached.",
        "Round times, prefill speed and per-position acceptance are those that the first target measured.",
        "Batch sizes that it has not run are extrapolated.",
    ]
    verdict = f"{rates[concurrency]:,.2f} output tokens a second"
    show({"output_tokens_per_second": rates[concurrency]}, assumptions, [], verdict, as_json)
    if html:
        page = start_page("One target's throughput, simulated", assumptions, verdict)
        axes = {
            "xaxis": {"title": {"text": "concurrency"}, "type": "log"},
            "yaxis": {"title": {"text": "tokens a second"}},
        }
        page.figure([{"x": levels, "y": list(rates.values())}], 360, **axes)
        page.save(html)
