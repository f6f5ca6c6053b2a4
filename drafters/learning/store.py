"""The directory of a drafter's versions.

    ledger.json    which versions there have been, and which is in use
    v1/, v2/, ...  a whole checkpoint each, which vLLM loads as it is

Whatever is written goes to a temporary name first, and is renamed once it is on the disk.
"""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path
from typing import TextIO

from pydantic import ValidationError

from foredraft.cluster.versions import Version, VersionLedger
from foredraft.drafters.checkpoints.headers import SINGLE_FILE
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import VersionError

LEDGER_FILE = "ledger.json"

_PARTIAL = ".partial"


def digest_of(weights: bytes) -> str:
    return hashlib.sha256(weights).hexdigest()


def write_whole(path: Path, data: bytes) -> None:
    """Write a file whole, or leave the one that was there. Raises `OSError`."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_checkpoint(folder: Path, files: CheckpointFiles) -> None:
    """Write a checkpoint into a folder. Its config.json comes last, so that it is whole once it has one."""
    write_whole(folder / SINGLE_FILE, files.weights)
    write_whole(folder / "config.json", files.config)


def read_checkpoint(folder: Path) -> CheckpointFiles:
    return CheckpointFiles((folder / "config.json").read_bytes(), (folder / SINGLE_FILE).read_bytes())


def lock_directory(directory: Path) -> TextIO:
    """Hold a directory until the result is closed. Raises `BlockingIOError` if another process does."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = (directory / ".lock").open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        lock.close()
        raise
    return lock


class VersionStore:
    """A directory that this process alone may write to, until `close`. Its methods raise `OSError`."""

    def __init__(self, directory: Path) -> None:
        """Raises `VersionError` if another process has the directory."""
        self.directory = directory
        try:
            self._lock = lock_directory(directory)
        except BlockingIOError:
            raise VersionError("another application is using it; give each a directory of its own") from None

    def close(self) -> None:
        self._lock.close()

    def read_ledger(self) -> VersionLedger | None:
        """Return the ledger, or None if there is none yet. Raises `VersionError` if it is damaged."""
        try:
            return VersionLedger.model_validate_json((self.directory / LEDGER_FILE).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise VersionError(
                f"its {LEDGER_FILE} is damaged, or is of a later release ({cause}); restore it, or delete it "
                "to begin again"
            ) from None

    def write_ledger(self, ledger: VersionLedger) -> None:
        """Write the ledger, and then delete the checkpoints that it no longer keeps."""
        write_whole(self.directory / LEDGER_FILE, ledger.model_dump_json(indent=2).encode() + b"\n")
        for version in ledger.versions:
            if not version.is_kept:
                self.delete(version.number)

    def next_number(self, ledger: VersionLedger) -> int:
        """Return a number that no version has had, and that no folder has, whoever put it there."""
        number = ledger.versions[-1].number + 1
        while self.folder(number).exists():
            number += 1
        return number

    def folder(self, number: int) -> Path:
        return self.directory / f"v{number}"

    def write(self, number: int, files: CheckpointFiles) -> None:
        partial = self.directory / f"version{_PARTIAL}"
        shutil.rmtree(partial, ignore_errors=True)  # left by a crash
        try:
            partial.mkdir()
            write_checkpoint(partial, files)
            partial.rename(self.folder(number))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def read(self, version: Version) -> CheckpointFiles:
        """Return a version. Raises `VersionError` if its weights are not those that were written."""
        folder = self.folder(version.number)
        try:
            files = read_checkpoint(folder)
        except FileNotFoundError as error:
            raise VersionError(f"{error.filename} is missing") from None
        if digest_of(files.weights) != version.digest:
            raise VersionError(f"{folder / SINGLE_FILE} has changed since it was written")
        return files

    def delete(self, number: int) -> None:
        shutil.rmtree(self.folder(number), ignore_errors=True)
