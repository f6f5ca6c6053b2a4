"""The default pair with `speculation.lookup` and without, on code edits and on the files' own prompts."""

from benchmarks.edits import add_edits_option, edit_prompts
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

SMALL_CACHE = {"engine_args": {"kv_cache_memory_bytes": "512M"}}  # so that both fit in memory
APPS = {
    "lookup": {"hardware": "cpu", "target": SMALL_CACHE},
    "drafter_alone": {"hardware": "cpu", "target": SMALL_CACHE, "speculation": {"lookup": False}},
}


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    add_edits_option(parser)
    parser.add_argument("--prompts", type=int, default=12, help="of each kind")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    kinds = {"mixed": mixed_prompts(options.files), "edits": edit_prompts(options.edits)}

    report = {}
    with served(APPS) as cluster:
        rivals = {app: Rival(f"{cluster.url}/{app}") for app in APPS}
        for kind, prompts in kinds.items():
            turns = [[prompt] for prompt in prompts[: options.prompts]]
            scores = take_turns(rivals, turns, concurrency=1, tokens=options.tokens)
            gain = ratio(scores["lookup"].seconds, scores["drafter_alone"].seconds)
            report[kind] = {**scores_as_json(scores), "ratio": gain}
    print_json(report)


if __name__ == "__main__":
    main()
