"""On the default pair: `auto` against fixed lengths, and the simulator against each run."""

import asyncio
import sys
import tempfile
import time
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from foredraft.cli.prompts import built_in_prompts, read_prompts
from foredraft.cli.simulate.replica import predict
from foredraft.cli.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_TARGET
from tests.engines.lab import open_lab
from tests.models import Pair

TOKENS, LENGTHS = 96, (1, 2, 3, 5)
REQUESTS = {1: 3, 8: 8}  # by concurrency
ENGINE = {"kv_cache_memory_bytes": "1792M", "max_num_batched_tokens": 512, "max_model_len": 1024}


def measure(engine: Any, prompts: list[list[int]], concurrency: int) -> dict[str, Any]:
    async def run() -> None:
        async def client() -> None:
            for prompt in unsent:
                await engine.ask(prompt, max_tokens=TOKENS, temperature=0, ignore_eos=True, cache_salt=salt)

        unsent, salt = iter(prompts), str(time.time())
        await asyncio.gather(*(client() for _ in range(concurrency)))

    started = time.perf_counter()
    engine.run(run())
    rate, status = len(prompts) * TOKENS / (time.perf_counter() - started), engine.hosted.status()
    predicted = predict(
        status["costs"], concurrency, len(prompts), sum(map(len, prompts)) // len(prompts), TOKENS
    )
    return {"tokens_per_second": rate, "predicted": predicted, "length": status["proposal_length"]}


def main() -> None:
    files = [read_prompts(Path(name)) for name in sys.argv[1:]] or [built_in_prompts()]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET)
    chats = [chat for chat in chain.from_iterable(zip_longest(*files)) if chat]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    results: dict[str, dict[int, Any]] = {}
    with tempfile.TemporaryDirectory() as useless, open_lab(None, None, threads=2) as lab:
        untrained = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DEFAULT_DRAFTER))
        untrained.to(torch.bfloat16).save_pretrained(useless)
        runs = {str(length): (DEFAULT_DRAFTER, length) for length in (*LENGTHS[:2], "auto", *LENGTHS[2:])}
        for name, (drafter, length) in (runs | {"plain": (None, 1), "useless": (useless, "auto")}).items():
            options = {
                "pair": Pair(DEFAULT_TARGET, drafter),
                "speculation": {"num_speculative_tokens": length},
            }
            with lab.engine("colocated" if drafter else "plain", **options, **ENGINE) as engine:
                results[name] = {c: measure(engine, prompts[:count], c) for c, count in REQUESTS.items()}
            print(name, results[name], file=sys.stderr, flush=True)

    def rate(name: object, concurrency: int) -> float:
        return float(results[str(name)][concurrency]["tokens_per_second"])

    ratios = {
        "auto_over_best_fixed": {
            c: rate("auto", c) / max(rate(n, c) for n in (*LENGTHS, "plain")) for c in REQUESTS
        },
        "useless_over_plain": {c: rate("useless", c) / rate("plain", c) for c in REQUESTS},
    }
    print_json({"runs": results, **ratios})


if __name__ == "__main__":
    main()
