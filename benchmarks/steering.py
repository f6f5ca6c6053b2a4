"""On the default pair: `auto` against fixed proposal lengths, and the simulator against each of them.

The settings take turns on each prompt. Those with the real drafter share one engine, each with a length
controller of its own, and `auto` starts knowing nothing. Plain decoding and an untrained, useless drafter
have an engine each. Every engine runs in a process of its own, without Ray.
"""

import asyncio
import multiprocessing
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.turns import mixed_prompts, parser_with_prompt_files, turn_order
from foredraft.cli.output.terminal import err, print_json
from foredraft.cli.simulate.replica import predict
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET, Slo
from foredraft.cluster.policies.costs import guess_for_cpu
from foredraft.cluster.policies.length import LengthController, ladder
from foredraft.engine.launch.steering import Steering
from foredraft.engine.length_table import open_length_table
from tests.engines.lab import open_lab
from tests.support.models import Pair

TOKENS = 128
FIXED_LENGTHS = (1, 2, 3, 5, 7)
CROWD = 8  # requests at once
MAX_BATCH = 32  # the `max_num_seqs` of the tests' engines
ENGINE_ARGS = {"kv_cache_memory_bytes": "1280M", "max_num_batched_tokens": 512, "max_model_len": 1024}
RECORD_SECONDS = 0.1  # for the record of a request's last step to reach the controller


@dataclass(frozen=True)
class Setting:
    """One of the rivals: the connection to its engine's process, and its proposal length."""

    engine: Connection
    length: int | None = None  # None for `auto`


class SteeredEngine:
    """An engine with a length controller for each setting, of which one is in charge at a time."""

    def __init__(self, engine) -> None:
        self._engine = engine
        self._lengths = ladder(engine.hosted.engine.vllm_config.num_speculative_tokens or 0)
        self._steerings = {None: engine.hosted.steering}  # by length; the engine's own is `auto`

    def warm_up(self) -> None:
        """Use each length once. A shape is slow the first time, and the first setting would pay for all."""
        for length in self._lengths:
            self._put_in_charge(length)
            self._engine.generate([[1] * 32], max_tokens=length + 3, temperature=0, ignore_eos=True)
            self._engine.run(asyncio.sleep(RECORD_SECONDS))
            del self._steerings[length]  # it has timed those slow rounds

    def answer(self, length: int | None, prompts: list[list[int]]):
        """Return the seconds that the prompts took at this length, and that setting's costs so far."""
        self._put_in_charge(length)
        began = time.perf_counter()
        self._engine.generate(
            prompts, max_tokens=TOKENS, temperature=0, ignore_eos=True, cache_salt=str(began)
        )
        seconds = time.perf_counter() - began
        self._engine.run(asyncio.sleep(RECORD_SECONDS))
        return seconds, self._engine.hosted.status().costs

    def _put_in_charge(self, length: int | None) -> None:
        if length not in self._steerings:
            controller = LengthController(self._lengths, MAX_BATCH, fixed=length, guess=guess_for_cpu)
            self._steerings[length] = Steering(controller, Slo(), open_length_table(), has_model=True)
        steering = self._steerings[length]
        self._engine.hosted.steering = steering
        self._engine.hosted.observers[0] = steering
        steering.publish()


def host_engine(drafter: str | None, connection: Connection) -> None:
    """Run an engine, and answer each `(length, prompts)` that arrives until None does."""
    placement = "colocated" if drafter else "plain"
    pair = Pair(DEFAULT_TARGET, drafter)
    speculation = {"num_speculative_tokens": "auto"}
    with (
        open_lab(None, None, threads=2) as lab,
        lab.engine(placement, pair=pair, speculation=speculation, **ENGINE_ARGS) as engine,
    ):
        steered = SteeredEngine(engine)
        steered.warm_up()
        connection.send("ready")
        for length, prompts in iter(connection.recv, None):
            connection.send(steered.answer(length, prompts))


def start_engine(drafter: str | None) -> Connection:
    """Start `host_engine` in a new process, and return the connection to it."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=host_engine, args=(drafter, theirs)).start()
    theirs.close()
    return ours


def save_useless_drafter(folder: str) -> None:
    """Write a checkpoint of the default drafter's shape, with random weights."""
    shape = AutoConfig.from_pretrained(DEFAULT_DRAFTER, revision=DEFAULT_REVISIONS[DEFAULT_DRAFTER])
    AutoModelForCausalLM.from_config(shape).to(torch.bfloat16).save_pretrained(folder)


def compare(settings: dict[str, Setting], turns: list[list[list[int]]], concurrency: int) -> dict:
    """Return each setting's measured tokens a second, and what the simulator predicts from its costs."""
    seconds = dict.fromkeys(settings, 0.0)
    costs = {}
    for turn, prompts in enumerate(turns):
        for name in turn_order(list(settings), turn):
            setting = settings[name]
            setting.engine.send((setting.length, prompts))
            turn_seconds, costs[name] = setting.engine.recv()
            seconds[name] += turn_seconds
            err.print(f"{name} at {concurrency}: {len(prompts) * TOKENS / turn_seconds:.2f} tokens/s")

    prompt_lengths = [len(prompt) for prompts in turns for prompt in prompts]
    measured = {name: len(prompt_lengths) * TOKENS / seconds[name] for name in settings}

    # A crowd starts all at once in every turn, so the simulator is given one turn of it.
    requests = len(prompt_lengths) if concurrency == 1 else concurrency
    mean_prompt_length = sum(prompt_lengths) // len(prompt_lengths)
    predicted = {
        name: predict(costs[name], concurrency, requests, mean_prompt_length, TOKENS) for name in settings
    }
    best_fixed = max(measured[name] for name in ["plain", *map(str, FIXED_LENGTHS)])
    return {
        "measured": measured,
        "predicted": predicted,
        "auto_over_best_fixed": measured["auto"] / best_fixed,
        "useless_over_plain": measured["useless"] / measured["plain"],
    }


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--alone", type=int, default=6, help="prompts at concurrency 1")
    parser.add_argument("--crowds", type=int, default=1, help="turns of 8 prompts at once")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET, revision=DEFAULT_REVISIONS[DEFAULT_TARGET])
    chats = mixed_prompts(options.files)[: max(CROWD, options.alone)]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    turns_by_concurrency = {
        1: [[prompt] for prompt in prompts[: options.alone]],
        CROWD: [prompts[:CROWD]] * options.crowds,
    }

    report = {}
    with tempfile.TemporaryDirectory() as useless_drafter:
        save_useless_drafter(useless_drafter)
        drafting = start_engine(DEFAULT_DRAFTER)
        plain = start_engine(None)
        useless = start_engine(useless_drafter)
        engines = (drafting, plain, useless)
        for engine in engines:
            engine.recv()  # "ready"

        settings = {"useless": Setting(useless), "plain": Setting(plain), "auto": Setting(drafting)}
        for length in FIXED_LENGTHS:
            settings[str(length)] = Setting(drafting, length)
        for concurrency, turns in turns_by_concurrency.items():
            report[f"concurrency_{concurrency}"] = compare(settings, turns, concurrency)
        for engine in engines:
            engine.send(None)
    print_json(report)


if __name__ == "__main__":
    main()
