"""Which model a request means, and what `/v1/models` lists."""

from types import SimpleNamespace

import pytest

from foredraft.cluster.config import parse_config
from foredraft.cluster.config.model_names import served_names
from foredraft.deployments.gateway.catalogue import choose_model, list_models
from foredraft.deployments.messages import RefusalError


def model(name, env=None, **engine_args):
    config = parse_config({"model": name, "target": {"engine_args": engine_args, "env": env}})
    return SimpleNamespace(
        app=name, config=config, names=served_names(config), names_in_service=(), max_model_len=512
    )


PLAIN = model("org/plain")
TUNED = model("org/base", served_model_name=["base", "alias"], lora_modules=["sql=/adapters/sql"])


def refusal(request, models, absent=()):
    with pytest.raises(RefusalError) as caught:
        choose_model(request, models, absent)
    return caught.value.status, str(caught.value)


@pytest.mark.parametrize(("name", "chosen"), [("org/plain", PLAIN), ("alias", TUNED), ("sql", TUNED)])
def test_any_served_name_chooses_its_application(name, chosen):
    assert choose_model({"model": name}, [PLAIN, TUNED], ()) is chosen


def test_an_unknown_model_is_a_404_with_the_others_and_with_what_is_not_running():
    status, message = refusal({"model": "org/base"}, [PLAIN, TUNED], ["third"])
    assert status == 404
    assert "org/plain, base, alias, sql" in message
    assert "not running: third" in message


@pytest.mark.parametrize("name", [None, "", 5, ["org/plain"]])
def test_a_request_that_names_no_model_needs_an_endpoint_that_can_only_ever_mean_one(name):
    assert choose_model({"model": name}, [PLAIN], ()) is PLAIN
    assert refusal({"model": name}, [PLAIN, TUNED])[0] == 400
    assert refusal({"model": name}, [PLAIN], ["second"])[0] == 400


def test_a_door_without_any_model_says_to_try_again():
    assert refusal({"model": "a"}, [], ["first"])[0] == 503


def test_a_target_that_skips_vllms_check_of_the_name_still_gets_any():
    lenient = model("org/plain", env={"VLLM_SKIP_MODEL_NAME_VALIDATION": True})
    assert choose_model({"model": "anything"}, [lenient], ()) is lenient


def test_an_adapter_is_listed_under_its_base():
    cards = list_models([PLAIN, TUNED])["data"]
    assert [(card["id"], card["root"], card["parent"]) for card in cards] == [
        ("org/plain", "org/plain", None),
        ("base", "org/base", None),
        ("alias", "org/base", None),
        ("sql", "/adapters/sql", "base"),
    ]


def test_a_name_is_not_called_unknown_while_a_running_application_has_yet_to_describe_itself():
    with pytest.raises(RefusalError) as caught:
        choose_model({"model": "sql"}, [PLAIN], ["tuned"], is_unsure=True)
    assert caught.value.status == 503


def test_during_a_rollout_the_list_has_what_the_targets_serve():
    renamed = model("org/base", served_model_name="new")
    renamed.names_in_service = ["old"]
    assert [card["id"] for card in list_models([renamed])["data"]] == ["old"]
