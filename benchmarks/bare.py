"""Through the gateway with every round traced, against bare `vllm serve` with the same engine settings.

Decoding is plain and the model is small, which gives the cluster the most rounds to pay for.
"""

import argparse
import contextlib
import os
import subprocess
from pathlib import Path

import httpx

from benchmarks.turns import Entrant, mixed_prompts, served, take_turns
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_REVISIONS
from foredraft.engine.launch.options import CPU_DEFAULTS
from foredraft.engine.plugins import cpu_environment
from tests.support.serving import BIN, free_port, wait_for

ENGINE = CPU_DEFAULTS | {"kv_cache_memory_bytes": "1G"}


def is_up(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument("--turns", type=int, default=8)
    options, port = parser.parse_args(), free_port()
    prompts, url = mixed_prompts(options.files)[:8], f"http://127.0.0.1:{port}"
    flags = [
        {True: f"--{name}", False: f"--no-{name}"}[value] if isinstance(value, bool) else f"--{name}={value}"
        for name, value in ((key.replace("_", "-"), value) for key, value in ENGINE.items())
    ]
    flags.append(f"--revision={DEFAULT_REVISIONS[DEFAULT_DRAFTER]}")
    command = [BIN / "vllm", "serve", DEFAULT_DRAFTER, "--host=127.0.0.1", f"--port={port}", *flags]
    env = os.environ | cpu_environment(len(os.sched_getaffinity(0))) | {"VLLM_LOGGING_LEVEL": "WARNING"}
    app = {
        "model": DEFAULT_DRAFTER,
        "hardware": "cpu",
        "speculation": "none",
        "target": {"engine_args": ENGINE},
    }
    report = {}
    with (
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as bare,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(bare.terminate)
        run = stack.enter_context(served({"llm": app}))
        wait_for(lambda: is_up(url), 300, "vllm serve", pause=1)
        entrants = {
            "foredraft": Entrant(f"{run.url}/llm", run.process.pid),
            "bare": Entrant(url, bare.pid),
            "bare_beside_idle_ray": Entrant(url, bare.pid, beside=run.process.pid),
        }
        for concurrency, turn in ((1, prompts[:3]), (8, prompts)):
            take_turns(entrants, [turn], concurrency, 16)  # the first use of each shape is slow in both
            results = take_turns(entrants, [turn] * options.turns, concurrency, 128)
            ours, theirs, slowed = (results[name]["tokens_per_second"] for name in entrants)
            report[f"concurrency_{concurrency}"] = results | {
                "ratio": ours / theirs,
                "left_by_idle_ray": slowed / theirs,
            }
    print_json(report)


if __name__ == "__main__":
    main()
