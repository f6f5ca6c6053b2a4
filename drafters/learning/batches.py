"""Pack examples into one sequence, aligned as EAGLE-3 reads them.

A row pairs the target's hidden states at one position with the token after it. From those the drafter guesses
the token after that, which the target chose from its last hidden state at the row's own token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foredraft.drafters.checkpoints.blank import TRAINED_LENGTH
from foredraft.drafters.learning.examples import Example


class TrainingBatch(NamedTuple):
    """The arguments of the model's `forward`, by their names there."""

    hidden_states: Tensor  # [1, rows, layers * width]
    verifier_last_hidden_states: Tensor  # [1, rows, width]
    input_ids: Tensor  # [1, rows]
    position_ids: Tensor  # [1, rows]
    document_ids: Tensor  # [1, rows]
    loss_mask: Tensor  # [1, rows]: the rows whose token is of the reply


def pack(examples: Sequence[Example], width: int, device: torch.device, dtype: torch.dtype) -> TrainingBatch:
    """Return a batch with a row for each token of these examples but their first."""

    def joined(parts: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts))[None].to(device)

    rows = [np.arange(1, len(example.tokens)) for example in examples]
    # The later steps of one example's last rows reach into the first rows of the next, so those never count.
    first_counted = [max(example.prompt_rows, TRAINED_LENGTH) for example in examples]
    layers = joined([example.features[:-1, :-width] for example in examples])
    last = joined([example.features[1:, -width:] for example in examples])
    return TrainingBatch(
        hidden_states=layers.view(torch.bfloat16).to(dtype),
        verifier_last_hidden_states=last.view(torch.bfloat16).to(dtype),
        input_ids=joined([example.tokens[1:] for example in examples]),
        position_ids=joined([own + example.start for own, example in zip(rows, examples, strict=True)]),
        document_ids=joined([np.full_like(own, index) for index, own in enumerate(rows)]),
        loss_mask=joined([own >= first for own, first in zip(rows, first_counted, strict=True)]),
    )
