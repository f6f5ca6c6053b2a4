"""What the cluster costs: Foredraft's gateway, with every round traced, against bare `vllm serve`.

Both have the same engine settings. Decoding is plain and the model is small, which gives the cluster the most
rounds to pay for. A third rival is bare vLLM beside the idle cluster, which shows how much of the cost is
there before any request arrives.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator

import httpx

from benchmarks.spread import ratio
from benchmarks.turns import (
    Rival,
    mixed_prompts,
    parser_with_prompt_files,
    scores_as_json,
    served,
    take_turns,
)
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS
from foredraft.engine.launch.options import CPU_DEFAULTS
from foredraft.engine.plugins import cpu_environment
from tests.support.serving import BIN, free_port, wait_for

MODEL = DEFAULT_DRAFTER
ENGINE_ARGS = CPU_DEFAULTS | {"kv_cache_memory_bytes": "1G"}
APP = {"model": MODEL, "hardware": "cpu", "speculation": "none", "target": {"engine_args": ENGINE_ARGS}}
PROMPTS_BY_CONCURRENCY = {1: 3, 8: 8}  # how many are sent in each turn
TOKENS = 128
WARM_UP_TOKENS = 16


def vllm_flag(key, value) -> str:
    """Return the flag of `vllm serve` that sets an engine argument."""
    name = key.replace("_", "-")
    if value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    return f"--{name}={value}"


@contextlib.contextmanager
def bare_vllm(port: int) -> Iterator[subprocess.Popen]:
    """Start `vllm serve` on Foredraft's CPU platform. It is not ready yet when this returns."""
    command = [BIN / "vllm", "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    command += [vllm_flag(key, value) for key, value in ENGINE_ARGS.items()]
    command.append(f"--revision={DEFAULT_REVISIONS[MODEL]}")
    cores = len(os.sched_getaffinity(0))
    env = os.environ | cpu_environment(cores) | {"VLLM_LOGGING_LEVEL": "WARNING"}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def compare(rivals, prompts, concurrency: int, turns: int) -> dict:
    """Return each rival's score at one concurrency, and the throughputs as shares of bare vLLM's."""
    take_turns(rivals, [prompts], concurrency, WARM_UP_TOKENS)  # the first use of each shape is slow in both
    scores = take_turns(rivals, [prompts] * turns, concurrency, TOKENS)
    bare = scores["bare"].seconds
    return {
        **scores_as_json(scores),
        "ratio": ratio(scores["foredraft"].seconds, bare),
        "left_by_idle_ray": ratio(scores["bare_beside_idle_ray"].seconds, bare),
    }


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--turns", type=int, default=4)
    options = parser.parse_args()
    prompts = mixed_prompts(options.files)

    port = free_port()
    bare_url = f"http://127.0.0.1:{port}"
    report = {}
    with bare_vllm(port) as bare, served({"llm": APP}) as cluster:
        wait_for(lambda: is_up(bare_url), 300, "vllm serve", pause=1)
        rivals = {
            "foredraft": Rival(f"{cluster.url}/llm", cluster.process.pid),
            "bare": Rival(bare_url, bare.pid),
            "bare_beside_idle_ray": Rival(bare_url, bare.pid, beside_pid=cluster.process.pid),
        }
        for concurrency, count in PROMPTS_BY_CONCURRENCY.items():
            report[f"concurrency_{concurrency}"] = compare(
                rivals, prompts[:count], concurrency, options.turns
            )
    print_json(report)


if __name__ == "__main__":
    main()
