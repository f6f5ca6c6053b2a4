"""Work out how a held-out reply would have been drafted, from one pass of a drafter over all of it.

A target accepts drafts for as long as they equal the tokens that it draws itself. While a proposal is right,
its drafts are therefore those that the drafter makes when it is fed the true tokens, as it is in training.
"""

import numpy as np
from numpy.typing import NDArray

from foredraft.cluster.policies.gate import Replay, replay
from foredraft.drafters.learning.examples import Example


def replay_example(example: Example, drafts: NDArray[np.int64]) -> Replay:
    """Replay a reply. `drafts` is [length, tokens - 1]: the proposal that would follow each but the first."""
    length, rows = drafts.shape
    no_token = np.full(length, -1)
    following = np.concatenate([example.tokens[2:], no_token])  # [rows + length - 1]
    is_right = [drafts[position] == following[position : position + rows] for position in range(length)]
    runs = np.cumprod(is_right, axis=0).sum(axis=0)  # [rows]
    # The first round follows the reply's first token. Nothing is known of what follows the last.
    first_round = max(example.prompt_rows - 1, 0)
    return replay(runs[first_round:-1].tolist(), length)
