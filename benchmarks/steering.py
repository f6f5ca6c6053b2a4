"""On the default pair: `auto` against fixed lengths, and the simulator against each of them.

The settings take turns on each prompt. Those with the real drafter share one engine, each with a controller
of its own, and `auto` starts knowing nothing. Plain decoding and the useless drafter have their own engines.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.turns import mixed_prompts
from foredraft.cli.output.terminal import err, print_json
from foredraft.cli.simulate.replica import predict
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS, DEFAULT_TARGET, Slo
from foredraft.cluster.policies.costs import guess_for_cpu
from foredraft.cluster.policies.length import LengthController, ladder
from foredraft.engine.launch.steering import Steering
from foredraft.engine.length_table import open_plan
from tests.engines.lab import open_lab
from tests.support.models import Pair

TOKENS, LENGTHS = 128, (1, 2, 3, 5, 7)
ENGINE = {"kv_cache_memory_bytes": "1280M", "max_num_batched_tokens": 512, "max_model_len": 1024}


def host(drafter: str | None, pipe: Any) -> None:
    """Answers each (length, prompts) with the seconds that they took, and the status of that setting."""
    options = {"pair": Pair(DEFAULT_TARGET, drafter), "speculation": {"num_speculative_tokens": "auto"}}
    placement = "colocated" if drafter else "plain"
    with open_lab(None, None, threads=2) as lab, lab.engine(placement, **options, **ENGINE) as engine:
        hosted, longest = engine.hosted, engine.hosted.engine.vllm_config.num_speculative_tokens or 0
        policies = {None: hosted.steering}

        def steer(length: int | None) -> None:
            if length not in policies:
                controller = LengthController(ladder(longest), 32, fixed=length, guess=guess_for_cpu)
                policies[length] = Steering(controller, Slo(), open_plan(), True)
            hosted.steering = hosted.observers[0] = policies[length]
            hosted.steering.publish()

        # The first use of each shape is slow, and the setting that goes first would pay for all.
        for length in ladder(longest):
            steer(length)
            engine.generate([[1] * 32], max_tokens=length + 3, temperature=0, ignore_eos=True)
            engine.run(asyncio.sleep(0.1))
        policies = {None: policies[None]}
        pipe.send("ready")
        for length, prompts in iter(pipe.recv, None):
            steer(length)
            began = time.perf_counter()
            engine.generate(prompts, max_tokens=TOKENS, temperature=0, ignore_eos=True, cache_salt=str(began))
            seconds = time.perf_counter() - began
            engine.run(asyncio.sleep(0.1))  # for the last step's record
            pipe.send((seconds, hosted.status().model_dump()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument("--alone", type=int, default=6, help="prompts at concurrency 1")
    parser.add_argument("--crowds", type=int, default=1, help="turns of 8 prompts at once")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET, revision=DEFAULT_REVISIONS[DEFAULT_TARGET])
    chats = mixed_prompts(options.files)[: max(8, options.alone)]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    levels = {1: [[prompt] for prompt in prompts[: options.alone]], 8: [prompts[:8]] * options.crowds}
    report: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as useless:
        shape = AutoConfig.from_pretrained(DEFAULT_DRAFTER, revision=DEFAULT_REVISIONS[DEFAULT_DRAFTER])
        untrained = AutoModelForCausalLM.from_config(shape)
        untrained.to(torch.bfloat16).save_pretrained(useless)
        engines = {}
        for drafter in (DEFAULT_DRAFTER, None, useless):
            engines[drafter], theirs = multiprocessing.Pipe()
            multiprocessing.get_context("spawn").Process(target=host, args=(drafter, theirs)).start()
            theirs.close()
        for pipe in engines.values():
            pipe.recv()
        settings = {"useless": (useless, None), "plain": (None, None), "auto": (DEFAULT_DRAFTER, None)}
        settings |= {str(length): (DEFAULT_DRAFTER, length) for length in LENGTHS}
        for concurrency, turns in levels.items():
            seconds, last = defaultdict(float), {}
            for index, turn in enumerate(turns):
                for name, (drafter, length) in list(settings.items())[:: -1 if index % 2 else 1]:
                    engines[drafter].send((length, turn))
                    taken, last[name] = engines[drafter].recv()
                    seconds[name] += taken
                    err.print(f"{name} at {concurrency}: {len(turn) * TOKENS / taken:.2f} tokens/s")
            sent = [prompt for turn in turns for prompt in turn]
            rates = {name: len(sent) * TOKENS / taken for name, taken in seconds.items()}
            count, size = len(sent) if concurrency == 1 else concurrency, sum(map(len, sent)) // len(sent)
            report[f"concurrency_{concurrency}"] = {
                "measured": rates,
                "predicted": {
                    name: predict(last[name]["costs"], concurrency, count, size, TOKENS) for name in rates
                },
                "auto_over_best_fixed": rates["auto"] / max(rates[str(name)] for name in (*LENGTHS, "plain")),
                "useless_over_plain": rates["useless"] / rates["plain"],
            }
        for pipe in engines.values():
            pipe.send(None)
    print_json(report)


if __name__ == "__main__":
    main()
