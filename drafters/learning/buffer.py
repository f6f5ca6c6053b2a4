"""The examples that a learner holds: the latest that fit, in memory or else in files that it maps."""

import logging
import math
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foredraft.cluster.policies.gate import LEAST_HELD_OUT_REQUESTS
from foredraft.drafters.learning.examples import Encoded, Example

SUFFIX = ".example"

# The share of the bytes that held-out examples may take, and may take while they are too few for the gate.
_HELD_OUT_SHARE = 0.2
_HELD_OUT_SHARE_IF_FEW = 0.6

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BufferLimits:
    """How much a buffer holds, and where."""

    most_bytes: float
    most_held_out: float  # requests; few, so that they are like the latest traffic
    directory: Path | None = None


@dataclass(frozen=True)
class Contents:
    """What a buffer holds, or what those of several workers hold together."""

    requests: int  # to train on
    tokens: int  # of those
    held_out: int
    bytes: int
    can_train: bool  # every worker has something to train on


@dataclass
class _Entry:
    number: int
    tokens: int
    bytes: int
    example: Example | None  # None if it is in a file
    uses: int = 0


def store_example(directory: Path, number: int, encoded: Encoded) -> None:
    """Write an example's file, whole or not at all, where only this user can read it."""
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    partial = directory / f"{number}.partial"
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(encoded.data)
        partial.replace(example_path(directory, number))
    finally:
        partial.unlink(missing_ok=True)


def example_path(directory: Path, number: int) -> Path:
    return directory / f"{number}{SUFFIX}"


def stored_numbers(directory: Path) -> list[int]:
    """Return the numbers of the examples in a directory, in order."""
    return sorted(int(path.stem) for path in directory.glob(f"*{SUFFIX}") if path.stem.isdecimal())


def read_example(directory: Path, number: int) -> Example:
    """Return a stored example, whose features are read as they are used. Raises `OSError` or `ValueError`."""
    return Example.decode(np.memmap(example_path(directory, number), np.uint8, mode="r"))


class ExampleBuffer:
    """One worker's examples. Of a directory's files, it takes those whose numbers fall to its rank."""

    def __init__(self, limits: BufferLimits, row_width: int, rank: int = 0, workers: int = 1) -> None:
        self._directory = limits.directory
        self._most_bytes = limits.most_bytes / workers
        self._most_held_out = max(limits.most_held_out / workers, 1)
        self._least_held_out = math.ceil(LEAST_HELD_OUT_REQUESTS / workers)
        self._row_width = row_width
        self._training: deque[_Entry] = deque()
        self._held_out: deque[_Entry] = deque()
        self._training_bytes = 0
        self._held_out_bytes = 0
        self._random = np.random.default_rng()
        if self._directory is not None:
            for number in stored_numbers(self._directory):
                if number % workers == rank:
                    self._take_file(self._directory, number)

    def add(self, number: int, encoded: Encoded) -> None:
        """Keep an example, unless it is of no use. Raises `OSError` if it cannot be written."""
        example = Example.decode(encoded)
        if not self._is_usable(example):
            return
        if self._directory is not None:
            store_example(self._directory, number, encoded)
        self._admit(number, example)

    def contents(self) -> Contents:
        return Contents(
            requests=len(self._training),
            tokens=sum(entry.tokens for entry in self._training),
            held_out=len(self._held_out),
            bytes=self._training_bytes + self._held_out_bytes,
            can_train=bool(self._training),
        )

    def draw(self, tokens: int) -> list[Example]:
        """Return examples to train on, of about this many tokens in all.

        One that has been used less is likelier, so that new traffic soon counts for as much as the old.
        """
        entries = list(self._training)
        weights = 1 / (1 + np.array([entry.uses for entry in entries])) ** 2
        order = np.argsort(self._random.exponential(size=len(entries)) / weights)
        drawn: list[Example] = []
        for index in order:
            entry = entries[index]
            if drawn and entry.tokens > 2 * tokens:
                break
            entry.uses += 1
            drawn.append(self._example_of(entry))
            tokens -= entry.tokens
        return drawn

    def training(self) -> Iterator[Example]:
        """Yield the examples to train on, the oldest first."""
        return map(self._example_of, self._training)

    def held_out(self) -> Iterator[Example]:
        return map(self._example_of, self._held_out)

    def _example_of(self, entry: _Entry) -> Example:
        if entry.example is not None:
            return entry.example
        assert self._directory is not None
        return read_example(self._directory, entry.number)

    def _is_usable(self, example: Example) -> bool:
        return example.features.shape[1] == self._row_width and example.is_finite()

    def _take_file(self, directory: Path, number: int) -> None:
        try:
            example = read_example(directory, number)
        except ValueError:
            example = None
        if example is not None and self._is_usable(example):
            self._admit(number, example)
        else:
            logger.warning("Deleting %s, which is damaged.", example_path(directory, number))
            example_path(directory, number).unlink()

    def _admit(self, number: int, example: Example) -> None:
        in_memory = example if self._directory is None else None
        entry = _Entry(number, len(example.tokens), example.features.nbytes, in_memory)
        if example.is_held_out:
            self._held_out.append(entry)
            self._held_out_bytes += entry.bytes
        else:
            self._training.append(entry)
            self._training_bytes += entry.bytes

        while self._holds_too_much_out():
            self._held_out_bytes -= self._drop_oldest(self._held_out)
        while self._training_bytes + self._held_out_bytes > self._most_bytes:
            self._training_bytes -= self._drop_oldest(self._training)

    def _holds_too_much_out(self) -> bool:
        requests = len(self._held_out)
        share = _HELD_OUT_SHARE if requests > self._least_held_out else _HELD_OUT_SHARE_IF_FEW
        return requests > self._most_held_out or self._held_out_bytes > share * self._most_bytes

    def _drop_oldest(self, entries: deque[_Entry]) -> int:
        """Return the bytes that this frees."""
        entry = entries.popleft()
        if self._directory is not None:
            example_path(self._directory, entry.number).unlink(missing_ok=True)
        return entry.bytes
