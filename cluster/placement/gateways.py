"""How many gateways an application or a door gets, where its config does not say."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.cluster.config.gateways import Gateways
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DeploymentSpec

_GPUS_OF_ONE_MACHINE = 8
_BUSY_GPUS_PER_GATEWAY = 2  # docs/gateways.md has the calculation
_LEAST_OF_A_FLEET = 2  # so that the loss of one leaves a way in; more start within seconds
_MOST_OF_A_DOOR = 256  # which cannot know the pools behind it when it is built


@dataclass(frozen=True)
class GatewayBounds:
    """The least and the most gateways."""

    least: int
    most: int


def application_bounds(
    given: Gateways, specs: Sequence[DeploymentSpec], nodes: Sequence[Node]
) -> GatewayBounds:
    """Return the bounds that suit these pools. `nodes` is empty if the cluster is not known."""
    targets = [spec for spec in specs if spec.is_target]
    most_gpus = sum(spec.gpus * spec.pool.max_replicas for spec in targets)
    if most_gpus <= _GPUS_OF_ONE_MACHINE:
        return _as_given(given, GatewayBounds(1, 1))
    most = math.ceil(most_gpus / _BUSY_GPUS_PER_GATEWAY)
    return _as_given(given, GatewayBounds(1 if len(nodes) == 1 else _LEAST_OF_A_FLEET, most))


def door_bounds(given: Gateways, nodes: Sequence[Node]) -> GatewayBounds:
    """Return the bounds of a door. A lone node without cores is a head that waits for its workers."""
    is_one_machine = len(nodes) == 1 and nodes[0].cpus > 0
    default = GatewayBounds(1, 1) if is_one_machine else GatewayBounds(_LEAST_OF_A_FLEET, _MOST_OF_A_DOOR)
    return _as_given(given, default)


def _as_given(given: Gateways, default: GatewayBounds) -> GatewayBounds:
    """Return the given bounds. A default gives way to the other bound if they would cross."""
    most = given.max_replicas or max(default.most, given.min_replicas or 1)
    return GatewayBounds(given.min_replicas or min(default.least, most), most)
