"""A sweep's measurements on disk, a line each, so that an interrupted sweep goes on where it stopped."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from foredraft.cli.inputs.tables import FileError
from foredraft.cli.sweep.settings import Setting


class Result(msgspec.Struct):
    setting: Setting
    workload: str
    concurrency: int
    fingerprint: str  # of all else that decides it: the configuration, the prompts and the reply length
    hardware: str
    tokens_per_second: float
    ttft_ms: float  # medians
    tpot_ms: float
    histogram: list[int]  # rounds by the number accepted
    proposed: int
    outputs: list[list[int]]
    near_ties: int = 0  # replies that left plain decoding's where the target all but tied
    differences: int = 0  # and those that left it elsewhere
    broken: bool = False  # the target found the drafter broken, and so mostly decoded without it
    version: int = 1

    @property
    def accepted(self) -> int:
        return sum(count * accepted for accepted, count in enumerate(self.histogram))

    @property
    def mean_accepted_length(self) -> float:
        return 1 + self.accepted / max(sum(self.histogram), 1)

    @property
    def per_position(self) -> list[float]:
        rounds = max(sum(self.histogram), 1)
        return [sum(self.histogram[position:]) / rounds for position in range(1, self.setting.length + 1)]


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


class Store:
    """Measurements under other fingerprints stay in the file, unused."""

    def __init__(self, folder: Path) -> None:
        self._path, self._results = folder / "measurements.jsonl", list[Result]()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                file.seek(0)
                *lines, torn = file.read().split(b"\n")
                self._results = [msgspec.json.decode(line, type=Result) for line in lines if line.strip()]
                file.truncate(file.tell() - len(torn))
        except OSError as error:
            raise FileError(f"{self._path}: {error.strerror}") from None
        except ValueError as error:
            raise FileError(f"{self._path} is not a sweep's ({error}); choose another --output") from None

    def find(self, setting: Setting, workload: str, concurrency: int, mark: str) -> Result | None:
        wanted = (setting, workload, concurrency, mark)
        return next(
            (r for r in self._results if (r.setting, r.workload, r.concurrency, r.fingerprint) == wanted),
            None,
        )

    def add(self, result: Result) -> None:
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(result) + b"\n")
        self._results.append(result)
