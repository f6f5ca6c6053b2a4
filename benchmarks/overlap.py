"""The default pair, disaggregated, with `drafter.overlap` and without.

The target and the drafter are pinned to one core each, so that each can work while the other does.
"""

import os
from functools import partial

import httpx
import psutil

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
from foredraft.cluster.status import Status, TargetStatus
from tests.support.serving import wait_for


def application(overlap: bool) -> dict:
    one_thread = {"OMP_NUM_THREADS": "1"}
    return {
        "hardware": "cpu",
        "placement": "disaggregated",
        "target": {"env": one_thread, "engine_args": {"kv_cache_memory_bytes": "512M"}},
        "drafter": {"env": one_thread, "overlap": overlap},
    }


def fetch_status(url: str) -> Status:
    return Status.model_validate(httpx.get(f"{url}/foredraft/status").json())


def has_drafter(url: str) -> bool:
    (target,) = fetch_status(url).targets
    return isinstance(target, TargetStatus) and target.drafter is not None


def pin(process: psutil.Process, core: int) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, {core})


def give_each_a_core(url: str) -> None:
    """Pin an application's target to the first core, and its drafter to the second."""
    target_core, drafter_core, *_ = sorted(os.sched_getaffinity(0))
    status = fetch_status(url)
    # A target's engine runs in its replica's child processes, and a drafter's model in the replica itself.
    for process in psutil.Process(status.targets[0].pid).children(recursive=True):
        pin(process, target_core)
    pin(psutil.Process(status.drafters[0].pid), drafter_core)


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    turns = [[prompt] for prompt in mixed_prompts(options.files)[: options.prompts]]

    apps = {"in_turn": application(overlap=False), "overlap": application(overlap=True)}
    with served(apps) as cluster:
        rivals = {app: Rival(f"{cluster.url}/{app}") for app in apps}
        for rival in rivals.values():
            wait_for(partial(has_drafter, rival.url), 300, pause=1)
            give_each_a_core(rival.url)
        scores = take_turns(rivals, turns, concurrency=1, tokens=options.tokens)
        counts = fetch_status(rivals["overlap"].url).drafters[0].overlap

    print_json(
        {
            **scores_as_json(scores),
            "hit_rate": counts.hits / (counts.hits + counts.misses),
            "last_fan_out": counts.fan_out,
            "ratio": ratio(scores["overlap"].seconds, scores["in_turn"].seconds),
            "ratio_after_the_first_token": scores["in_turn"].tpot_ms / scores["overlap"].tpot_ms,
        }
    )


if __name__ == "__main__":
    main()
