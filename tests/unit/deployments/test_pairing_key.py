"""Which changes of a config keep old and new targets and drafters together."""

import json

import pytest

from foredraft.cluster.config import parse_config
from foredraft.deployments.pairing_key import pairing_key
from foredraft.drafters.checkpoints.pair import Pair


@pytest.fixture
def key_of(tmp_path):
    def key(method, sizes=None, target=None, drafter=None, **speculation):
        (tmp_path / "target").mkdir(exist_ok=True)
        config = {"vocab_size": 256, "hidden_size": 64} | (sizes or {})
        (tmp_path / "target/config.json").write_text(json.dumps(config))
        args = {
            "model": "target",
            "placement": "disaggregated",
            "speculation": {"method": method, "model": "org/drafter", **speculation},
            "target": {"engine_args": target or {}},
            "drafter": drafter or {},
        }
        return pairing_key(Pair.open(parse_config(args), tmp_path, offline=True))

    return key


@pytest.mark.parametrize(
    ("method", "change", "stays_together"),
    [
        ("draft_model", {"model": "org/other", "revision": "v2", "quantization": "fp8"}, True),
        ("draft_model", {"sizes": {"hidden_size": 128}}, True),
        ("draft_model", {"sizes": {"vocab_size": 320}}, False),
        ("eagle3", {"num_speculative_tokens": 7, "drafter": {"eight_bit_features": True}}, True),
        ("eagle3", {"target": {"dtype": "float16", "max_model_len": 99, "revision": "v2"}}, True),
        ("eagle3", {"model": "org/other"}, False),
        ("eagle3", {"revision": "v2"}, False),
        ("eagle3", {"quantization": "fp8"}, False),  # its hidden states then travel unprojected
        ("eagle3", {"sizes": {"hidden_size": 128}}, False),
    ],
)
def test_only_a_change_of_what_travels_parts_them(key_of, method, change, stays_together):
    assert (key_of(method) == key_of(method, **change)) is stays_together
