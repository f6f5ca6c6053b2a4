"""The default pair against other servers of the same target, such as llama.cpp at several settings."""

import argparse
from pathlib import Path

from benchmarks.limits import machine_limits
from benchmarks.turns import Entrant, mixed_prompts, served, take_turns
from foredraft.cli.output.terminal import print_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    parser.add_argument(
        "--peer", action="append", required=True, metavar="URL", help="repeat for each setting"
    )
    parser.add_argument("--crowd-peer", action="append", metavar="URL", help="others for concurrency 8")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--alone", type=int, default=6, help="prompts at concurrency 1")
    options = parser.parse_args()
    prompts, report = mixed_prompts(options.files), {"limits": machine_limits()}
    levels = {
        1: (options.peer, [[prompt] for prompt in prompts[: options.alone]]),
        8: (options.crowd_peer or options.peer, [prompts[:8]] * 2),
    }
    with served({"llm": {"hardware": "cpu"}}) as run:
        for concurrency, (urls, turns) in levels.items():
            entrants = {"foredraft": Entrant(f"{run.url}/llm", run.process.pid)} | {
                url: Entrant(url) for url in urls
            }
            results = take_turns(entrants, turns, concurrency, options.tokens)
            best = max(results[url]["tokens_per_second"] for url in urls)
            report[f"concurrency_{concurrency}"] = results | {
                "ratio": results["foredraft"]["tokens_per_second"] / best
            }
    print_json(report)


if __name__ == "__main__":
    main()
