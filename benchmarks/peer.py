"""The default pair against other servers of the same target, such as llama.cpp at several settings.

The peers must be running already. Foredraft is paused during their turns, and is compared with the fastest.
"""

from benchmarks.limits import machine_limits
from benchmarks.turns import (
    Rival,
    mixed_prompts,
    parser_with_prompt_files,
    scores_as_json,
    served,
    take_turns,
)
from foredraft.cli.output.terminal import print_json

CROWD = 8  # requests at once
CROWD_TURNS = 2


def compare(foredraft: Rival, peer_urls, turns, concurrency: int, tokens: int) -> dict:
    """Return each server's score at one concurrency, and Foredraft's throughput over the best peer's."""
    rivals = {"foredraft": foredraft}
    for url in peer_urls:
        rivals[url] = Rival(url)
    scores = take_turns(rivals, turns, concurrency, tokens)
    best_peer = max(scores[url].tokens_per_second for url in peer_urls)
    return {**scores_as_json(scores), "ratio": scores["foredraft"].tokens_per_second / best_peer}


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument(
        "--peer", action="append", required=True, metavar="URL", help="repeat for each setting"
    )
    parser.add_argument("--crowd-peer", action="append", metavar="URL", help="others for concurrency 8")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--alone", type=int, default=6, help="prompts at concurrency 1")
    options = parser.parse_args()
    prompts = mixed_prompts(options.files)
    lone_turns = [[prompt] for prompt in prompts[: options.alone]]
    crowd_turns = [prompts[:CROWD]] * CROWD_TURNS
    crowd_peers = options.crowd_peer or options.peer

    report = {"limits": machine_limits()}
    with served({"llm": {"hardware": "cpu"}}) as cluster:
        foredraft = Rival(f"{cluster.url}/llm", cluster.process.pid)
        report["concurrency_1"] = compare(
            foredraft, options.peer, lone_turns, concurrency=1, tokens=options.tokens
        )
        report[f"concurrency_{CROWD}"] = compare(
            foredraft, crowd_peers, crowd_turns, concurrency=CROWD, tokens=options.tokens
        )
    print_json(report)


if __name__ == "__main__":
    main()
