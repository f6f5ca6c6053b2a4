"""The `learning` section, which has an EAGLE-3 drafter trained on the application's own traffic."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from foredraft.cluster.config.pools import HardwareName, Pool
from foredraft.cluster.config.section import Section


class TrainerResources(Section):
    """The `learning.trainer` section: what the training runs on."""

    hardware: HardwareName | None = None  # None means that of the first target pool
    gpus: float = Field(default=1, ge=0.01, le=1)  # for each worker: one GPU, or a fraction of one
    cpus: PositiveInt | None = None  # the cores that Ray reserves for each worker
    workers: PositiveInt = 1  # more than one train together through Ray Train, on one node

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.workers > 1 and self.gpus < 1:
            raise ValueError(
                f"{self.workers} workers need a whole GPU each; remove `gpus`, or use one worker"
            )
        return self


class TrainerPool(Pool):
    """The one Trainer replica, as placement sees it. No config has such a section."""

    workers: PositiveInt = 1
    gpus: float = 1  # of all the workers together, as `cpus` are

    @property
    def ranks(self) -> int:
        return self.workers


class Learning(Section):
    """The `learning` section. An application learns only if its config has one."""

    directory: Path  # of the versions, on Ray's head node
    trainer: TrainerResources = TrainerResources()
    # The tokens that a drafter which starts from nothing can propose. None chooses by the target's size.
    draft_vocab_size: int | None = Field(default=None, ge=16)

    # What each target samples
    tokens_per_second: NonNegativeFloat = 2000
    request_tokens: int = Field(default=2048, ge=16, le=4096)  # the most that is taken of one request

    # What the trainer keeps
    buffer_megabytes: PositiveFloat = 4000
    buffer_directory: Path | None = None  # on the trainer's node; without one, the buffer is in memory

    # How it trains, and what is promoted
    epochs: PositiveFloat = 4  # how often it may train on each token, on average
    interval_s: PositiveFloat = 120  # between two candidates
    min_gain: NonNegativeFloat = 0.01  # in mean accepted length, as a share of that of the drafter in use
    keep: int = Field(default=5, ge=2)  # versions in the directory

    @field_validator("directory", "buffer_directory", mode="before")
    @classmethod
    def _refuse_an_empty_path(cls, value: object) -> object:
        if isinstance(value, str) and not value.strip():
            raise ValueError("expected a folder, such as drafters/")
        return value
