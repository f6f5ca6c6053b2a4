"""Refuse a configuration while its application is being built, so that Serve stops no running replica."""

from collections.abc import Sequence
from pathlib import Path

import ray
from ray.exceptions import RayError
from ray.serve.config import HTTPOptions
from ray.serve.exceptions import RayServeException
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import Node
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.cluster.placement.seating import Placement
from foredraft.deployments.startup import preflight
from foredraft.deployments.startup.nodes import brings_its_own_environment
from foredraft.deployments.startup.vetting import vet
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review, review


class BuildError(DeployError, RayServeException):
    """Serve reports its own kind of error at once. It retries any other, and adds a traceback."""


def refuse_on_this_machine(config: Config, wanted: Sequence[DeploymentSpec], placement: Placement) -> None:
    """For a `serve run` that is about to start Ray itself. The quick checks come first."""
    if placement.problems:  # such a cluster never grows
        raise DeployError("\n".join(placement.problems))
    pair = Pair.open(config, Path.cwd())
    review(pair).require()
    preflight.check_memory(pair, [d for d in wanted if d.on_cpu for _ in range(d.pool.min_replicas)])
    http = HTTPOptions()
    preflight.check_port(http.host, http.port)
    if not _is_default_pair(config):
        vet(pair, wanted).findings.require()


def refuse_for_cluster(
    config: Config, wanted: Sequence[DeploymentSpec], placement: Placement, nodes: Sequence[Node] | None
) -> None:
    """Check on a node that a target could use, which has its folders, its hub token and its packages.

    If none has joined yet, check here, where a checkpoint that cannot be found is no fault.
    """
    if _is_default_pair(config):
        return
    findings = None
    if node := _target_node(wanted, placement, nodes or ()):
        on_that_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        task = ray.remote(_findings).options(num_cpus=0, max_retries=0, scheduling_strategy=on_that_node)
        try:
            findings = ray.get(
                task.remote(config, wanted, Path.cwd(), may_be_elsewhere=brings_its_own_environment())
            )
        except RayError:  # the node has just gone, or cannot see what this process can
            findings = None
    if findings is None:
        findings = _findings(config, wanted, Path.cwd(), may_be_elsewhere=True)
    findings.require()


def _findings(config: Config, wanted: Sequence[DeploymentSpec], base: Path, may_be_elsewhere: bool) -> Review:
    return vet(Pair.open(config, base), wanted, may_be_elsewhere=may_be_elsewhere).findings


def _target_node(
    wanted: Sequence[DeploymentSpec], placement: Placement, nodes: Sequence[Node]
) -> Node | None:
    for spec in wanted:
        if spec.is_drafter:
            continue
        with_cores = [node for node in nodes if node.cpus]
        candidates = placement.order.get(spec.name, with_cores)  # only GPU pools have an order
        if node := next((node for node in candidates if node.id), None):
            return node
    return None


def _is_default_pair(config: Config) -> bool:
    """With nothing set for vLLM, which our tests have put to it already. That spares importing it twice."""
    default = Config.model_validate({})
    is_same_pair = (config.model, config.speculation) == (default.model, default.speculation)
    is_tuned = bool(config.target.engine_args or config.target.env or config.target.ranks > 1)
    return is_same_pair and not is_tuned and config.placement == "colocated"
