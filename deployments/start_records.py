"""What a deployment's replicas remember of their starts, from one process to the next, in Ray's store."""

from dataclasses import dataclass

import msgspec

from foredraft.deployments import ray_internals


class FailedStart(msgspec.Struct, frozen=True):
    """The latest failure on one node."""

    deploy: str  # the deploy under which it happened; any other ignores it
    message: str
    is_lasting: bool
    needs_hub: bool  # the hub was away
    count: int  # of failures in a row on this node
    time: float  # by that node's clock


@dataclass(frozen=True)
class StartRecords:
    """The records of one deployment. Each is overwritten, so they grow only with its nodes. Calls block."""

    app_name: str
    deployment: str

    def failure(self, node: str, deploy: str) -> FailedStart | None:
        """Return how the last start on a node failed, or None if none has under this deploy."""
        stored = ray_internals.store_get(self._key(f"failure/{node}"))
        if not stored:
            return None
        failure = msgspec.json.decode(stored, type=FailedStart)
        return failure if failure.deploy == deploy else None

    def set_failure(self, node: str, failure: FailedStart | None) -> None:
        stored = b"" if failure is None else msgspec.json.encode(failure)
        ray_internals.store_put(self._key(f"failure/{node}"), stored)

    def has_started(self, version: str) -> bool:
        """Return whether the last replica to start, on any node, was of this version."""
        return ray_internals.store_get(self._key("started")) == version.encode()

    def set_started(self, version: str) -> None:
        ray_internals.store_put(self._key("started"), version.encode())

    def delay(self, node: str, replica: str) -> str:
        """Return what a starting replica waits for, or an empty string. It is meant for the status."""
        stored = ray_internals.store_get(self._key(f"delay/{node}")) or b""
        waiting_replica, _, reason = stored.decode().partition(" ")
        return reason if waiting_replica == replica else ""

    def set_delay(self, node: str, replica: str, reason: str) -> None:
        ray_internals.store_put(self._key(f"delay/{node}"), f"{replica} {reason}".encode(errors="replace"))

    def _key(self, name: str) -> str:
        return f"foredraft/starts/{self.app_name}/{self.deployment}/{name}"
