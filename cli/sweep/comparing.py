"""Check that speculation left the greedy output as it was.

A reply may differ from plain decoding's for an innocent reason: where the target finds two tokens all but
equally likely, rounding decides between them. So the target is asked for the log-probabilities at the first
token that differs, and a small enough gap counts as a near tie.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foredraft.cli.inputs.prompts import Conversation

if TYPE_CHECKING:
    from foredraft.client import AsyncClient

# The widest gap in log-probability that is a near tie. A GPU needs the wider one because it rounds logits to
# 16 bits, and its sums depend on the shape of the batch.
_NEAR_TIE_ON_CPU = 1e-3
_NEAR_TIE_ON_GPU = 0.26
_TOP_LOGPROBS = 5


@dataclass
class Mismatches:
    """How many replies were not the same as plain decoding's, by cause."""

    near_ties: int = 0
    differences: int = 0


async def compare_outputs(
    client: "AsyncClient",
    prompts: Sequence[Conversation],
    outputs: Sequence[list[int]],
    plain_outputs: Sequence[list[int]],
    on_cpu: bool,
) -> Mismatches:
    """Count the replies that differ from plain decoding's. Both hold token ids, in the order of `prompts`."""
    widest_tie = _NEAR_TIE_ON_CPU if on_cpu else _NEAR_TIE_ON_GPU
    mismatches = Mismatches()
    for prompt, output, plain_output in zip(prompts, outputs, plain_outputs, strict=True):
        if output == plain_output:
            continue
        gap = await _logprob_gap(client, prompt, output, plain_output)
        if gap <= widest_tie:
            mismatches.near_ties += 1
        else:
            mismatches.differences += 1
    return mismatches


async def _logprob_gap(
    client: "AsyncClient", prompt: Conversation, output: list[int], plain_output: list[int]
) -> float:
    """Return how far the less likely of the two tokens at which the replies part is below the likeliest.

    The gap is infinite if one reply merely stops early, or if either token is not among the likeliest few.
    """
    position = _first_difference(output, plain_output)
    if position is None:
        return math.inf
    logprobs = await _next_token_logprobs(client, prompt, output[:position])
    logprob = logprobs.get(f"token_id:{output[position]}")
    plain_logprob = logprobs.get(f"token_id:{plain_output[position]}")
    if logprob is None or plain_logprob is None:
        return math.inf
    return max(logprobs.values()) - min(logprob, plain_logprob)


def _first_difference(output: list[int], plain_output: list[int]) -> int | None:
    for position, (token, plain_token) in enumerate(zip(output, plain_output, strict=False)):
        if token != plain_token:
            return position
    return None


async def _next_token_logprobs(
    client: "AsyncClient", prompt: Conversation, reply_so_far: list[int]
) -> dict[str, float]:
    """Return the log-probabilities of the likeliest next tokens, under keys such as `token_id:42`."""
    templated = await client.chat(prompt, max_tokens=1)  # to learn the ids that the chat template gives
    context = templated.raw["prompt_token_ids"] + reply_so_far
    continued = await client.generate(
        context, max_tokens=1, temperature=0, logprobs=_TOP_LOGPROBS, return_tokens_as_token_ids=True
    )
    (choice,) = continued.raw["choices"]
    logprobs: dict[str, float] = choice["logprobs"]["top_logprobs"][0]
    return logprobs
