"""A sweep's results on disk, so that an interrupted sweep goes on where it stopped.

Each result is one line of JSON in `measurements.jsonl`. Users keep these files from release to release, so
`Result` may gain only fields with defaults, and the way a fingerprint is calculated must not change.
"""

import hashlib
import json
from pathlib import Path

import msgspec

from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.prompts import Conversation
from foredraft.cli.sweep.settings import Setting
from foredraft.cli.sweep.uncertainty import Block
from foredraft.cluster.config import Config

_FINGERPRINT_DIGITS = 16


class Result(msgspec.Struct):
    """What one setting achieved on one workload at one concurrency."""

    setting: Setting
    workload: str
    concurrency: int
    fingerprint: str  # of all else that decides the result
    hardware: str
    tokens_per_second: float
    ttft_ms: float  # the median over the replies
    tpot_ms: float  # the median over the replies
    histogram: list[int]  # `histogram[n]` rounds accepted exactly n drafts
    proposed: int
    outputs: list[list[int]]  # the token ids of each reply
    near_ties: int = 0  # replies that left plain decoding's where the target all but tied
    differences: int = 0  # replies that left it anywhere else
    broken: bool = False  # the target found the drafter broken, and so mostly decoded without it
    version: int = 1
    may_use_bfloat16: bool | msgspec.UnsetType = msgspec.UNSET  # on a CPU, which the first release never did
    # Earlier releases stored none of the rest.
    blocks: list[Block] | msgspec.UnsetType = msgspec.UNSET
    gpus: int | msgspec.UnsetType = msgspec.UNSET  # of one target replica; 0 on a CPU
    placement: str | msgspec.UnsetType = msgspec.UNSET
    prompt_tokens: float | msgspec.UnsetType = msgspec.UNSET  # the mean over the requests, as is the next
    output_tokens: float | msgspec.UnsetType = msgspec.UNSET

    @property
    def accepted(self) -> int:
        """The number of accepted drafts."""
        return sum(accepted * rounds for accepted, rounds in enumerate(self.histogram))

    @property
    def acceptance_rate(self) -> float:
        """The share of the proposed drafts that were accepted."""
        return self.accepted / max(self.proposed, 1)

    @property
    def mean_accepted_length(self) -> float:
        """The tokens that a round committed on average, the target's own included."""
        rounds = max(sum(self.histogram), 1)
        return 1 + self.accepted / rounds

    @property
    def per_position(self) -> list[float]:
        """For each position of a proposal, the share of rounds that accepted its draft."""
        rounds = max(sum(self.histogram), 1)
        positions = range(1, self.setting.length + 1)
        return [sum(self.histogram[position:]) / rounds for position in positions]


def fingerprint(config: Config, prompts: list[Conversation], max_tokens: int) -> str:
    """Return a digest of a measurement's inputs. A stored result is used again only if they are the same."""
    inputs = [config.model_dump(mode="json", exclude_defaults=True), prompts, max_tokens]
    text = json.dumps(inputs, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:_FINGERPRINT_DIGITS]


class Store:
    """The results in one output folder. Those with other fingerprints stay in the file, unused."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "measurements.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._results = self._load()
        except OSError as error:
            raise FileError(f"{self._path}: {error.strerror}") from None
        except ValueError as error:
            raise FileError(f"{self._path} is not a sweep's ({error}); choose another --output") from None

    def find(self, setting: Setting, workload: str, concurrency: int, fingerprint: str) -> Result | None:
        """Return the stored result of this measurement, if there is one."""
        matches = self._matches(setting, workload, concurrency, fingerprint)
        return matches[0] if matches else None

    def repeats_of(self, result: Result) -> list[Result]:
        """Return the later results of the same measurement."""
        return self._matches(result.setting, result.workload, result.concurrency, result.fingerprint)[1:]

    def add(self, result: Result) -> None:
        """Append a result to the file."""
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(result) + b"\n")
        self._results.append(result)

    def _matches(self, setting: Setting, workload: str, concurrency: int, fingerprint: str) -> list[Result]:
        wanted = (setting, workload, concurrency, fingerprint)
        return [
            result
            for result in self._results
            if (result.setting, result.workload, result.concurrency, result.fingerprint) == wanted
        ]

    def _load(self) -> list[Result]:
        """Read the file, or create it. A last line that an interrupted sweep left unfinished is cut off."""
        with self._path.open("a+b") as file:
            file.seek(0)
            *lines, unfinished = file.read().split(b"\n")
            results = [msgspec.json.decode(line, type=Result) for line in lines if line.strip()]
            file.truncate(file.tell() - len(unfinished))
        return results
