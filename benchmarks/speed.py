"""The default pair against transformers: one request at a time, greedy, with prefill included.

transformers runs first, with the machine to itself. Plain and speculative decoding then take turns on
each prompt, through the HTTP API with every round traced.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import ray
import torch
from ray import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

import foredraft
from benchmarks.limits import machine_limits
from benchmarks.spread import ratio
from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.load import Measurement, measure
from foredraft.cli.load.http_sender import HttpSender
from foredraft.cli.output.terminal import err, print_json
from foredraft.cluster.config import DEFAULT_REVISIONS, DEFAULT_TARGET

APPS = {"plain": {"speculation": "none"}, "speculative": {}}
PORT = 8765
WARM_UP_TOKENS = 4


def run_transformers(prompts: list[Conversation], tokens: int) -> tuple[float, list[str]]:
    """Return the tokens a second of transformers in float32, and its replies."""
    revision = DEFAULT_REVISIONS[DEFAULT_TARGET]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, revision=revision, dtype=torch.float32)
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=WARM_UP_TOKENS, do_sample=False)

    output_tokens = 0
    seconds = 0.0
    texts = []
    for prompt in prompts:
        started = time.perf_counter()
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        sequences = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)  # [1, prompt + reply]
        seconds += time.perf_counter() - started
        prompt_length = inputs["input_ids"].shape[1]
        reply = sequences[0, prompt_length:]
        output_tokens += len(reply)
        texts.append(tokenizer.decode(reply, skip_special_tokens=True))
        err.print(f"transformers: {output_tokens / seconds:.2f} tokens/s so far")
    return output_tokens / seconds, texts


def run_foredraft(prompts: list[Conversation], tokens: int) -> dict[str, Measurement]:
    """Serve both applications, and return the measurement of each over all the prompts."""
    with tempfile.TemporaryDirectory() as traces, ray.init("local", log_to_driver=False):
        serve.start(http_options={"port": PORT})
        for name, args in APPS.items():
            app = foredraft.build({"hardware": "cpu", "tracing": {"directory": traces}, **args})
            serve.run(app, name=name, route_prefix=f"/{name}")
        measurements = asyncio.run(alternate(prompts, tokens))
        serve.shutdown()
    return measurements


async def alternate(prompts: list[Conversation], tokens: int) -> dict[str, Measurement]:
    """Send each prompt to one application and then to the other."""
    seconds = dict.fromkeys(APPS, 0.0)
    samples = {name: [] for name in APPS}
    fields = {"max_tokens": tokens, "temperature": 0}
    for index, prompt in enumerate(prompts):
        for name in APPS:
            async with HttpSender(f"http://127.0.0.1:{PORT}/{name}", fields) as sender:
                if index == 0:
                    await sender.warm_up(WARM_UP_TOKENS)
                turn = await measure(sender, [prompt], concurrency=1)
            if turn.errors:
                raise SystemExit(turn.errors[0])
            seconds[name] += turn.seconds
            samples[name] += turn.samples
            err.print(f"{name}: {turn.tokens_per_second:.2f} tokens/s")
    return {name: Measurement(concurrency=1, seconds=seconds[name], samples=samples[name]) for name in APPS}


def reply_seconds(measurement: Measurement) -> list[float]:
    return [sample.last_token_seconds for sample in measurement.samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument(
        "--each", type=int, default=1, help="how many prompts to take from the top of each file"
    )
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    prompts = []
    for path in options.files:
        prompts += read_prompts(path)[: options.each]
    if not prompts:
        prompts = built_in_prompts()[: 3 * options.each]

    limits = machine_limits()
    transformers_rate, transformers_texts = run_transformers(prompts, options.tokens)
    gc.collect()  # frees its weights before Foredraft loads its own
    measurements = run_foredraft(prompts, options.tokens)

    plain = measurements["plain"]
    speculative = measurements["speculative"]
    same_text = {}
    share_of_limit = {}
    for name, measurement in measurements.items():
        tokens = measurement.output_tokens / len(prompts)
        limit = limits.tokens_per_second(prompts, tokens, 1, measurement.summary().mean_accepted_length or 1)
        share_of_limit[name] = measurement.tokens_per_second / limit
        same_text[name] = [sample.text for sample in measurement.samples] == transformers_texts
    print_json(
        {
            "prompts": len(prompts),
            "transformers": {"output_tokens_per_second": transformers_rate},
            "plain": asdict(plain.summary()),
            "speculative": asdict(speculative.summary()),
            "plain_over_transformers": plain.tokens_per_second / transformers_rate,
            "speculative_over_plain": ratio(reply_seconds(speculative), reply_seconds(plain)),
            "share_of_limit": share_of_limit,
            "speculative_text_is_plain_text": [sample.text for sample in speculative.samples]
            == [sample.text for sample in plain.samples],
            "same_text_as_transformers": same_text,
        }
    )


if __name__ == "__main__":
    main()
