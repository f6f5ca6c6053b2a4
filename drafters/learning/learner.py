"""What is asked of a learner, which holds examples and a drafter in training, on one device or on several."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from foredraft.cluster.policies.gate import Replay
from foredraft.drafters.learning.buffer import Contents
from foredraft.drafters.learning.examples import Encoded


class NotANumberError(Exception):
    """Training has diverged. The learner's weights are of no use until it starts from others."""


@dataclass(frozen=True)
class CheckpointFiles:
    """The contents of a whole checkpoint."""

    config: bytes  # config.json
    weights: bytes  # model.safetensors


@dataclass(frozen=True)
class Trained:
    """What some steps of training came to."""

    steps: int
    tokens: int
    loss: float  # their mean


class Learner(Protocol):
    """A drafter in training. Weights are the bytes of a safetensors file, and None stands for version 0."""

    def add(self, examples: Sequence[tuple[int, Encoded]]) -> None:
        """Keep these encoded examples, each of which has a number that is higher than all before it."""

    def contents(self) -> Contents: ...

    def start_from(self, weights: bytes | None) -> None:
        """Go on from these weights, and forget the present ones."""

    def choose_vocabulary(self) -> None:
        """Have the drafter propose the tokens that are commonest in the examples, if it is free to."""

    def train(self, steps: int) -> Trained:
        """Take some steps. Raises `NotANumberError`."""

    def checkpoint(self) -> CheckpointFiles:
        """Return the drafter as it would be served now."""

    def convert(self, offered: CheckpointFiles) -> CheckpointFiles:
        """Return another checkpoint as a version of this drafter. Raises `ValueError` if it cannot be one."""

    def replay(self, weights: bytes | None) -> list[Replay]:
        """Return how a drafter would have fared on each held-out example, always in the same order."""

    def save_state(self, file: Path) -> None:
        """Write all that `load_state` needs to go on from here, whole or not at all."""

    def load_state(self, file: Path) -> None: ...
