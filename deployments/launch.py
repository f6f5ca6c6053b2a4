"""What the builder hands to each replica, and how a replica keeps it up to date."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from foredraft.cluster.config import Config
from foredraft.cluster.config.live import Settings, with_settings
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.cluster.placement.threads import cpu_threads


@dataclass(frozen=True)
class Launch:
    """What a Target or a Drafter replica starts from."""

    config: Config
    spec: DeploymentSpec
    base: Path  # what the config's relative paths are relative to
    # All of the application's pools, and the nodes that they were planned for.
    pools: Sequence[DeploymentSpec]
    nodes: Sequence[Node]

    @property
    def on_cpu(self) -> bool:
        return self.spec.on_cpu

    @property
    def cpu_threads(self) -> int | None:
        """The threads of each rank, or None on a GPU."""
        return cpu_threads(self.spec, self.pools, self.nodes)

    def with_settings(self, settings: Settings) -> Self:
        """Return the launch with live settings laid over its config."""
        config = with_absolute_trace_directory(with_settings(self.config, settings), self.base)
        pools = [pool.under(config) for pool in self.pools]
        return replace(self, config=config, spec=self.spec.under(config), pools=pools)


def with_absolute_trace_directory(config: Config, base: Path) -> Config:
    """Return the config with a trace directory that does not depend on where a replica runs from."""
    directory = config.tracing.directory
    if directory is None:
        return config
    tracing = config.tracing.model_copy(update={"directory": base / directory.expanduser()})
    return config.model_copy(update={"tracing": tracing})
