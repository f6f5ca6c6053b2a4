"""The five learned methods, on checkpoints that were trained without vLLM."""

import json
import random
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import language, layouts
from tests.support.drafting import ON_GPU
from tests.support.models import TRAINED, Pair

pytestmark = pytest.mark.engine

GREEDY = {"max_tokens": 40, "temperature": 0}
# They run together, the longer ones in several chunks, and the last three fill whole blocks of the cache.
PROMPTS = [
    language.sample(topic, length, random.Random(length))
    for topic, length in zip("CABCAC", (3, 9, 31, 50, 70, 110), strict=True)
]


@dataclass
class Run:
    """What an engine made of the prompts."""

    texts: list
    length: float  # the mean accepted length
    rejected: int
    cached: list
    proposals: dict


def run(engine, **options):
    engine.call("take_proposals")
    replies = engine.generate(PROMPTS, **GREEDY, **options)
    rounds = sum(reply.acceptance.rounds for reply in replies)
    proposed = sum(reply.acceptance.proposed for reply in replies)
    accepted = sum(reply.acceptance.accepted for reply in replies)
    cached = [reply.raw["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    texts = [reply.text for reply in replies]
    return Run(texts, 1 + accepted / rounds, proposed - accepted, cached, engine.call("take_proposals"))


def setup_of(method, **speculation):
    return {"pair": TRAINED[method], "speculation": {"method": method, **speculation}}


def spied(lab, placement, *args, **options):
    return lab.engine(placement, *args, worker_cls="tests.engines.spy.SpyWorker", **options)


@pytest.fixture(scope="module")
def plain(lab):
    @cache
    def texts(target):
        with lab.engine("plain", pair=Pair(target, None)) as engine:
            return [reply.text for reply in engine.generate(PROMPTS, **GREEDY)]

    return lambda method: texts(TRAINED[method].target)


@pytest.fixture(scope="module")
def colocated(lab):
    """A first run, the same again, and one with the features a position late."""

    @cache
    def runs(method):
        with spied(lab, "colocated", **setup_of(method)) as engine:
            first = run(engine)
            again = run(engine)
            engine.call("misalign", 1)
            return first, again, run(engine, cache_salt="misaligned")

    return runs


@pytest.mark.parametrize("method", TRAINED)
def test_colocated_drafts_are_mostly_accepted_and_change_nothing(colocated, plain, method):
    first, again, misaligned = colocated(method)
    print(f"{method}: mean accepted length {first.length:.2f}, misaligned {misaligned.length:.2f}")
    assert first.texts == again.texts == misaligned.texts == plain(method)
    assert first.length > 2
    assert first.rejected > 10
    assert again.cached == [0, 0, 0, 32, 64, 96]
    assert again.proposals == first.proposals
    assert misaligned.length < 2


@pytest.mark.parametrize(("method", "ranks"), [("mtp", 1), ("eagle3", 2), ("dflash", 1), ("dspark", 1)])
def test_remote_proposals_equal_colocated_ones_token_for_token(lab, colocated, method, ranks):
    expected = colocated(method)[0]
    options = setup_of(method)
    with spied(lab, "disaggregated", ranks, **options) as engine:
        with lab.drafter(**options) as drafter:
            engine.use(drafter)
            first = run(engine)
            again = run(engine)
            status = drafter.status()
            engine.call("misalign", 1)
            misaligned = run(engine, cache_salt="misaligned")
            engine.call("misalign", 0)
        with lab.drafter(**options) as drafter:  # has none of the prefixes that the target has cached
            engine.use(drafter)
            without_prefixes = run(engine)
            assert drafter.status().skipped_tokens == 192
    assert first.texts == again.texts == misaligned.texts == without_prefixes.texts == expected.texts
    assert first.proposals == again.proposals == expected.proposals != misaligned.proposals
    assert again.cached == without_prefixes.cached == [0, 0, 0, 32, 64, 96]
    assert (status.cached_tokens, status.skipped_tokens) == (192, 0)
    assert status.feature_bytes == status.feature_rows * 64 * 4  # one hidden state, not three
    assert without_prefixes.length > 0.9 * first.length
    assert misaligned.length < 2


def test_eight_bit_features_under_the_asynchronous_scheduler(lab, colocated):
    expected = colocated("dflash")[0]
    options = setup_of("dflash")
    target = spied(
        lab, "disaggregated", drafter={"eight_bit_features": True}, async_scheduling=True, **options
    )
    with target as engine, lab.drafter(**options) as drafter:
        engine.use(drafter)
        result = run(engine)
        status = drafter.status()
    assert result.texts == expected.texts
    assert result.length == pytest.approx(expected.length, rel=0.05)
    assert status.feature_bytes == status.feature_rows * (64 + 4)


def test_colocated_drafting_at_tensor_parallel_size_2(lab, colocated):
    with spied(lab, "colocated", 2, async_scheduling=True, **setup_of("dspark")) as engine:
        result = run(engine)
        expected = colocated("dspark")[0]
    assert (result.texts, result.length) == (expected.texts, pytest.approx(expected.length, rel=0.02))


@pytest.mark.skipif(ON_GPU, reason="there vLLM shortens by its own budget, after the proposal")
def test_dsparks_confidence_head_shortens_the_same_proposals_in_both_placements(lab, colocated):
    whole = colocated("dspark")[0]
    options = setup_of("dspark", enable_adaptive_verification=True)

    def run_at_one_price(engine):
        engine.take_over_lengths()
        engine.set_prices(draft_pass=0, row=0.3)
        return run(engine)

    with spied(lab, "colocated", **options) as engine:
        local = run_at_one_price(engine)
    with spied(lab, "disaggregated", **options) as engine, lab.drafter(**options) as drafter:
        engine.use(drafter)
        remote = run_at_one_price(engine)
    assert local.texts == remote.texts == whole.texts
    # Each target learns what a confidence stands for from its own batches, so a close call may differ.
    same = [drafts == remote.proposals.get(place) for place, drafts in local.proposals.items()]
    assert sum(same) > 0.8 * len(same)
    assert any(-1 in drafts for drafts in local.proposals.values())
    assert local.rejected < whole.rejected


def republish(method, folder):
    """The same weights as the method's own authors lay theirs out, where `speculators` has its own format."""
    source = Path(TRAINED[method].drafter)
    stored = json.loads((source / "config.json").read_text())
    weights = load_file(source / "model.safetensors")
    config = stored["transformer_layer_config"]
    if method == "eagle3":  # a pickle, without the embedding
        keys = ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids", "norm_before_residual")
        config |= {"architectures": ["LlamaForCausalLM"], **{key: stored[key] for key in keys}}
        renamed = {k.replace("layers.0", "midlayer"): v for k, v in weights.items() if "embed" not in k}
        torch.save(renamed, folder / "pytorch_model.bin")
    else:
        masks = {"mask_token_id": 255, "target_layer_ids": [0, 1, 2]}
        config |= {"architectures": ["DFlashDraftModel"], "block_size": 5, "dflash_config": masks}
        shutil.copy(source / "model.safetensors", folder)
    (folder / "config.json").write_text(json.dumps(config))
    return Pair(TRAINED[method].target, str(folder))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_the_authors_own_formats_propose_the_same(lab, colocated, method, tmp_path):
    options = setup_of(method) | {"pair": republish(method, tmp_path)}
    with spied(lab, "disaggregated", **options) as engine, lab.drafter(**options) as drafter:
        engine.use(drafter)
        assert run(engine).proposals == colocated(method)[0].proposals


@pytest.mark.parametrize("layout", layouts.PUBLISHED)
def test_a_published_layout_drafts_from_the_right_layers_in_both_placements(lab, colocated, layout, tmp_path):
    method, make = layouts.PUBLISHED[layout]
    options = setup_of(method) | {"pair": Pair(TRAINED[method].target, make().save(tmp_path / "drafter"))}
    with spied(lab, "colocated", **options) as engine:
        assert run(engine).proposals == colocated(method)[0].proposals
        assert engine.hosted.status().max_model_len == 1024
    with spied(lab, "disaggregated", **options) as engine, lab.drafter(**options) as drafter:
        engine.use(drafter)
        assert run(engine).proposals == colocated(method)[0].proposals


def test_a_drafter_in_a_folder_of_its_target_proposes_the_same(lab, colocated, tmp_path):
    named = setup_of("eagle3", subfolder="head")
    named["pair"] = Pair(layouts.target_holding(tmp_path / "a", "eagle3", "head"), None)
    with spied(lab, "disaggregated", **named) as engine, lab.drafter(**named) as drafter:
        engine.use(drafter)
        assert run(engine).proposals == colocated("eagle3")[0].proposals
    found = setup_of("dspark") | {
        "pair": Pair(layouts.target_holding(tmp_path / "b", "dspark", "dspark"), None)
    }
    with spied(lab, "colocated", **found) as engine:
        assert run(engine).proposals == colocated("dspark")[0].proposals


def test_a_method_that_is_only_passed_to_vllm_drafts_and_changes_nothing(lab, plain, tmp_path):
    pair = Pair(TRAINED["eagle3"].target, layouts.first_eagle().save(tmp_path / "drafter"))
    with spied(lab, "colocated", pair=pair, speculation={"method": "eagle"}) as engine:
        result = run(engine)
    assert (result.texts, result.rejected > 10) == (plain("eagle3"), True)


def test_a_block_drafter_with_sliding_and_full_layers_proposes_the_same_remotely(lab, colocated, tmp_path):
    options = setup_of("dflash") | {"pair": republish("dflash", tmp_path)}
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 32,
        "use_sliding_window": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with spied(lab, "colocated", **options) as engine:
        expected = run(engine).proposals
    with spied(lab, "disaggregated", **options) as engine, lab.drafter(**options) as drafter:
        engine.use(drafter)
        assert run(engine).proposals == expected != colocated("dflash")[0].proposals


def test_a_remote_head_opens_only_the_files_that_hold_its_tensors(lab, tmp_path):
    """With Qwen3.5's layout: nested configuration, M-RoPE and linear attention. Its layers are junk."""
    from transformers import Qwen3_5Config

    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    }
    sizes = {
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 32,
        "head_dim": 32,
        "num_hidden_layers": 4,
    }
    text = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256, **sizes}
    text |= {"mtp_num_hidden_layers": 1, "rope_parameters": rope}
    Qwen3_5Config(text_config=text, architectures=["Qwen3_5ForConditionalGeneration"]).save_pretrained(
        tmp_path
    )
    layer = {
        "self_attn.q_proj": (128, 64),
        "mlp.gate_proj": (32, 64),
        "mlp.up_proj": (32, 64),
        "mlp.down_proj": (64, 32),
    }
    layer |= {f"self_attn.{name}_proj": (64, 64) for name in "kvo"} | {
        f"self_attn.{n}_norm": (32,) for n in "qk"
    }
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (64,))
    shapes = {f"mtp.layers.0.{name}": shape for name, shape in layer.items()} | {"mtp.fc": (64, 128)}
    shapes |= {f"mtp.{name}": (64,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    shapes |= dict.fromkeys(("lm_head", "model.language_model.embed_tokens"), (256, 64))
    save_file(
        {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "1.safetensors"
    )
    save_file({"model.language_model.layers.0.lm_head_like": torch.zeros(3)}, tmp_path / "2.safetensors")
    with lab.drafter(Pair(str(tmp_path), None), {"method": "mtp"}) as drafter:
        assert drafter.status().kv_blocks > 100
