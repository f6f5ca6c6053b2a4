"""`foredraft trace` with tags, groups, times, response ids and causes, on requests whose times are known."""

import json
import signal
import subprocess
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.cli.trace import sources
from foredraft.cluster.config import Slo, Tracing
from foredraft.telemetry.analysis.search import Findings, Search, SearchScope, encode_findings, search_node
from foredraft.telemetry.context import Failover, start_trace
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.records import Interval, RemoteDraft, Round
from foredraft.telemetry.tags import baggage_with
from foredraft.telemetry.tracing.budget import TOTALS_ONLY, Detail
from foredraft.telemetry.tracing.gathered import Choice, RequestTrace
from foredraft.telemetry.tracing.outcome import sum_up
from foredraft.telemetry.tracing.spans import build_spans
from foredraft.telemetry.tracing.tracer import Tracer
from tests.support.browser import rendered
from tests.support.serving import BIN
from tests.unit.telemetry.known_request import serve_request

MS = 10**6
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J[bold]\n%{x}"
SLO = Slo(ttft_ms=100, tpot_ms=5)


def write(
    folder,
    tags=None,
    accepted=3,
    queue_ms=10,
    prefill_ms=20,
    late_rounds=0,
    looked_up=0,
    detail=TOTALS_ONLY,
    failover=None,
    ago_seconds=0,
    response_id="cmpl-1",
    application="llm",
    headers=None,
):
    """Write a request of 20 rounds of 10 ms, where 4 tokens a round are usual.

    A late round takes 40 more, and has only the `looked_up` drafts of a lookup, which are all right.
    """
    start = time.time_ns() - ago_seconds * 10**9
    now = start + queue_ms * MS
    records = []
    for step in range(21):
        verified = now + (8 if step else prefill_ms) * MS
        is_late = step < late_rounds
        drafted = verified + (42 if is_late else 2) * MS
        is_looked_up = 0 < step <= late_rounds and looked_up > 0
        if is_looked_up:
            proposed = looked_up
            kept = looked_up
        else:
            proposed = 4 if step > late_rounds else 0
            kept = min(accepted, proposed)
        remote = RemoteDraft("timeout") if is_late else None
        times = (Interval(now, verified), Interval(verified, drafted))
        records.append(Round("r", not step, proposed, kept, kept + 1, 8, *times, remote, copied=is_looked_up))
        now = drafted

    context = start_trace({"baggage": baggage_with(tags or {})} | (headers or {}), 1)
    request = RequestTrace(
        replace(context, received_ns=start, failover=failover),
        {"gen_ai.response.id": response_id, "gen_ai.response.model": "served", "foredraft.method": "eagle3"},
        {"r": Choice(records, delivered=sum(record.committed for record in records), finish_reason="stop")},
        ended_ns=verified,
        taken_ns=start + (failover.lost_ns if failover else MS),
    )
    spans = build_spans(request, None, detail, sum_up(request, SLO, usual_length=4))
    resource = {"service.name": "f", "service.instance.id": "one", "foredraft.application": application}
    FileExporter(folder, 10**8, resource).export([spans])
    return context.trace_id


def trace(*words):
    return CliRunner().invoke(app, ["trace", *map(str, words)], catch_exceptions=False)


def as_json(*words):
    return json.loads(trace(*words, "--json").stdout)


@pytest.fixture
def teams(tmp_path):
    write(tmp_path, {"team": "code", "tier": "paid"})
    write(tmp_path, {"team": "code", "tier": "free"}, queue_ms=500)
    write(tmp_path, {"team": HOSTILE, "tier": "paid"}, accepted=0)
    write(tmp_path, ago_seconds=7200)
    return tmp_path


def test_groups_have_acceptance_speed_and_attainment_with_the_worst_first(teams):
    hostile, untagged, code = as_json(teams, "--by", "team")["groups"]
    assert code == {
        "value": "code",
        "requests": 2,
        "failed": 0,
        "rounds": 40,
        "acceptance_rate": 0.75,
        "mean_accepted_length": 4,
        "per_position": [1, 1, 1, 0],
        "median_ttft_seconds": 0.03,
        "p95_ttft_seconds": 0.52,
        "tokens_per_second": 400,
        "slo_attainment": 0.5,
    }
    assert (hostile["value"], hostile["tokens_per_second"], hostile["slo_attainment"]) == (HOSTILE, 100, 0)
    assert untagged["value"] is None


