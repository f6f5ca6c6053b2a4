"""Deploy one setting of a sweep on Ray, and take it down again.

Ray is imported only when something is deployed. So a sweep whose results are all stored never starts it.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import foredraft
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError

if TYPE_CHECKING:
    from foredraft.client import AsyncClient

_APP_NAME = "foredraft-sweep"
_RELEASE_POLLS = 60
_RELEASE_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Deployed:
    """A running application: its client, and the event loop on which to call that."""

    client: "AsyncClient"
    runner: asyncio.Runner


# Deploys a config for the length of a `with` statement.
Deploy = Callable[[Config], AbstractContextManager[Deployed]]


@contextmanager
def ray_deployer(address: str | None) -> Iterator[Deploy]:
    """Give a function that deploys on the Ray cluster at `address`, which it joins or starts on first use."""
    with ExitStack() as connection:

        def deploy(config: Config) -> AbstractContextManager[Deployed]:
            _connect_once(address, connection)
            return deploy_on_ray(config)

        yield deploy


@contextmanager
def deploy_on_ray(config: Config) -> Iterator[Deployed]:
    """Run a config, without a route, on the Ray cluster that this process has joined."""
    import ray
    from ray import serve

    free_before = ray.available_resources()
    _require_room(config)
    try:
        serve.run(foredraft.build(config), name=_APP_NAME, route_prefix=None)
        with asyncio.Runner() as runner:
            yield Deployed(foredraft.AsyncClient(app=_APP_NAME), runner)
    except RuntimeError as error:
        # Serve wraps a replica's own error in a traceback.
        _, _, cause = str(error).rpartition(f"{DeployError.__name__}: ")
        raise DeployError(cause.strip()) from None
    finally:
        serve.delete(_APP_NAME)
        _wait_for_release(free_before)


def _connect_once(address: str | None, connection: ExitStack) -> None:
    """Join or start the cluster until `connection` is closed, unless this process is connected already."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    from ray import serve

    from foredraft.deployments.connecting import join_cluster
    from foredraft.deployments.ray_internals import started_own_cluster

    if ray.is_initialized():
        return
    connection.enter_context(join_cluster(address, serve_log_level=logging.ERROR))
    if started_own_cluster():  # nobody else uses it, and a sweep sends nothing over HTTP
        serve.start(proxy_location="Disabled")


def _require_room(config: Config) -> None:
    """Raise unless the replicas fit in what is free now. Serve itself would wait for room for ever."""
    from foredraft.cluster.placement.pools import deployment_specs
    from foredraft.cluster.placement.seating import place
    from foredraft.deployments.startup.nodes import running_cluster, unused

    nodes = running_cluster() or []
    specs = deployment_specs(config, nodes)
    problems = place(specs, nodes).problems
    if problems:
        raise DeployError("\n".join(problems))
    problems = place(specs, unused(nodes)).problems
    if problems:
        raise DeployError("\n".join(["other applications hold what the sweep needs:", *problems]))


def _wait_for_release(free_before: Mapping[str, float]) -> None:
    """Wait until Ray has freed a deleted application's GPUs and cores, which the next setting needs."""
    import ray

    for _ in range(_RELEASE_POLLS):
        free = ray.available_resources()
        if all(free.get(kind, 0) >= free_before.get(kind, 0) for kind in ("GPU", "CPU")):
            return
        time.sleep(_RELEASE_POLL_SECONDS)
