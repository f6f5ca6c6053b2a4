"""The default pair against other servers of the same target, such as llama.cpp at its best settings.

There are two kinds of prompt, the files' own and code edits, and each is sent by one client and by eight. The
peers must be running already. Foredraft is paused during their turns, and is compared with the fastest.
"""

from benchmarks.edits import add_edits_option, edit_prompts
from benchmarks.limits import Limits, machine_limits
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

CROWD = 8  # requests at once


def compare(foredraft: Rival, peer_urls, turns, tokens: int, limits: Limits) -> dict:
    """Return each server's score on these turns, and our speed over the best peer's and the limit's."""
    concurrency = len(turns[0])
    rivals = {"foredraft": foredraft} | {url: Rival(url) for url in peer_urls}
    scores = take_turns(rivals, turns, concurrency, tokens)
    ours = scores["foredraft"]
    best_peer = max((scores[url] for url in peer_urls), key=lambda score: score.tokens_per_second)
    prompts = [prompt for turn in turns for prompt in turn]
    limit = limits.tokens_per_second(prompts, tokens, concurrency, ours.mean_accepted_length or 1)
    return {
        **scores_as_json(scores),
        "ratio": ratio(ours.seconds, best_peer.seconds),
        "limit_tokens_per_second": limit,
        "share_of_limit": ours.tokens_per_second / limit,
    }


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    add_edits_option(parser)
    parser.add_argument("--peer", action="append", required=True, metavar="URL", help="one for each setting")
    parser.add_argument("--edit-peer", action="append", metavar="URL", help="others for the edits")
    parser.add_argument("--crowd-peer", action="append", metavar="URL", help="others for eight clients")
    parser.add_argument("--crowd-edit-peer", action="append", metavar="URL", help="others for their edits")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--alone", type=int, default=12, help="prompts of each kind from one client")
    parser.add_argument("--crowds", type=int, default=2, help="turns of eight prompts of each kind")
    options = parser.parse_args()
    crowd_peers = options.crowd_peer or options.peer
    kinds = {
        "mixed": (mixed_prompts(options.files), options.peer, crowd_peers),
        "edits": (
            edit_prompts(options.edits),
            options.edit_peer or options.peer,
            options.crowd_edit_peer or crowd_peers,
        ),
    }

    limits = machine_limits()
    report = {"limits": limits.as_json()}
    with served({"llm": {"hardware": "cpu"}}) as cluster:
        foredraft = Rival(f"{cluster.url}/llm", cluster.process.pid)
        for kind, (prompts, peers, _) in kinds.items():
            turns = [[prompt] for prompt in prompts[: options.alone]]
            report[f"{kind}_at_1"] = compare(foredraft, peers, turns, options.tokens, limits)
        for kind, (prompts, _, peers) in kinds.items():
            repeated = prompts * CROWD * options.crowds  # in case they are few
            turns = [repeated[turn * CROWD : (turn + 1) * CROWD] for turn in range(options.crowds)]
            report[f"{kind}_at_{CROWD}"] = compare(foredraft, peers, turns, options.tokens, limits)
    print_json(report)


if __name__ == "__main__":
    main()