@pytest.mark.parametrize(("key", "value"), [("model", "served"), ("replica", "one"), ("method", "eagle3")])
def test_requests_are_grouped_by_what_served_them_unless_a_tag_is_meant(tmp_path, key, value):
    write(tmp_path, {key: "a tag"})
    assert [group["value"] for group in as_json(tmp_path, "--by", key)["groups"]] == [value]
    assert [group["value"] for group in as_json(tmp_path, "--by", f"tag:{key}")["groups"]] == ["a tag"]


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        (("--tag", "tier=paid"), 2),
        (("--tag", "tier=paid", "--tag", "team=code"), 1),
        (("--tag", f"team={HOSTILE}"), 1),
        (("--since", "10m"), 3),
        (("--since", "90 Minutes"), 3),
        (("--since", "1h 30m 3600s"), 4),
        (("--since", "2020-01-01 10:00+02:00"), 4),
    ],
)
def test_filters_choose_requests(teams, options, requests):
    assert as_json(teams, *options)["requests"] == requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--since", "10"), "--since takes a duration"),
        (("--since", "500ms"), "--since takes a duration"),
        (("--tag", "team"), "--tag takes KEY=VALUE"),
        (("--tag", "team=none"), "holds no request that --since and --tag let through"),
        (("--follow", "--by", "team"), "--follow and --by cannot be used together"),
        (("--address", "http://127.0.0.1:1"), "a path and --address cannot be used together"),
        (("--id", "cmpl-"), "fits 4 replies"),
        (("--id", "cmpl-2"), "holds no reply with the id 'cmpl-2'"),
    ],
)
def test_a_mistake_is_named(teams, options, message):
    result = trace(teams, *options)
    assert (result.exit_code, message in result.stderr) == (1, True), result.stderr


def test_a_response_id_finds_its_own_request_in_a_callers_trace(tmp_path):
    caller = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    write(tmp_path, response_id="chatcmpl-Ab", headers=caller)
    write(tmp_path, response_id="chatcmpl-Ab2", headers=caller, accepted=1)
    (request,) = as_json(tmp_path, "--id", "chatcmpl-Ab")["requests"]
    assert request["output_tokens"] == 81
    assert [(step["kind"], step["rounds"]) for step in request["steps"]] == [
        ("prefill", 0),
        ("merged_rounds", 20),
    ]
    assert "1-20" in trace(tmp_path, "--id", "chatcmpl-Ab").stdout
    assert len(as_json(tmp_path, "--id", "aaaa")["requests"]) == 2


@pytest.mark.parametrize(
    ("request_options", "cause", "evidence"),
    [
        ({"queue_ms": 900}, "queueing", "1.0 ms to reach its target, and 899.0 ms there"),
        ({"prefill_ms": 1500}, "prefill", "took 1.50 s"),
        (
            {"accepted": 0},
            "low acceptance",
            "0 of 80 drafts were accepted, for 1.00 tokens a round where 4.00",
        ),
        ({"late_rounds": 10}, "late drafter", "in 10 of 20 rounds, and was waited for 420.0 ms"),
        (
            {"queue_ms": 2010, "failover": Failover(2, 2000 * MS)},
            "failover",
            "lost a target, which cost 2.00 s",
        ),
        (
            {"queue_ms": 3010, "failover": Failover(2, 3000 * MS, ttft_ns=2900 * MS)},
            "queueing",
            "first token took 2.90 s",
        ),
        ({}, "decoding", "81 tokens took 20 rounds of 10.0 ms"),
        # It missed only the TPOT, so its wait is beside the point, though that was longer.
        ({"accepted": 0, "queue_ms": 79, "prefill_ms": 1}, "low acceptance", "0 of 80"),
    ],
)
def test_the_likeliest_cause_is_named_with_its_evidence(tmp_path, request_options, cause, evidence):
    trace_id = write(tmp_path, **request_options)
    (slowest,) = as_json(tmp_path)["slowest"]
    assert slowest["cause"]["name"] == cause
    assert evidence in slowest["cause"]["evidence"]
    assert f"{cause}: {slowest['cause']['evidence']}" in trace(tmp_path, "--id", trace_id).stdout


@pytest.mark.parametrize(
    ("late_rounds", "looked_up", "accepted", "spared_rounds"),
    [
        (10, 0, 3, 7.5),
        (10, 1, 3, 5),
        (19, 3, 3, 0),  # its lookups did as well as the drafter would have
        (19, 0, 0, 14.25),  # one round says too little, so the usual acceptance is taken
    ],
)
def test_a_late_drafter_costs_its_wait_and_the_rounds_that_no_lookup_made_up_for(
    tmp_path, late_rounds, looked_up, accepted, spared_rounds
):
    write(tmp_path, late_rounds=late_rounds, looked_up=looked_up, accepted=accepted, detail=Detail(3000))
    expected = pytest.approx(late_rounds * 0.042 + spared_rounds * 0.008)
    assert as_json(tmp_path)["slowest"][0]["cause"]["seconds"] == expected

    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text().replace("foredraft.total.", "x."))  # as in an earlier release
    assert as_json(tmp_path)["slowest"][0]["cause"]["seconds"] == expected


