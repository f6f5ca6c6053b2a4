"""This checkout beside an earlier commit: does the default pair give the same texts, and as fast?

Both run under `serve run` with every round traced, and take turns on each prompt while the other is paused.
Replies are greedy, and rates include prefill. The two servers need about 20 GB of memory together.
The one that starts first tends to be a little faster, so run it both with and without `--checkout-first`.
"""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.turns import mixed_prompts, parser_with_prompt_files, paused, turn_order
from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.load import Measurement, measure
from foredraft.cli.load.http_sender import HttpSender
from foredraft.cli.output.terminal import err, print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET
from tests.support.serving import BIN, ServeRun, free_port, write_config
from tests.support.source import ROOT

CHECKOUT = "this checkout"


def install(commit: str, folder: Path) -> Path:
    """Install Foredraft as it was at `commit`, without its dependencies, and return where."""
    source = folder / "source"
    site = folder / "site"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "--quiet", commit], check=True)
    pip_install = [BIN / "uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([*pip_install, "--target", site, source], check=True)
    return site


@contextlib.contextmanager
def serving(arguments: Mapping, folder: Path, env: dict[str, str]) -> Iterator[ServeRun]:
    folder.mkdir()
    port = free_port()
    config = write_config(folder, port, {"llm": arguments})
    with ServeRun(folder, [config], port, env) as run:
        run.wait_until_ready("/llm")
        yield run


async def ask(run: ServeRun, prompts: Sequence[Conversation], tokens: int) -> Measurement:
    """Send the prompts all at once."""
    async with HttpSender(f"{run.url}/llm", {"max_tokens": tokens, "temperature": 0}) as sender:
        measurement = await measure(sender, prompts, len(prompts))
    if measurement.errors:
        raise SystemExit(measurement.errors[0])
    return measurement


def compare(runs: Mapping[str, ServeRun], turns: Sequence[Sequence[Conversation]], tokens: int) -> dict:
    """Have both servers answer each turn's prompts, and return their rates and whether the texts agree."""
    history: dict[str, list[Measurement]] = {name: [] for name in runs}
    for turn, prompts in enumerate(turns):
        for name in turn_order(list(runs), turn):
            (other,) = (run for run in runs.values() if run is not runs[name])
            with paused(other.process.pid):
                measurement = asyncio.run(ask(runs[name], prompts, tokens))
            history[name].append(measurement)
            err.print(f"{name} at {len(prompts)}: {measurement.tokens_per_second:.2f} tokens/s")

    rates = {}
    texts = []
    for name, measurements in history.items():
        seconds = sum(measurement.seconds for measurement in measurements)
        rates[name] = sum(measurement.output_tokens for measurement in measurements) / seconds
        texts.append([sample.text for measurement in measurements for sample in measurement.samples])
    (earlier_rate,) = (rate for name, rate in rates.items() if name != CHECKOUT)
    return {
        "replies": len(texts[0]),
        "tokens_per_second": rates,
        "ratio": rates[CHECKOUT] / earlier_rate,
        "same_texts": texts[0] == texts[1],
    }


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--commit", default="2ed99c4", help="default: the first release")
    parser.add_argument("--placement", default="colocated", choices=["colocated", "disaggregated"])
    parser.add_argument("--length", default="auto", help="the proposal length")
    parser.add_argument("--alone", type=int, default=12, help="how many prompts to send one at a time")
    parser.add_argument("--batches", type=int, default=2, help="how many batches of eight prompts follow")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--checkout-first", action="store_true", help="start this checkout's server first")
    options = parser.parse_args()
    prompts = mixed_prompts(options.files)
    # The revisions are named, since an earlier commit may not pin them.
    arguments = {
        "placement": options.placement,
        "speculation": {
            "revision": DEFAULT_REVISIONS[DEFAULT_DRAFTER],
            "num_speculative_tokens": options.length,
        },
        "target": {"engine_args": {"revision": DEFAULT_REVISIONS[DEFAULT_TARGET]}},
    }
    alone = [[prompt] for prompt in prompts[: options.alone]]
    batches = [prompts[start : start + 8] for start in range(0, len(prompts), 8)][: options.batches]

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environments = {options.commit: {"PYTHONPATH": str(install(options.commit, folder))}, CHECKOUT: {}}
        start_order = [CHECKOUT, options.commit] if options.checkout_first else [options.commit, CHECKOUT]
        runs = {}
        for index, name in enumerate(start_order):
            started = time.monotonic()
            runs[name] = stack.enter_context(serving(arguments, folder / str(index), environments[name]))
            err.print(f"{name} was ready in {time.monotonic() - started:.0f} s")
        compare(runs, [[[{"role": "user", "content": "Count to ten."}]]], tokens=16)  # a warm-up
        results = {"concurrency 1": compare(runs, alone, options.tokens)}
        if batches:
            results["concurrency 8"] = compare(runs, batches, options.tokens)
    print_json(results)


if __name__ == "__main__":
    main()
