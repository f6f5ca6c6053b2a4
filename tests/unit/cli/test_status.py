"""What `foredraft status` prints, given a status that a stand-in serves on loopback."""

import json

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.cli.status.sentences import problems
from foredraft.cluster.policies.shortfall import Shortfall
from foredraft.cluster.status import Status
from tests.support.released import FIRST_RELEASE
from tests.support.serving import free_port
from tests.unit.cli.loopback import stand_in_server

ROUTE = "/foredraft/status"


def released_status():
    return json.loads((FIRST_RELEASE / "status.json").read_text())


def fleet_status():
    """A disaggregated application with an alarm, a failure, and a replica of each kind that is starting."""
    status = released_status()
    on_gpus = {"hardware": "mi300x", "gpus": 8, "drafter": "dddd1111"}
    healthy = status["targets"][0] | on_gpus
    healthy["capacity"] = {"tokens_per_second": 5200.4, "batch": 48, "limit": "tpot"}
    healthy["demand_tokens_per_second"] = 4100.0
    broken = healthy | {
        "id": "bbbb2222",
        "state": "PENDING_MIGRATION",
        "proposal_length": 0,
        "length_reason": "the drafter is broken",
    }
    starting = {
        "id": "ssss3333",
        "deployment": "Target",
        "state": "STARTING",
        "hardware": "mi300x",
        "gpus": 8,
        "node": None,
        "host": None,
        "pid": None,
    }
    drafter = {
        "id": "dddd1111",
        "deployment": "Drafter",
        "state": "RUNNING",
        "hardware": "mi300x",
        "gpus": 0.5,
        "node": "0123456789",
        "host": "10.0.0.2",
        "pid": 7,
        "port": 4000,
        "targets": {"uwry90ey": "a", "bbbb2222": "a"},
        "requests": 17,
        "kv_blocks_used": 250,
        "kv_blocks": 1000,
        "slots": 64,
        "busy_seconds": 1.5,
        "evictions": 3,
        "passes": 10,
        "shared_passes": 5,
        "feature_rows": 0,
        "feature_bytes": 0,
        "cached_tokens": 0,
        "skipped_tokens": 0,
        "overlap": {"hits": 86, "misses": 14, "fan_out": 3},
    }
    starting_drafter = starting | {"id": "ssss4444", "deployment": "Drafter", "gpus": 0.5}
    demand = "demand is 1.58 replicas' capacity, +0.20 of growth, x1.20 of headroom"
    return status | {
        "placement": "disaggregated",
        "targets": [healthy, broken, starting],
        "drafters": [drafter, starting_drafter],
        "scaling": {
            "Target": {"replicas": 3, "reason": demand},
            "Drafter": {"replicas": 1, "reason": "idle"},
        },
        "alarms": ["bbbb2222: the drafter is broken: next to none of its drafts are accepted"],
        "waiting": ["Target: 1 replica waiting for 8 GPUs on one mi300x node"],
        "failures": ["Drafter: out of memory"],
        "routing": {
            "requests_by_reason": {"shortest wait": 1200, "cached prefix": 1},
            "last": "shortest wait: uwry90ey, expecting 0.84 s",
        },
        "ongoing_requests": 17,
        "rejected_requests": 2,
    }


@pytest.fixture
def server():
    with stand_in_server() as stand_in:
        yield stand_in


