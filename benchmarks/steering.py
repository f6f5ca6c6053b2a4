"""Whether `auto` ever loses to plain decoding, and how well the simulator predicts it.

An engine of the default target that decodes plainly takes turns with one that has a drafter: first an
untrained, useless one with no lookup to make up for it, and then the default one. In each turn one client
sends two requests, and then at once sixteen send one each. Every engine runs in a process of its own, without
Ray, and starts knowing nothing. The share of an engine's time that went on making proposals is steadier than
the ratios, but leaves out the rows that verify them. Each engine needs about 8 GB of memory, so only two run
at a time.
"""

import asyncio
import contextlib
import multiprocessing
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.limits import token_ids
from benchmarks.spread import ratio
from benchmarks.turns import mixed_prompts, parser_with_prompt_files, turn_order
from foredraft.cli.output.terminal import err, print_json
from foredraft.cli.simulate.replica import predict
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET
from foredraft.cluster.status import MeasuredCosts
from tests.engines.lab import open_lab
from tests.support.models import DEFAULT_SPECULATION, Pair

TOKENS_BY_CONCURRENCY = {1: 96, 16: 64}
TURN = (1, 1, 16)  # the concurrency of each of its batches
ENGINE_ARGS = {"kv_cache_memory_bytes": "1792M", "max_num_batched_tokens": 512, "max_model_len": 1024}
DRAFTERS = ("useless", "default")
RECORD_SECONDS = 0.1  # for the record of a request's last step to reach the controller


class Answer(NamedTuple):
    """What an engine says of one batch."""

    seconds: float
    drafting_seconds: float
    costs: MeasuredCosts | None


def host_engine(drafter: str | None, lookup: object, connection: Connection) -> None:
    """Run an engine, and answer each list of prompts with an `Answer`, until it is sent None."""
    placement = "colocated" if drafter else "plain"
    pair = Pair(DEFAULT_TARGET, drafter)
    speculation = DEFAULT_SPECULATION | {"lookup": lookup}
    with (
        open_lab(None, None, threads=2) as lab,
        lab.engine(placement, pair=pair, speculation=speculation, dtype=None, **ENGINE_ARGS) as engine,
    ):
        steps = engine.record_steps()
        connection.send("ready")
        for prompts in iter(connection.recv, None):
            tokens = TOKENS_BY_CONCURRENCY[len(prompts)]
            began = time.perf_counter()
            engine.generate(prompts, max_tokens=tokens, temperature=0, ignore_eos=True, cache_salt=str(began))
            seconds = time.perf_counter() - began
            engine.run(asyncio.sleep(RECORD_SECONDS))
            drafting_ns = sum(step.draft.end - step.draft.start for step in steps if step.draft)
            steps.clear()
            connection.send(Answer(seconds, drafting_ns / 1e9, engine.hosted.status().costs))


@contextlib.contextmanager
def engine_process(drafter: str | None, lookup: object = "auto") -> Iterator[Connection]:
    """Run `host_engine` in a new process, and yield the connection to it once it is ready."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=host_engine, args=(drafter, lookup, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()  # "ready"
        yield ours
    finally:
        with contextlib.suppress(BrokenPipeError):  # it has ended already
            ours.send(None)
        process.join()


def save_useless_drafter(folder: str) -> None:
    """Write a checkpoint of the default drafter's shape, with random weights."""
    shape = AutoConfig.from_pretrained(DEFAULT_DRAFTER, revision=DEFAULT_REVISIONS[DEFAULT_DRAFTER])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(shape).to(torch.bfloat16).save_pretrained(folder)


@contextlib.contextmanager
def speculating_engine(drafter: str) -> Iterator[Connection]:
    """Run an engine with one of the `DRAFTERS`, and yield the connection to it."""
    if drafter == "default":
        with engine_process(DEFAULT_DRAFTER) as engine:
            yield engine
        return
    with tempfile.TemporaryDirectory() as folder:
        save_useless_drafter(folder)
        with engine_process(folder, lookup=False) as engine:
            yield engine


def compare(plain: Connection, auto: Connection, prompts: list[list[int]], turns: int) -> dict:
    """Return the measured and the predicted tokens a second at each concurrency, and the ratio to plain."""
    engines = {"auto": auto, "plain": plain}
    seconds = defaultdict(list)  # by concurrency and engine
    drafting_seconds = defaultdict(float)  # likewise
    sent = defaultdict(list)  # the prompts' lengths, by concurrency
    costs = {}
    for turn in range(turns):
        for place, concurrency in enumerate(TURN):
            first = len(sent[concurrency])
            batch = [prompts[(first + index) % len(prompts)] for index in range(concurrency)]
            sent[concurrency] += map(len, batch)
            for name in turn_order(list(engines), turn + place):
                engines[name].send(batch)
                answer = engines[name].recv()
                seconds[concurrency, name].append(answer.seconds)
                drafting_seconds[concurrency, name] += answer.drafting_seconds
                costs[name] = answer.costs
                rate = concurrency * TOKENS_BY_CONCURRENCY[concurrency] / answer.seconds
                err.print(f"{name} at {concurrency}: {rate:.2f} tokens/s")

    report = {}
    for concurrency, tokens in TOKENS_BY_CONCURRENCY.items():
        lengths = sent[concurrency]
        prompt_tokens = sum(lengths) // len(lengths)
        # A crowd starts all at once in every turn.
        requests = len(lengths) if concurrency == 1 else concurrency
        report[f"concurrency_{concurrency}"] = {
            "measured": {name: len(lengths) * tokens / sum(seconds[concurrency, name]) for name in engines},
            "predicted": {
                name: predict(costs[name], concurrency, requests, prompt_tokens, tokens) for name in engines
            },
            "drafting_share": drafting_seconds[concurrency, "auto"] / sum(seconds[concurrency, "auto"]),
            "auto_over_plain": ratio(seconds[concurrency, "auto"], seconds[concurrency, "plain"]),
        }
    return report


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=DRAFTERS)
    options = parser.parse_args()
    prompts = [token_ids(chat) for chat in mixed_prompts(options.files)]

    report = {}
    with engine_process(None) as plain:
        for drafter in options.drafters:
            with speculating_engine(drafter) as auto:
                report[drafter] = compare(plain, auto, prompts, options.turns)
    print_json(report)


if __name__ == "__main__":
    main()
