"""The deployments that a configuration asks for, beside its gateways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from foredraft.cluster.config import Config, DrafterPool, Pool
from foredraft.cluster.config.learning import Learning, TrainerPool
from foredraft.cluster.placement.hardware import CPU, Hardware, Node, resolve

# The names of the Serve deployments. In a mixed fleet, each target pool's name ends in its hardware.
TARGET = "Target"
DRAFTER = "Drafter"
TRAINER = "Trainer"
REGISTRY = "Registry"

# For each worker of a trainer on the CPU beside targets on GPUs, whose own cores it must leave alone.
_CORES_BESIDE_GPUS = 4


@dataclass(frozen=True)
class DeploymentSpec:
    """One Serve deployment other than the gateways, and what each of its replicas needs."""

    name: str  # the Serve deployment's
    hardware: Hardware
    gpus: float  # for each replica, all on one node; 0 on a CPU
    pool: Pool
    rehearsed: bool = False  # placed as `hardware` says, but computed on the CPU

    @property
    def is_drafter(self) -> bool:
        return self.name == DRAFTER

    @property
    def is_for_learning(self) -> bool:
        """Whether it is the trainer or the registry, which run no engine and serve no request."""
        return self.name in (TRAINER, REGISTRY)

    @property
    def is_target(self) -> bool:
        return not self.is_drafter and not self.is_for_learning

    @property
    def on_cpu(self) -> bool:
        """Whether the replicas compute on the CPU, wherever they are placed."""
        return self.rehearsed or self.hardware == CPU

    def under(self, config: Config) -> Self:
        """Return the spec with its pool's section taken from another configuration."""
        if self.is_for_learning:  # no live setting concerns their resources
            return self
        return replace(self, pool=config.drafter if self.is_drafter else config.target)

    def on(self, hardware: Hardware) -> Self:
        """Return the spec for the same pool on other hardware."""
        return replace(self, hardware=hardware, gpus=_gpus(hardware, self.pool))

    def needs(self) -> str:
        """Return what one replica needs as a phrase for messages, such as `4 GPUs on one mi300x node`."""
        if self.hardware == CPU:
            return f"{self.pool.cpus} cores on one node" if self.pool.cpus else "a node"
        if self.gpus < 1:
            unit = "of a GPU"
        elif self.gpus == 1:
            unit = "GPU"
        else:
            unit = "GPUs"
        return f"{self.gpus:g} {unit} on one {self.hardware.name} node"


def deployment_specs(config: Config, nodes: Sequence[Node]) -> list[DeploymentSpec]:
    """Return one target pool for each kind of hardware, then any drafters, and then those for learning."""
    kinds = [resolve(name, nodes) for name in config.hardware]
    specs = []
    for kind in kinds:
        target = DeploymentSpec(
            name=TARGET if len(kinds) == 1 else f"{TARGET}-{kind.name}",
            hardware=kind,
            gpus=_gpus(kind, config.target),
            pool=config.target,
            rehearsed=config.rehearsal,
        )
        specs.append(target)
    if config.placement == "disaggregated":
        kind = resolve(config.drafter.hardware, nodes) if config.drafter.hardware else kinds[0]
        drafter = DeploymentSpec(
            name=DRAFTER,
            hardware=kind,
            gpus=_gpus(kind, config.drafter),
            pool=config.drafter,
            rehearsed=config.rehearsal,
        )
        specs.append(drafter)
    if config.learning is not None:
        specs.append(trainer_spec(config.learning, specs[0], nodes))
        specs.append(DeploymentSpec(REGISTRY, CPU, gpus=0, pool=Pool()))
    return specs


def trainer_spec(learning: Learning, target: DeploymentSpec, nodes: Sequence[Node]) -> DeploymentSpec:
    """Return the Trainer deployment of an application whose first pool of targets is `target`."""
    given = learning.trainer
    kind = resolve(given.hardware, nodes) if given.hardware else target.hardware
    cpus = given.cpus
    if cpus is None and kind == CPU and not target.on_cpu:
        cpus = _CORES_BESIDE_GPUS
    pool = TrainerPool(
        workers=given.workers, gpus=given.gpus * given.workers, cpus=cpus and cpus * given.workers
    )
    return DeploymentSpec(TRAINER, kind, _gpus(kind, pool), pool, target.rehearsed)


def _gpus(hardware: Hardware, pool: Pool) -> float:
    """Return the GPUs that one replica of a pool takes on this hardware."""
    if hardware == CPU:
        return 0
    return pool.gpus if isinstance(pool, DrafterPool | TrainerPool) else pool.ranks
