"""What sending features in 8 bits costs in acceptance, on the trained test checkpoints."""

import random
from typing import Any

from foredraft.cli.output.terminal import print_json
from tests.engines.lab import open_lab
from tests.support import language
from tests.support.models import TRAINED

PROMPTS, TOKENS = 192, 96


def main() -> None:
    rng, results = random.Random(0), []
    prompts = [language.sample("ABC", rng.randint(8, 60), rng) for _ in range(PROMPTS)]
    with open_lab(None, None) as lab:
        for method in ("mtp", "eagle3", "dflash", "dspark"):
            options = {"pair": TRAINED[method], "speculation": {"method": method}}
            row: dict[str, Any] = {"method": method}
            for name, eight_bit in (("float32", False), ("eight_bit", True)):
                target = lab.engine("disaggregated", drafter={"eight_bit_features": eight_bit}, **options)
                with target as engine, lab.drafter(**options) as drafter:
                    engine.use(drafter)
                    counts = [
                        r.acceptance for r in engine.generate(prompts, max_tokens=TOKENS, temperature=0)
                    ]
                row[name] = 1 + sum(c.accepted for c in counts) / sum(c.rounds for c in counts)
            results.append(row | {"change": row["eight_bit"] / row["float32"] - 1})
    print_json(results)


if __name__ == "__main__":
    main()
