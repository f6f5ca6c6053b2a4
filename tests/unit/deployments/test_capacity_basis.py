"""Which changes of a config leave a pool's scaling history in force."""

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.deployments.changing.capacity_basis import capacity_basis

REMOTE = {
    "model": "a/target",
    "hardware": "mi300x",
    "placement": "disaggregated",
    "speculation": {"model": "a/drafter"},
    "drafter": {"hardware": "mi300x"},
}


def bases(changes):
    config = parse_config(REMOTE | changes)
    return {spec.name: capacity_basis(config, spec) for spec in deployment_specs(config, nodes=[])}


@pytest.mark.parametrize(
    ("change", "pools"),
    [
        ({"target.min_replicas": 0, "target.max_replicas": 8, "target.max_hold_s": 0}, []),
        ({"drafter.max_replicas": 3, "drafter.downscale_delay_s": 1}, []),
        ({"target.env": {"TOKEN": "a secret"}, "drafter.env": {"TOKEN": "a secret"}}, []),
        ({"slo.attainment": 0.5}, []),
        ({"limits.drain_s": 5, "tracing.sample_ratio": 0, "gateway.max_replicas": 9}, []),
        ({"model": "another/target"}, ["Target", "Drafter"]),
        ({"hardware": "mi355x"}, ["Target"]),
        ({"target.tensor_parallel_size": 2}, ["Target"]),
        ({"target.engine_args.gpu_memory_utilization": 0.5}, ["Target"]),
        ({"slo.tpot_ms": 50}, ["Target"]),
        ({"speculation.model": "another/drafter"}, ["Drafter"]),
        ({"speculation.revision": "later"}, ["Drafter"]),
        ({"drafter.engine_args.max_num_seqs": 4}, ["Drafter"]),
        ({"drafter.hardware": "mi355x"}, ["Drafter"]),
        ({"drafter.utilisation": 0.9}, ["Drafter"]),
    ],
    ids=str,
)
def test_a_change_gives_another_basis_only_to_the_pools_whose_capacity_it_changes(change, pools):
    before = bases({})
    assert [pool for pool, basis in bases(change).items() if basis != before[pool]] == pools


def test_the_order_of_a_configs_keys_does_not_count():
    options = {"max_num_seqs": 4, "max_model_len": 64}
    reordered = dict(reversed(options.items()))
    assert bases({"target.engine_args": options}) == bases({"target.engine_args": reordered})