def test_lookups_in_a_drafters_absence_do_not_hide_its_low_acceptance(tmp_path):
    write(tmp_path, late_rounds=1, looked_up=20, accepted=0)
    cause = as_json(tmp_path)["slowest"][0]["cause"]
    assert cause["name"] == "low acceptance"
    assert "1.00 tokens a round where 4.00 is usual" in cause["evidence"]


def test_a_tag_stays_text_in_a_terminal(tmp_path):
    trace_id = write(tmp_path, {"team": HOSTILE})
    shown = trace(tmp_path, "--id", trace_id).stdout
    assert r"team=</script><img src=x onerror=alert(1)>\x1b[2J[bold]\n%{x}" in shown
    assert "\x1b" not in shown + trace(tmp_path, "--by", "team").stdout


@pytest.mark.engine
def test_the_page_draws_the_groups_and_keeps_a_tag_as_text(teams):
    page = teams / "page.html"
    assert trace(teams, "--by", "team", "--html", page).exit_code == 0
    body = rendered(page)
    assert body.count('class="plot-container') == 4
    assert ">400.0</text>" in body
    assert ">50.0%</text>" in body
    assert "<img" not in body
    assert "<td>&lt;/script&gt;&lt;img src=x" in body


@pytest.mark.engine
def test_following_shows_each_request_once_as_it_ends_even_if_its_line_comes_in_pieces(tmp_path):
    write(tmp_path, {"team": "code"}, ago_seconds=3)
    words = [BIN / "foredraft", "trace", tmp_path, "--follow", "--json", "--tag", "team=code"]
    with subprocess.Popen(
        words,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as command:
        try:
            assert command.stderr.readline().startswith("Following")
            staging = tmp_path.with_name(f"{tmp_path.name}-staging")
            in_pieces = write(staging, {"team": "code"})
            (line,) = [path.read_bytes() for path in staging.iterdir()]
            with (tmp_path / "growing.jsonl").open("wb", buffering=0) as file:
                file.write(line[:100])
                write(tmp_path, {"team": "other"})
                whole = write(tmp_path, {"team": "code"})
                assert json.loads(command.stdout.readline())["trace_id"] == whole
                file.write(line[100:])
            assert json.loads(command.stdout.readline())["trace_id"] == in_pieces
        finally:
            command.send_signal(signal.SIGINT)
        assert (*command.communicate(timeout=30), command.returncode) == ("", "", 0)


def scope_of(folder, most_requests=10, shows_text=False):
    return SearchScope([folder], {"llm"}, most_requests, shows_text)


@pytest.mark.parametrize("has_a_key", [True, False])
def test_a_node_gives_captured_text_only_behind_a_key(tmp_path, has_a_key):
    tracer = Tracer(Tracing(directory=tmp_path, capture_text=True), replica={})
    trace_id = serve_request(tracer, text="a secret")
    tracer.close()
    line = search_node("node", scope_of(tmp_path, shows_text=has_a_key), Search(trace_id=trace_id))
    assert [word in line for word in (b"a secret", b"accepted_tokens")] == [has_a_key] * 2
    assert (b"no API key" in line, b"foredraft.round" in line) == (not has_a_key, True)


def test_a_node_gives_only_its_applications_requests_and_then_only_new_ones(tmp_path):
    def search(**fields):
        return json.loads(search_node("node", scope_of(tmp_path, most_requests=10), Search(**fields)))

    first = write(tmp_path)
    of_another = write(tmp_path, application="another")
    found = search(offsets_by_node={})
    assert [request["trace_id"] for request in found["requests"]] == [first]
    assert "spans" not in search(trace_id=of_another)

    second = write(tmp_path)
    found = search(offsets_by_node={"node": found["offsets"]})
    assert [request["trace_id"] for request in found["requests"]] == [second]


def test_a_node_with_too_many_requests_cuts_every_nodes_at_the_same_time(tmp_path, monkeypatch):
    """The post to the gateway is a stand-in. tests/served/door has the real one."""
    for node, minutes_ago in {"busy": [1, 2, 3, 4, 9], "quiet": [1, 8]}.items():
        for minutes in minutes_ago:
            write(tmp_path / node, {"node": node}, ago_seconds=60 * minutes)

    async def post(source, search):
        lines = [
            search_node(node, scope_of(tmp_path / node, most_requests=3), search)
            for node in ("busy", "quiet")
        ]
        return b"".join([*lines, encode_findings(Findings("gone", failure="it did not answer"))])

    monkeypatch.setattr(sources.ClusterSource, "_post", post)
    summary = as_json("--address", "http://127.0.0.1:1", "--by", "node")
    assert {group["value"]: group["requests"] for group in summary["groups"]} == {"busy": 3, "quiet": 1}
    assert summary["notes"][0] == "Node gone is left out: it did not answer"
    assert "too many requests to fetch" in summary["notes"][1]
