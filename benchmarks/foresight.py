"""The most that a lookup could gain on code edits, if it knew beforehand which of its guesses are right.

The default pair answers the edits with a lookup and without. One set of round costs is fitted to both runs,
and prices the rounds of each, which takes the machine's drift out of their ratio. The same costs then price
the cheapest rounds that give the same replies: each proposes from the better source, and only right tokens.
That still tries only the lookup's one best match, and has the drafter read every row. Foresight would help
the drafter alone too, so that is priced as well.
"""

import argparse
import asyncio
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.drafts import ENGINE_ARGS, packed_drafter, right_guesses
from benchmarks.edits import add_edits_option, edit_prompts
from benchmarks.limits import token_ids
from foredraft.cli.output.terminal import print_json
from foredraft.cluster.config import DEFAULT_DRAFTER, DEFAULT_TARGET
from foredraft.cluster.ladder import WIDEST
from foredraft.kernels.cpu.linear import Precision
from foredraft.kernels.gpu.lookup import END_MASK, Contexts, find_matches
from foredraft.telemetry.records import Interval, Step
from tests.engines.lab import Lab, open_lab
from tests.support.models import DEFAULT_SPECULATION, Pair

TOKENS = 128
FREE_ROWS = range(4, 17)  # that a pass may multiply in the time that it reads the weights
RECORD_SECONDS = 0.1  # for the record of the last step to arrive


class Run(NamedTuple):
    """One engine's replies, and the steps that made them."""

    replies: list[list[int]]
    prefills: list[Step]
    rounds: list[Step]


class Costs:
    """The milliseconds of a step that verifies some rows, has the drafter read them, and then drafts."""

    def __init__(self, rounds: Sequence[Step]) -> None:
        rows = np.array([rows_of(step) for step in rounds])
        times = [milliseconds(step.verify) for step in rounds]
        fits = {free: np.polyfit(np.maximum(rows - free, 0), times, 1, full=True) for free in FREE_ROWS}
        self.free_rows = min(fits, key=lambda free: fits[free][1])  # by the sum of squared errors
        self.further_row, self.target_pass = fits[self.free_rows][0]

        drafting = [step for step in rounds if not step.skips_drafter]
        terms = [(1, rows_of(step), max(step.passes - 1, 0)) for step in drafting]
        fitted, *_ = np.linalg.lstsq(terms, [milliseconds(step.draft) for step in drafting])
        self.first_pass, self.first_pass_row, self.later_pass = fitted
        gaps = [Interval(step.draft.end, following.verify.start) for step, following in pairwise(rounds)]
        self.between_steps = np.median([milliseconds(gap) for gap in gaps])

    def of(self, rows: int, passes: int) -> float:
        verifying = self.target_pass + self.further_row * max(rows - self.free_rows, 0)
        drafting = self.first_pass + self.first_pass_row * rows + self.later_pass * max(passes - 1, 0)
        return verifying + drafting + self.between_steps


def rows_of(step: Step) -> int:
    return 1 + step.decoding[0].proposed


def milliseconds(interval: Interval) -> float:
    return (interval.end - interval.start) / 1e6


def answer(lab: Lab, prompts: list[list[int]], lookup: object) -> Run:
    """Send the prompts to a new engine, one at a time."""
    speculation = DEFAULT_SPECULATION | {"lookup": lookup}
    with lab.engine("colocated", speculation=speculation, dtype=None, **ENGINE_ARGS) as engine:
        steps = engine.record_steps()
        replies = []
        for index, prompt in enumerate(prompts):
            options = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "cache_salt": str(index)}
            (reply,) = engine.generate([prompt], **options)
            replies.append(reply.token_ids)
        engine.run(asyncio.sleep(RECORD_SECONDS))
    prefills = [step for step in steps if step.prefill_tokens]
    return Run(replies, prefills, rounds=[step for step in steps if step.decoding])


def right_copies(context: list[int], rest: list[int]) -> int:
    """Return how many of the tokens that follow a context its lookup would guess."""
    length = torch.tensor([len(context)], dtype=torch.int32)
    tokens = torch.tensor([context], dtype=torch.int32)
    match = find_matches(Contexts(tokens, length, length, torch.tensor([0]), length, len(context)))
    end = int(match) & END_MASK
    copies = (context + rest)[end:] if end else []
    return run_length([copy == token for copy, token in zip(copies, rest, strict=False)])


def run_length(are_right: Sequence[bool]) -> int:
    return len(list(takewhile(bool, are_right)))


def least_milliseconds(
    prompt: list[int], reply: list[int], are_right: list[bool], costs: Costs, longest_draft: int, widest: int
) -> float:
    """Return the time of the cheapest rounds that give a reply, of which the prefill gave the first token."""
    to_go = np.zeros(len(reply) + WIDEST + 1)  # from each position
    for position in reversed(range(1, len(reply))):
        drafts = min(run_length(are_right[position:]), longest_draft)
        copies = min(right_copies(prompt + reply[:position], reply[position:]), widest)
        proposals = [(length, length) for length in range(drafts + 1)]  # each with the drafter's passes
        proposals += [(length, 1) for length in range(copies + 1)]
        to_go[position] = min(
            costs.of(length + 1, passes) + to_go[position + length + 1] for length, passes in proposals
        )
    return to_go[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_edits_option(parser)
    parser.add_argument("--prompts", type=int, default=12)
    options = parser.parse_args()
    prompts = [token_ids(chat) for chat in edit_prompts(options.edits)[: options.prompts]]

    with open_lab(Pair(DEFAULT_TARGET, DEFAULT_DRAFTER), None, threads=2) as lab:
        alone = answer(lab, prompts, lookup=False)
        beside = answer(lab, prompts, lookup="auto")
    costs = Costs(alone.rounds + beside.rounds)
    prefills = alone.prefills + beside.prefills
    prefill_ms = sum(milliseconds(step.verify) + milliseconds(step.draft) for step in prefills) / 2
    alone_ms = sum(costs.of(rows_of(step), step.passes) for step in alone.rounds)
    beside_ms = sum(costs.of(rows_of(step), step.passes) for step in beside.rounds)

    drafter, _ = packed_drafter(Precision.INT8)
    longest_draft = max(step.length for step in alone.rounds)
    right_drafts = []
    foreseen_ms = 0.0
    foreseen_alone_ms = 0.0
    for prompt, reply in zip(prompts, beside.replies, strict=True):
        are_right = right_guesses(drafter, prompt, reply)
        right_drafts += are_right
        foreseen_ms += least_milliseconds(prompt, reply, are_right, costs, longest_draft, WIDEST)
        foreseen_alone_ms += least_milliseconds(prompt, reply, are_right, costs, longest_draft, widest=0)
    print_json(
        {
            "same_text": alone.replies == beside.replies,
            "right_drafts": np.mean(right_drafts).item(),
            "costs_ms": {name: float(value) for name, value in vars(costs).items()},
            "prefill_share": float(prefill_ms / (prefill_ms + beside_ms)),
            "as_run": float((prefill_ms + alone_ms) / (prefill_ms + beside_ms)),
            "with_foresight": float((prefill_ms + alone_ms) / (prefill_ms + foreseen_ms)),
            "foresight_without_lookup": float((prefill_ms + alone_ms) / (prefill_ms + foreseen_alone_ms)),
        }
    )


if __name__ == "__main__":
    main()
