"""What sending features in 8 bits costs in mean accepted length, on the trained test checkpoints."""

import random

from foredraft.cli.output.terminal import print_json
from tests.engines.lab import Lab, open_lab
from tests.support import language
from tests.support.models import TRAINED

METHODS = ("mtp", "eagle3", "dflash", "dspark")
PROMPTS = 192
TOKENS = 96


def mean_accepted_length(lab: Lab, method: str, prompts: list[str], eight_bit: bool) -> float:
    """Decode the prompts greedily with a remote drafter. The target's own token counts."""
    options = {"pair": TRAINED[method], "speculation": {"method": method}}
    target = lab.engine("disaggregated", drafter={"eight_bit_features": eight_bit}, **options)
    with target as engine, lab.drafter(**options) as drafter:
        engine.use(drafter)
        replies = engine.generate(prompts, max_tokens=TOKENS, temperature=0)
    accepted: int = sum(reply.acceptance.accepted for reply in replies)
    rounds: int = sum(reply.acceptance.rounds for reply in replies)
    return 1 + accepted / rounds


def main() -> None:
    rng = random.Random(0)
    prompts = [language.sample("ABC", rng.randint(8, 60), rng) for _ in range(PROMPTS)]
    results = []
    with open_lab(None, None) as lab:
        for method in METHODS:
            float32 = mean_accepted_length(lab, method, prompts, eight_bit=False)
            eight_bit = mean_accepted_length(lab, method, prompts, eight_bit=True)
            change = eight_bit / float32 - 1
            results.append({"method": method, "float32": float32, "eight_bit": eight_bit, "change": change})
    print_json(results)


if __name__ == "__main__":
    main()
