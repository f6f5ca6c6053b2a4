"""Which changes of a config leave a pool's scaling history in force."""

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.config.capacity_basis import capacity_basis

REMOTE = {"model": "a/target", "placement": "disaggregated", "speculation": {"model": "a/drafter"}}


def basis(changes):
    return capacity_basis(parse_config(REMOTE | changes))


@pytest.mark.parametrize(
    "change",
    [
        {"target.min_replicas": 0, "target.max_replicas": 8, "target.max_hold_s": 0},
        {"drafter.max_replicas": 3, "drafter.downscale_delay_s": 1},
        {"target.env": {"TOKEN": "a secret"}, "drafter.env": {"TOKEN": "a secret"}},
        {"slo.attainment": 0.5},
        {"limits.drain_s": 5, "tracing.sample_ratio": 0, "gateway.max_replicas": 9},
    ],
    ids=str,
)
def test_a_change_around_the_replicas_keeps_the_basis(change):
    assert basis(change) == basis({})


@pytest.mark.parametrize(
    "change",
    [
        {"model": "another/target"},
        {"speculation.model": "another/drafter"},
        {"target.tensor_parallel_size": 2},
        {"target.engine_args.max_num_seqs": 4},
        {"drafter.utilisation": 0.9},
        {"slo.tpot_ms": 50},
    ],
    ids=str,
)
def test_a_change_of_what_a_replica_can_serve_gives_another(change):
    assert basis(change) != basis({})


def test_the_order_of_a_configs_keys_does_not_count():
    options = {"max_num_seqs": 4, "max_model_len": 64}
    assert basis({"target.engine_args": options}) == basis(
        {"target.engine_args": dict(reversed(options.items()))}
    )
