"""Figures that others have published for AMD Instinct GPUs. None of them was measured with Foredraft.

- `instinct-sweeps.csv` has 42 sweeps of the proposal length. Their concurrency was not published. The column
  `gpus` is the tensor-parallel size of the commands that were published with them.
- `instinct-concurrency.csv` has two models' throughput at five concurrencies, with and without EAGLE-3.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from foredraft.cli.inputs.files import reading
from foredraft.cli.inputs.tables import read_rows

SWEEPS = Path(__file__).with_name("instinct-sweeps.csv")
SWEEPS_CREDIT = (
    '"Exploring Speculative Decoding in vLLM on AMD GPUs" (AMD and Embedded LLM, vLLM blog, August 2026)'
)
CURVES_CREDIT = (
    '"Accelerating Large-Scale LLM Inference on AMD Instinct MI350X/MI355X with Eagle3 and AMD Quark" '
    "(AMD, ROCm blog, June 2026)"
)
CURVE_PROMPT_TOKENS = 1000
CURVE_OUTPUT_TOKENS = 1000

_CURVES = Path(__file__).with_name("instinct-concurrency.csv")
_CURVE_COLUMNS = ("model", "method", "gpu", "gpus", "concurrency", "baseline_tok_s_per_gpu", "tok_s_per_gpu")


@dataclass(frozen=True)
class PublishedCurve:
    """The output tokens a second of one replica, by concurrency."""

    model: str
    method: str
    gpu: str
    gpus: int
    plain: dict[int, float]
    drafting: dict[int, float]


def published_curves() -> list[PublishedCurve]:
    """Return the curve of each model in `instinct-concurrency.csv`."""
    by_model = defaultdict(list)
    with reading(_CURVES) as text:
        for row in read_rows(text, dict.fromkeys(_CURVE_COLUMNS, ()), _CURVE_COLUMNS):
            by_model[row.text("model")].append(row)
    curves = []
    for model, rows in by_model.items():
        first = rows[0]
        gpus = first.integer("gpus")
        plain = {row.integer("concurrency"): gpus * row.number("baseline_tok_s_per_gpu") for row in rows}
        drafting = {row.integer("concurrency"): gpus * row.number("tok_s_per_gpu") for row in rows}
        curves.append(PublishedCurve(model, first.text("method"), first.text("gpu"), gpus, plain, drafting))
    return curves
