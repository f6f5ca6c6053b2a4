"""The default pair against transformers: one request at a time, greedy, prefill included.

transformers runs first, with the machine to itself. Plain and speculative decoding then take turns on
each prompt, through the HTTP API with every round traced.
"""

import argparse
import asyncio
import gc
import tempfile
import time
from pathlib import Path

import ray
import torch
from ray import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

import foredraft
from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.load import Measurement, Server
from foredraft.cli.output.terminal import err, print_json
from foredraft.cluster.config import DEFAULT_REVISIONS, DEFAULT_TARGET

APPS = {"plain": {"speculation": "none"}, "speculative": {}}
PORT = 8765


def run_transformers(prompts: list[Conversation], tokens: int) -> tuple[float, list[str]]:
    revision = DEFAULT_REVISIONS[DEFAULT_TARGET]
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_TARGET, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_TARGET, revision=revision, dtype=torch.float32)
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False)
    count, seconds, texts = 0, 0.0, []
    for prompt in prompts:
        started = time.perf_counter()
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        count, seconds = count + len(reply), seconds + time.perf_counter() - started
        texts.append(tokenizer.decode(reply, skip_special_tokens=True))
        err.print(f"transformers: {count / seconds:.2f} tokens/s so far")
    return count / seconds, texts


async def run_foredraft(prompts: list[Conversation], tokens: int) -> dict[str, Measurement]:
    runs: dict[str, list[Measurement]] = {name: [] for name in APPS}
    for index, prompt in enumerate(prompts):
        for name, done in runs.items():
            async with Server(
                f"http://127.0.0.1:{PORT}/{name}", {"max_tokens": tokens, "temperature": 0}
            ) as server:
                if index == 0:
                    await server.ask([{"role": "user", "content": "Count to ten."}], max_tokens=4)
                done.append(await server.measure([prompt], 1))
            if done[-1].errors:
                raise SystemExit(done[-1].errors[0])
            err.print(f"{name}: {done[-1].summary()['output_tokens_per_second']:.2f} tokens/s")
    return {
        name: Measurement(1, sum(m.seconds for m in done), [m.samples[0] for m in done])
        for name, done in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument(
        "--each", type=int, default=2, help="how many prompts to take from the top of each file"
    )
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    prompts = [
        prompt for path in options.files for prompt in read_prompts(path)[: options.each]
    ] or built_in_prompts()

    baseline, texts = run_transformers(prompts, options.tokens)
    gc.collect()
    with tempfile.TemporaryDirectory() as traces, ray.init("local", log_to_driver=False):
        serve.start(http_options={"port": PORT})
        for name, args in APPS.items():
            app = foredraft.build({"hardware": "cpu", "tracing": {"directory": traces}, **args})
            serve.run(app, name=name, route_prefix=f"/{name}")
        runs = asyncio.run(run_foredraft(prompts, options.tokens))
        serve.shutdown()

    plain, speculative = (run.summary() for run in runs.values())
    speed = "output_tokens_per_second"
    print_json(
        {
            "prompts": len(prompts),
            "transformers": {speed: baseline},
            "plain": plain,
            "speculative": speculative,
            "plain_over_transformers": plain[speed] / baseline,
            "speculative_over_plain": speculative[speed] / plain[speed],
            "same_text_as_transformers": {
                name: [s.text for s in run.samples] == texts for name, run in runs.items()
            },
        }
    )


if __name__ == "__main__":
    main()
