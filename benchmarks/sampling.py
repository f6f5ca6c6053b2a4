"""What it costs a target to sample the features of every request, against those of none.

One engine answers the same prompts twice in each turn, once opting out. The examples go all the way into the
trainer's buffer, on the same cores, and the trainer trains on none of them.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.learning import DRAFTING, answer
from benchmarks.spread import ratio
from benchmarks.turns import mixed_prompts, parser_with_prompt_files, served, turn_order
from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.output.terminal import err, print_json
from tests.support.models import SMALL_DRAFTER

TOKENS = 64
TURNS = {1: 40, 8: 16, 32: 8}  # by concurrency
LEARNING = {"directory": "drafters", "tokens_per_second": 1e9, "epochs": 1e-9, "interval_s": 1e9}
_SHIPPING_SECONDS = 1.2  # so that the last examples of a turn are not shipped in the next


def seconds_to_answer(http: httpx.Client, prompts: Sequence[Conversation], learns: bool) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        for _ in range(2):  # the first replies' examples are shipped while the second are generated
            list(pool.map(lambda prompt: answer(http, "learning", prompt, learns, TOKENS), prompts))
    seconds = time.perf_counter() - began
    time.sleep(_SHIPPING_SECONDS)
    return seconds


def main() -> None:
    parser = parser_with_prompt_files(__doc__)
    parser.add_argument("--drafter", help="an EAGLE-3 drafter for the target; default: none, so plain steps")
    options = parser.parse_args()
    prompts = mixed_prompts(options.files)
    arguments = {
        "model": SMALL_DRAFTER,
        "speculation": DRAFTING | {"model": options.drafter},
        "target": {"engine_args": {"enable_prefix_caching": False}},
        "learning": LEARNING | {"buffer_megabytes": 200},
    }
    results = {}
    with served({"learning": arguments}) as run, httpx.Client(base_url=run.url, timeout=600) as http:
        time.sleep(30)  # for the trainer to load
        seconds_to_answer(http, prompts[:8], learns=True)
        for concurrency, turns in TURNS.items():
            seconds: dict[str, list[float]] = {"sampled": [], "not sampled": []}
            for turn in range(turns):
                batch = [prompts[(turn * concurrency + index) % len(prompts)] for index in range(concurrency)]
                for name in turn_order(list(seconds), turn):
                    seconds[name].append(seconds_to_answer(http, batch, learns=name == "sampled"))
            results[f"throughput_at_{concurrency}"] = ratio(seconds["sampled"], seconds["not sampled"])
            err.print(f"{results}", soft_wrap=True)
        results["target"] = http.get("/learning/foredraft/status").json()["targets"][0]["learning"]
    print_json(results)


if __name__ == "__main__":
    main()
