"""How many gateways a config gets, and the arguments of a door."""

import pytest

from foredraft.cli.plan import parse_nodes
from foredraft.cluster.config import parse_config
from foredraft.cluster.config.door import parse_door_config
from foredraft.cluster.config.gateways import Gateways
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.gateways import GatewayBounds, application_bounds, door_bounds
from foredraft.cluster.placement.pools import deployment_specs


@pytest.mark.parametrize(
    ("nodes", "args", "least", "most"),
    [
        ("cpu", {"target.max_replicas": 20}, 1, 1),
        ("mi300x", {"target.max_replicas": 8}, 1, 1),
        ("mi300x:4", {"target.tensor_parallel_size": 8}, 1, 1),
        ("mi300x", {"target.max_replicas": 16}, 1, 8),
        ("mi300x:8", {"target.max_replicas": 64}, 2, 32),
        ("mi300x:64", {"target.min_replicas": 64, "target.tensor_parallel_size": 8}, 2, 256),
        ("cpu", {"gateway.min_replicas": 3}, 3, 3),
        ("cpu", {"gateway.max_replicas": 3}, 1, 3),
        ("mi300x:8", {"target.min_replicas": 64, "gateway.max_replicas": 1}, 1, 1),
        ("mi300x:8", {"target.min_replicas": 64, "gateway.min_replicas": 3}, 3, 32),
    ],
)
def test_the_bounds_follow_the_pools_unless_they_are_given(nodes, args, least, most):
    config = parse_config(args)
    fleet = parse_nodes(nodes)
    bounds = application_bounds(config.gateway, deployment_specs(config, fleet), fleet)
    assert bounds == GatewayBounds(least, most)


def test_a_door_has_one_gateway_on_one_machine_and_two_or_more_on_a_fleet():
    assert door_bounds(Gateways(), parse_nodes("mi300x")) == GatewayBounds(1, 1)
    assert door_bounds(Gateways(), parse_nodes("mi300x:2")).least == 2


@pytest.mark.parametrize("gateway", [{"min_replicas": 0}, {"min_replicas": 3, "max_replicas": 2}])
def test_bounds_that_leave_no_gateway_are_refused(gateway):
    with pytest.raises(DeployError, match=r"^gateway.*replicas"):
        parse_config({"gateway": gateway})


@pytest.mark.parametrize("given", [["a", 7], "a, 7", '["a", "7"]'])
def test_a_doors_applications_may_come_from_yaml_or_from_a_command_line(given):
    assert parse_door_config({"applications": given}).applications == ("a", "7")


@pytest.mark.parametrize("args", [None, {"applications": []}, {"applications": "a,a"}, {"aplications": "a"}])
def test_a_door_needs_distinct_applications(args):
    with pytest.raises(DeployError, match="applications"):
        parse_door_config(args)
