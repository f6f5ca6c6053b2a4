"""Which of the hub's faults may pass. The hub is a stand-in on loopback, and its library is the real one."""

from pathlib import Path

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.errors import DeployError, PassingError
from foredraft.cluster.placement.pools import deployment_specs
from foredraft.cluster.placement.seating import place
from foredraft.deployments.startup.refusal import refuse_for_cluster
from foredraft.drafters.checkpoints.checkpoint import Checkpoint
from foredraft.drafters.checkpoints.download import download
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import review
from foredraft.engine.causes import Outlook, cause_of
from tests.support.hub import NAME, stand_in_hub
from tests.support.models import CHECKPOINTS

FOLDER = CHECKPOINTS / "target"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the library's own pauses between tries
    with stand_in_hub(FOLDER, tmp_path) as hub:
        yield hub


def config_of(model):
    return parse_config({"model": model, "speculation": "none", "hardware": "cpu"})


def refusal_of(model):
    with pytest.raises(DeployError) as raised:
        review(Pair.open(config_of(model), Path())).require()
    return raised.value


@pytest.mark.parametrize(("status", "may_pass"), [(429, True), (503, True), (401, False)])
def test_the_hubs_answer_says_whether_a_refusal_may_pass(hub, status, may_pass):
    hub.status = status
    refusal = refusal_of(NAME)
    assert f"answered {status}" in str(refusal)
    assert isinstance(refusal, PassingError) == may_pass


def test_a_mirror_that_answers_a_bare_404_for_a_file_that_the_model_lacks_still_serves_it(hub):
    hub.is_mirror = True
    checkpoint = Checkpoint("model", NAME)
    download(checkpoint)
    assert checkpoint.has_local_weights()
    assert checkpoint.file("params.json") is None
    hub.status = 503  # and the cache has no record that the file is absent
    assert checkpoint.file("params.json") is None


@pytest.mark.parametrize("name", ["s3://bucket/model", "org/model:Q4_K_M", str(FOLDER / "model.safetensors")])
def test_a_model_that_only_vllm_resolves_is_left_to_it(hub, name):
    download(Checkpoint("model", name))
    assert not hub.requests


def test_nothing_is_downloaded_while_the_hub_is_switched_off(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    download(Checkpoint("model", NAME))
    assert not hub.requests


def test_a_cache_in_mistrals_format_needs_no_hub(hub):
    checkpoint = Checkpoint("model", NAME)
    (checkpoint.file("config.json").parent / "consolidated.safetensors").touch()
    hub.requests.clear()
    download(checkpoint)
    assert not hub.requests


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_model_that_the_hub_lacks_is_refused_for_good(hub, is_mirror):
    hub.is_mirror = is_mirror
    refusal = refusal_of("stand-in/other")
    assert "answered 404; check the spelling" in str(refusal)
    assert not isinstance(refusal, PassingError)


def test_so_is_any_that_is_not_downloaded_while_the_hub_is_switched_off(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refusal = refusal_of(NAME)
    assert "HF_HUB_OFFLINE" in str(refusal)
    assert not isinstance(refusal, PassingError)


def test_the_builder_leaves_an_absent_hub_to_the_replicas_unless_told_otherwise(hub):
    hub.status = 503
    config = config_of(NAME)
    wanted = deployment_specs(config, [])
    refuse_for_cluster(config, wanted, place(wanted, []), None, Path.cwd())
    with pytest.raises(PassingError, match="answered 503"):
        refuse_for_cluster(config, wanted, place(wanted, []), None, Path.cwd(), needs_hub=True)


def test_a_broken_download_may_pass_and_a_full_cache_needs_no_hub(hub):
    checkpoint = Checkpoint("model", NAME)
    hub.breaks_downloads = True
    with pytest.raises(PassingError):
        download(checkpoint)
    hub.breaks_downloads = False
    download(checkpoint)

    hub.status = 503
    hub.requests.clear()
    download(checkpoint)
    for name in ("model.safetensors", "tokenizer.json"):
        assert checkpoint.file(name).read_bytes() == (FOLDER / name).read_bytes()
    assert not hub.requests
    with pytest.raises(PassingError):
        checkpoint.require_hub()


@pytest.mark.parametrize(
    ("name", "status", "outlook"), [(NAME, 503, Outlook.HUB_AWAY), ("stand-in/other", None, Outlook.LASTING)]
)
def test_an_engines_own_download_is_judged_by_what_the_library_raises(hub, name, status, outlook):
    from huggingface_hub import snapshot_download

    hub.status = status
    with pytest.raises(OSError, match=r"Hub|404") as raised:
        snapshot_download(name)
    wrapped = ValueError("Invalid repository ID or local directory specified")  # as vLLM passes it on
    wrapped.__cause__ = raised.value
    assert cause_of(wrapped).outlook is outlook
