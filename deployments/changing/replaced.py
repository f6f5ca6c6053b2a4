"""Remember the deployment that a rollout replaces, for as long as some of its replicas may be left.

Serve forgets it at once. Going back to its config would then restart replicas that already have that config.
"""

from dataclasses import dataclass

from ray import cloudpickle

from foredraft.deployments import ray_internals
from foredraft.deployments.changing.running import RunningApplication, progress_of
from foredraft.deployments.changing.versions import VersionedDeployment


@dataclass(frozen=True)
class _Record:
    replaced: VersionedDeployment
    successor_version: str


def remember_replaced(app_name: str, replaced: VersionedDeployment, successor: VersionedDeployment) -> None:
    """Store, in Ray's key-value store, that one deployment is about to give way to another."""
    record = _Record(replaced, successor.version)
    ray_internals.store_put(_key(app_name, replaced.name), cloudpickle.dumps(record))


def last_settled(app_name: str, running: RunningApplication) -> dict[str, VersionedDeployment]:
    """Return the running deployments, with the one before it in place of each whose rollout is unfinished."""
    settled = dict(running.deployments)
    for name, deployment in running.deployments.items():
        is_unfinished = progress_of(running.details.deployment(name)).outdated > 0
        stored = ray_internals.store_get(_key(app_name, name)) if is_unfinished else None
        if stored is None:
            continue
        record: _Record = cloudpickle.loads(stored)  # only holders of Ray's token can write there
        if record.successor_version == deployment.version:
            settled[name] = record.replaced
    return settled


def _key(app_name: str, deployment: str) -> str:
    return f"foredraft/replaced/{app_name}/{deployment}"