@pytest.fixture
def show(server, monkeypatch):
    """Serve a status, and return what the command prints of it on a wide terminal."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(status, *options):
        server.answer_json(ROUTE, status)
        result = CliRunner().invoke(app, ["status", "--address", server.url, *options])
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def unwrapped(text):
    """The text on one line, with one space between words."""
    return " ".join(text.split())


def test_the_first_releases_status_is_explained(show):
    text = unwrapped(show(released_status()))
    for phrase in (
        "The application default is ready.",
        "target model HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "uwry90ey running cpu 7ff482 0 3.74 45%",  # 1 + 832 / 304, and 832 / 1861
        "Target uwry90ey proposes 6 drafts a round. Reason: at batch 1, 3.87 tokens in 260.2 ms",
        "is asked for 10 tokens a second, and can serve 12.",
        "Even a lone request misses the latency objectives",
        'routed 13 requests by the rule "only replica"',
        "mean accepted length Tokens gained a round",
    ):
        assert phrase in text
    for absent in ("Needs attention", "Drafter replicas", "Scaling", "evictions", "without figures"):
        assert absent not in text


def test_a_fleets_replicas_are_listed_whether_they_answered_or_not(show):
    rows = [unwrapped(line) for line in show(fleet_status()).splitlines()]
    assert "uwry90ey running 8x mi300x 7ff482 0 3.74 45% dddd1111" in rows
    assert "ssss3333 starting 8x mi300x -" in rows
    assert "dddd1111 running 0.5x mi300x 012345 17 2 25% 3" in rows
    assert "ssss4444 starting 0.5x mi300x -" in rows


def test_each_decision_comes_with_its_reason(show):
    text = unwrapped(show(fleet_status()))
    for phrase in (
        "Target bbbb2222 proposes no drafts, and so decodes plainly. Reason: the drafter is broken.",
        "The pool Target wants 3 replicas. Reason: demand is 1.58 replicas' capacity",
        "The pool Drafter wants 1 replica. Reason: idle.",
        "Drafter dddd1111 had 86% of its proposals ready in advance.",
        'routed 1,200 requests by the rule "shortest wait"',
        "at batch 48, and is limited by the time per output token",
    ):
        assert phrase in text
    assert text.count("slo.tpot_ms") == 1  # two targets have that limit


def test_problems_come_before_the_tables_and_say_what_to_do(show):
    problems, _ = unwrapped(show(fleet_status())).split("Target replicas")
    for phrase in (
        "FAILED: Drafter: out of memory `serve status`",
        "ALARM on target bbbb2222: the drafter is broken",
        "foredraft check",
        "1 replica waiting for 8 GPUs on one mi300x node",
        "foredraft plan",
    ):
        assert phrase in problems


@pytest.mark.parametrize("make_status", [released_status, fleet_status])
def test_it_fits_80_columns_without_cutting_an_id_short(show, make_status):
    status = make_status() | {"model": "/models/" + "long" * 30}
    text = show(status)
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    for replica in status["targets"] + status["drafters"]:
        assert f"\n  {replica['id']}  " in text


def test_plain_decoding_has_no_proposal_length_to_explain(show):
    text = show(released_status() | {"method": "none", "drafter_model": None})
    assert "plain decoding, without speculation" in text
    assert "proposes" not in text


def test_an_application_without_targets_says_so(show):
    text = unwrapped(show(released_status() | {"ready": False, "rehearsal": True, "targets": []}))
    assert "is not ready" in text
    assert "rehearsed on the CPU" in text
    assert "There are none." in text


def test_a_later_releases_keys_and_values_are_shown_or_passed_over(show):
    status = released_status() | {
        "placement": "federated",
        "weather": {"steps": 3},
        "alarms": ["a: too hot"],
    }
    status["targets"][0]["capacity"] |= {"limit": "power", "watts": 750}
    text = unwrapped(show(status))
    assert "placement federated" in text
    assert "limited by power." in text
    assert "ALARM on target a: too hot. Target replicas" in text


def test_a_status_of_an_unknown_shape_is_shown_as_json(show):
    status = released_status()
    del status["routing"]
    assert json.loads(show(status)) == status


def test_a_report_that_lacks_a_field_is_not_taken_for_a_replica_that_did_not_answer():
    status = released_status()
    del status["targets"][0]["dropped_spans"]
    with pytest.raises(ValidationError, match="dropped_spans"):
        Status.model_validate(status)


def test_json_is_what_the_server_sent_in_its_order(show):
    status = {"first": [1.5]} | fleet_status()
    assert json.dumps(json.loads(show(status, "--json"))) == json.dumps(status)


def test_a_servers_text_cannot_drive_the_terminal(show):
    clear = "\x1b[2J"
    status = fleet_status() | {"app": clear, "model": clear, "failures": [clear]}
    status["targets"][0] |= {"id": clear, "length_reason": clear}
    text = show(status)
    assert "\x1b" not in text
    assert "FAILED: \\x1b[2J" in text


def test_the_key_is_sent_and_the_url_may_end_in_v1(server):
    server.answer_json(ROUTE, released_status())
    result = CliRunner().invoke(app, ["status", "--address", f"{server.url}/v1/", "--api-key", "sesame"])
    assert result.exit_code == 0
    assert server.received[0].headers["authorization"] == "Bearer sesame"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, b"no key"), "answered 401 'no key'"),
        ((200, b"<html>"), "no Foredraft status at"),
        ((200, b'{"status": "ok"}'), "the answer lists no targets"),
        ((200, b"[]"), "is not Foredraft's"),
    ],
)
def test_another_answer_fails_with_the_cause(server, answer, message):
    server.answers[ROUTE] = lambda body: answer
    result = CliRunner().invoke(app, ["status", "--address", server.url])
    assert result.exit_code == 1
    assert message in result.stderr


def test_a_server_that_is_away_fails_with_its_url():
    url = f"http://127.0.0.1:{free_port()}"
    result = CliRunner().invoke(app, ["status", "--address", url])
    assert result.exit_code == 1
    assert f"no Foredraft status at {url}: cannot connect" in result.stderr


def test_a_missed_slo_is_a_problem_that_names_its_cause_and_the_remedy():
    status = released_status()
    shortfall = Shortfall("prompts", 0.12)
    decision = {"shortfall": shortfall.cause, "shortfall_reason": shortfall.explanation}
    status["scaling"] = {"Target": {"replicas": 2, "reason": "idle", **decision}}
    (problem,) = problems(Status.model_validate(status))
    assert "12.0% of requests have a prompt that takes longer" in problem.statement
    assert "More replicas cannot help" in problem.detail
