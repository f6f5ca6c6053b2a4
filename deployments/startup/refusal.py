"""Refuse a configuration while its application is being built, so that Serve stops no running replica."""

import logging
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

logger = logging.getLogger("ray.serve")


class BuildError(DeployError, RayServeException):
    """A refusal, as an error of Serve's own kind.

    Serve reports such an error at once. It retries any other, and adds a traceback.
    """


def refuse_on_this_machine(config: Config, wanted: Sequence[DeploymentSpec], placement: Placement) -> None:
    """Raise if the config cannot run under a `serve run` that is about to start Ray itself.

    The quick checks come first. A hub that is away is no reason to refuse, since the replicas wait for it.
    """
    if placement.problems:  # such a cluster never grows
        raise DeployError("\n".join(placement.problems))
    pair = Pair.open(config, Path.cwd())
    findings = review(pair)
    if findings.may_pass:
        pair = _without_the_hub(config, Path.cwd(), findings)
    else:
        findings.require()
    preflight.check_memory(pair, _first_cpu_replicas(wanted))
    http = HTTPOptions()
    assert http.host is not None  # only an option that is set to None turns the proxy off
    preflight.check_port(http.host, http.port)
    if not _is_default_pair(config):
        _vet(pair, wanted, Path.cwd(), may_be_elsewhere=findings.may_pass, needs_hub=False).require()


def refuse_for_cluster(
    config: Config,
    wanted: Sequence[DeploymentSpec],
    placement: Placement,
    nodes: Sequence[Node] | None,
    base: Path,
    needs_hub: bool = False,
) -> Review:
    """Raise if the config cannot run on these nodes, which others may yet join. Else return the findings.

    The checks run on a node that a target could use, since that has its folders, its hub token and its
    packages. If none has joined yet they run here, where a checkpoint that cannot be found is no fault.

    If the hub is away, what needs it is left to the replicas, which wait for it. With `needs_hub`, that
    raises `PassingError` instead, which suits a caller who would stop running replicas for this config.
    """
    if _is_default_pair(config):
        return Review()
    node = _node_for_a_target(wanted, placement, nodes or ())
    findings = None if node is None else _findings_on(node, config, wanted, base, needs_hub)
    if findings is None:
        findings = _findings(config, wanted, base, may_be_elsewhere=True, needs_hub=needs_hub)
    findings.require()
    return findings


def _first_cpu_replicas(wanted: Sequence[DeploymentSpec]) -> list[DeploymentSpec]:
    """An entry for each replica that computes on the CPU from the start."""
    replicas: list[DeploymentSpec] = []
    for spec in wanted:
        if spec.on_cpu:
            replicas += [spec] * spec.pool.min_replicas
    return replicas


def _findings(
    config: Config, wanted: Sequence[DeploymentSpec], base: Path, may_be_elsewhere: bool, needs_hub: bool
) -> Review:
    return _vet(Pair.open(config, base), wanted, base, may_be_elsewhere, needs_hub)


def _vet(
    pair: Pair, wanted: Sequence[DeploymentSpec], base: Path, may_be_elsewhere: bool, needs_hub: bool
) -> Review:
    """Run the checks. If the hub is away and is not needed, run those that can do without it."""
    findings = vet(pair, wanted, may_be_elsewhere=may_be_elsewhere).findings
    if needs_hub or not findings.may_pass:
        return findings
    offline = _without_the_hub(pair.config, base, findings)
    findings = vet(offline, wanted, may_be_elsewhere=True).findings
    findings.problems = [problem for problem in findings.problems if problem not in findings.passing]
    return findings


def _without_the_hub(config: Config, base: Path, findings: Review) -> Pair:
    """Say that the hub is away, and return the pair as far as it is downloaded."""
    logger.warning("Leaving to the replicas the checks that need the hub: %s", "; ".join(findings.problems))
    return Pair.open(config, base, offline=True)


def _findings_on(
    node: Node, config: Config, wanted: Sequence[DeploymentSpec], base: Path, needs_hub: bool
) -> Review | None:
    """Run the checks as a task on the node. None if it has just gone, or cannot see what this process can."""
    on_that_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
    task = ray.remote(_findings).options(num_cpus=0, max_retries=0, scheduling_strategy=on_that_node)
    may_be_elsewhere = brings_its_own_environment()
    try:
        findings: Review = ray.get(task.remote(config, wanted, base, may_be_elsewhere, needs_hub))
    except RayError:
        return None
    return findings


def _node_for_a_target(
    wanted: Sequence[DeploymentSpec], placement: Placement, nodes: Sequence[Node]
) -> Node | None:
    with_cores = [node for node in nodes if node.cpus]
    for spec in wanted:
        if not spec.is_target:
            continue
        for node in placement.order.get(spec.name, with_cores):  # only GPU pools have an order
            if node.id:  # so it has joined
                return node
    return None


def _is_default_pair(config: Config) -> bool:
    """Whether the config is the default pair, with nothing set for vLLM.

    Our tests have put that to vLLM already, and not asking again spares importing vLLM twice.
    """
    default = Config.model_validate({})
    is_same_pair = config.model == default.model and config.speculation == default.speculation
    is_tuned = bool(config.target.engine_args or config.target.env) or config.target.ranks > 1
    return is_same_pair and not is_tuned and config.placement == "colocated"
