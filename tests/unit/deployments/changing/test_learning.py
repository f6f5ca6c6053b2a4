from types import SimpleNamespace

import pytest

from foredraft.cli.plan import parse_nodes
from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.changing.learning import require_safe_learning

SERVING = {"model": "org/tuned", "hardware": "mi300x", "speculation": "eagle3", "target.min_replicas": 8}


def add_learning(nodes, **trainer):
    fleet = parse_nodes(nodes)
    running = SimpleNamespace(specs=deployment_specs(parse_config(SERVING), fleet), deployments={})
    config = parse_config(SERVING | {"learning": {"directory": "d", "trainer": trainer}})
    require_safe_learning(
        running, SimpleNamespace(config=config, specs=deployment_specs(config, fleet)), fleet
    )


def test_a_trainer_is_added_only_where_it_takes_no_gpu_from_a_target():
    add_learning("mi300x:2")
    add_learning("mi300x:1", hardware="cpu")
    with pytest.raises(DeployError, match="the trainer would take a GPU that serving needs"):
        add_learning("mi300x:1")
