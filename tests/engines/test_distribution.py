"""Sampled output keeps the target's distribution, at every position."""

import pytest
import torch
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.engine

PROMPT = [3, 1, 4, 1, 5]
SAMPLES = 1200
POSITIONS = 6
BINS = 8
SIGNIFICANCE = 1e-4


def p_values(tiny, samples):
    """A chi-square test for each position, against transformers.

    Each sample has its own prefix, and so its own distribution. With the tokens sorted from likeliest down,
    a point drawn evenly from the sampled token's share of the cumulative probability is uniform on [0, 1)
    when the token follows that distribution.
    """
    tokens = torch.tensor(samples)
    model = AutoModelForCausalLM.from_pretrained(tiny.target, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor([PROMPT] * len(tokens)), tokens], 1)).logits
    probabilities = logits[:, len(PROMPT) - 1 : -1].softmax(-1)
    own = probabilities.gather(-1, tokens[..., None])
    jitter = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0))
    points = (probabilities * (probabilities > own)).sum(-1) + own[..., 0] * jitter
    counts = torch.stack([column.histc(BINS, 0, 1) for column in points.T])
    statistic = ((counts - len(tokens) / BINS) ** 2 / (len(tokens) / BINS)).sum(1)
    return torch.special.gammaincc(torch.tensor((BINS - 1) / 2), statistic / 2).tolist()


def draw(engine):
    options = {"max_tokens": POSITIONS, "temperature": 1.0, "n": 100}
    samples = [row for seed in range(0, SAMPLES, 100) for row in engine.sample(PROMPT, seed=seed, **options)]
    status = engine.hosted.status()
    assert 0.1 < status.accepted / status.proposed < 0.9  # both branches of the verifier ran
    return samples


@pytest.mark.parametrize("placement", ["colocated", "disaggregated"])
def test_every_position_follows_the_target(lab, drafter, tiny, placement):
    with lab.engine(placement, max_num_batched_tokens=256) as engine:
        if placement == "disaggregated":
            engine.use(drafter)
        assert min(p_values(tiny, draw(engine))) > SIGNIFICANCE


def test_the_test_catches_a_sampler_that_may_redraw_a_rejected_draft(lab, drafter, tiny):
    with lab.engine(
        "disaggregated", max_num_batched_tokens=256, worker_cls="tests.engines.wrong.WrongWorker"
    ) as engine:
        engine.use(drafter)
        first, *later = p_values(tiny, draw(engine))
    assert first > SIGNIFICANCE  # the first token is never drafted, so testing it alone would miss the fault
    assert sum(p < SIGNIFICANCE for p in later) >= 2
