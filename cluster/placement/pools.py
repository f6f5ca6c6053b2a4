"""The deployments of model replicas that a configuration asks for."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.cluster.config import Config, Pool
from foredraft.cluster.placement.hardware import CPU, Hardware, Node, resolve

TARGET, DRAFTER = "Target", "Drafter"


@dataclass(frozen=True)
class DeploymentSpec:
    name: str  # the Serve deployment's
    hardware: Hardware
    gpus: float  # for each replica, on one node; 0 on a CPU
    pool: Pool
    rehearsed: bool = False

    @property
    def is_drafter(self) -> bool:
        return self.name == DRAFTER

    @property
    def on_cpu(self) -> bool:
        return self.rehearsed or self.hardware == CPU

    def needs(self) -> str:
        if self.hardware == CPU:
            return f"{self.pool.cpus} cores on one node" if self.pool.cpus else "a node"
        share = f"{self.gpus:g} of a GPU" if self.gpus < 1 else f"{self.gpus:g} GPU{'s' * (self.gpus > 1)}"
        return f"{share} on one {self.hardware.name} node"


def deployment_specs(config: Config, nodes: Sequence[Node]) -> list[DeploymentSpec]:
    """One target pool for each kind of hardware, then the drafters if they are disaggregated."""
    kinds = [resolve(name, nodes) for name in config.hardware]
    found = [
        DeploymentSpec(
            TARGET if len(kinds) == 1 else f"{TARGET}-{kind.name}",
            kind,
            config.target.ranks * (kind != CPU),
            config.target,
            config.rehearsal,
        )
        for kind in kinds
    ]
    if config.placement == "disaggregated":
        kind = resolve(config.drafter.hardware, nodes) if config.drafter.hardware else kinds[0]
        found.append(
            DeploymentSpec(
                DRAFTER, kind, config.drafter.gpus * (kind != CPU), config.drafter, config.rehearsal
            )
        )
    return found
