"""What Ray is told of a replica's resources, and of the nodes on which it may run."""

from foredraft.cluster.placement.hardware import Hardware, Node, selectors
from foredraft.cluster.placement.pools import REGISTRY, TRAINER, DeploymentSpec
from foredraft.deployments.ray_internals import HEAD_NODE_RESOURCE

LabelSelector = dict[str, str]  # Ray's: a condition on each of some node labels

_NODE_ID_LABEL = "ray.io/node-id"
_MOST_RANKED_NODES = 64  # any further ones share the last rank


def actor_options(spec: DeploymentSpec, preferred_nodes: list[Node]) -> dict[str, object]:
    """A replica's resources and nodes. One actor holds all of its GPUs, which keeps its ranks on one node."""
    if spec.name == REGISTRY:  # so that it always finds its directory
        return {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}}
    has_workers = spec.name == TRAINER and spec.pool.ranks > 1  # for which Ray Train reserves the resources
    options: dict[str, object] = {"num_cpus": spec.pool.cpus or 0, "num_gpus": spec.gpus}
    if has_workers:
        options = {"num_cpus": 0}
    if spec.gpus:
        node_ids = [node.id for node in preferred_nodes if node.id]
        fallbacks = _fallback_selectors(spec.hardware, node_ids)
        options["label_selector"] = _first_selector(spec.hardware, node_ids)
        options["fallback_strategy"] = [{"label_selector": selector} for selector in fallbacks]
    return options


def _first_selector(hardware: Hardware, node_ids: list[str]) -> LabelSelector:
    """The selector for the first of these nodes, or for one of this kind that joins later.

    Ray fails a replica, where it should wait, if its first selector names a node that is gone or too small.
    So this one names the other nodes, to exclude them.
    """
    selector = dict(_selectors_of_kind(hardware)[0])
    others = node_ids[1:]
    if others:
        selector[_NODE_ID_LABEL] = f"!in({','.join(others)})"
    return selector


def _fallback_selectors(hardware: Hardware, node_ids: list[str]) -> list[LabelSelector]:
    """The selectors for each of these nodes in turn, and then for any node of this kind."""
    fallbacks = [{_NODE_ID_LABEL: node_id} for node_id in node_ids[:_MOST_RANKED_NODES]]
    if len(node_ids) > _MOST_RANKED_NODES:
        fallbacks.append({_NODE_ID_LABEL: f"in({','.join(node_ids)})"})
    return fallbacks + _selectors_of_kind(hardware)


def _selectors_of_kind(hardware: Hardware) -> list[LabelSelector]:
    any_node: LabelSelector = {}
    return selectors(hardware) or [any_node]
