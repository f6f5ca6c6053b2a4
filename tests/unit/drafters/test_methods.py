"""The table of methods, and what they make of a drafter's config.json."""

from pathlib import Path

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.config.speculation import METHOD_NAMES
from foredraft.drafters.checkpoints.drafter_config import stated_layers
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.methods import METHODS, longest_proposal
from tests.support import published


def test_every_named_method_has_a_module():
    assert set(METHOD_NAMES) == set(METHODS)


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}}, [2, 18, 33]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}}, [2, 18, 33]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, [1, 2, 3]),
        ({"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}, [1, 17, 32]),
    ],
)
def test_the_default_layers_are_known_by_either_way_of_counting(tmp_path, settings, layers):
    arguments = published.pair_arguments(tmp_path, "dense", "eagle3")
    drafter = published.drafter_for(published.QWEN3_8B, "eagle3") | settings
    published.save(drafter, arguments["speculation"]["model"])
    assert stated_layers(Pair.open(parse_config(arguments), Path())) == layers


@pytest.mark.parametrize(
    ("model_type", "settings", "longest"),
    [("inkling2", {"block_size": 4}, 3), ("mistral_large_4", {"depth": 5}, 5)],
)
def test_a_dspark_inside_its_target_drafts_its_own_block(tmp_path, model_type, settings, longest):
    target = published.QWEN3_8B | {"model_type": model_type, "mtp_config": settings}
    config = parse_config({"model": published.save(target, tmp_path), "speculation": {"method": "dspark"}})
    assert longest_proposal(Pair.open(config, Path())) == longest
