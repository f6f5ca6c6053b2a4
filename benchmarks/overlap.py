"""The default pair, disaggregated with one core each, with `drafter.overlap` and without."""

import argparse
import os
from pathlib import Path

import httpx
import psutil

from benchmarks.turns import Entrant, mixed_prompts, served, take_turns
from foredraft.cli.output.terminal import print_json
from tests.support.serving import wait_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=128)
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    pool = {"env": {"OMP_NUM_THREADS": "1"}}
    target = pool | {"engine_args": {"kv_cache_memory_bytes": "512M"}}
    apps = {
        name: {
            "hardware": "cpu",
            "placement": "disaggregated",
            "target": target,
            "drafter": pool | {"overlap": on},
        }
        for name, on in (("in_turn", False), ("overlap", True))
    }
    with served(apps) as run:

        def status(app: str) -> dict:
            return httpx.get(f"{run.url}/{app}/foredraft/status").json()

        for app in apps:
            wait_for(lambda app=app: status(app)["targets"][0].get("drafter"), 300, pause=1)
            for kind, core in zip(("targets", "drafters"), cores, strict=False):
                replica = psutil.Process(status(app)[kind][0]["pid"])
                for process in replica.children(recursive=True) if kind == "targets" else [replica]:
                    for thread in process.threads():
                        os.sched_setaffinity(thread.id, {core})
        turns = [[prompt] for prompt in mixed_prompts(options.files)[: options.prompts]]
        results = take_turns({app: Entrant(f"{run.url}/{app}") for app in apps}, turns, 1, options.tokens)
        counts = status("overlap")["drafters"][0]["overlap"]
    before, after = (results[app] for app in apps)
    print_json(
        results
        | {
            "hit_rate": counts["hits"] / (counts["hits"] + counts["misses"]),
            "last_fan_out": counts["fan_out"],
            "ratio": after["tokens_per_second"] / before["tokens_per_second"],
            "ratio_after_the_first_token": before["tpot_ms"] / after["tpot_ms"],
        }
    )


if __name__ == "__main__":
    main()
