"""`foredraft trace`, on spans whose times are known."""

import gzip
import json
import random

import pytest
from typer.testing import CliRunner

from foredraft.cli.main import app
from foredraft.telemetry.context import TraceContext
from foredraft.telemetry.export.files import FileExporter
from foredraft.telemetry.records import Interval, RemoteDraft, Round
from foredraft.telemetry.tracing.spans import Choice, RequestTrace, build_spans
from tests.support.browser import rendered

MS, ORIGIN = 10**6, 1_800_000_000 * 10**9 + 1
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J[bold]"
WORDS = ["The", " sky", " is", " green", " blue", HOSTILE]


def request(trace_id, queue, accepted):
    """After `queue` ms and a prefill of 20, each round drafts for 3 ms, transfers for 1, verifies for 6."""

    def at(start, length):
        return Interval(ORIGIN + start * MS, ORIGIN + (start + length) * MS)

    remote = RemoteDraft("answered", "drafter", "node", 1 * MS, 1 * MS, 2 * MS)
    rounds, now = [Round("r", True, 0, 0, 1, 1, at(queue, 20), at(queue + 20, 4), remote)], queue + 24
    for count in accepted:
        rounds.append(
            Round("r", False, 3, count, count + 1, 1, at(now, 6), at(now + 6, 4), remote, [1, 2, 3])
        )
        now += 10
    tokens = [0, *(token for count in accepted for token in (*(1, 2, 3)[:count], 4 + (count == 0)))]
    choice = Choice(rounds, len(tokens), "stop", "", tokens)
    trace = RequestTrace(
        TraceContext(trace_id * 16, "", True, ORIGIN), {}, {"r": choice}, ended_ns=ORIGIN + now * MS
    )
    return build_spans(trace, WORDS.__getitem__)


@pytest.fixture
def folder(tmp_path):
    for replica, spans in (("one", request("aa", 50, [2, 0])), (HOSTILE, request("ab", 500, [3, 3, 1, 2]))):
        FileExporter(tmp_path, 10**8, {"service.name": "f", "service.instance.id": replica}).export([spans])
    return tmp_path


def trace(*words):
    return CliRunner().invoke(app, ["trace", *map(str, words)])


def test_the_summary_splits_time_by_replica_and_ranks_requests(folder):
    summary = json.loads(trace(folder, "--json").stdout)
    assert [(row["trace_id"][:2], row["seconds"], row["tokens"]) for row in summary["slowest"]] == [
        ("ab", 0.564, 14),
        ("aa", 0.094, 5),
    ]
    assert summary["per_position"] == [5 / 6, 4 / 6, 2 / 6]
    expected = {
        "queue": 0.05,
        "prefill": 0.02,
        "draft": 0.006,
        "transfer": 0.002,
        "verify": 0.012,
        "other": 0,
    }
    assert {each["replica"]: each["seconds"] for each in summary["replicas"]}["one"] == expected


def test_a_collectors_export_in_any_order_and_batching_gives_the_same(folder, tmp_path_factory):
    groups = [
        {
            "resource": group["resource"],
            "scopeSpans": [{"spans": [span | {"endTimeUnixNano": int(span["endTimeUnixNano"])}]}],
        }
        for path in folder.iterdir()
        for group in json.loads(path.read_text())["resourceSpans"]
        for span in group["scopeSpans"][0]["spans"]
    ]
    random.Random(0).shuffle(groups)
    lines = [
        '{"resourceMetrics": []}',
        *(json.dumps({"resourceSpans": groups[start::4]}) for start in range(4)),
    ]
    (export := tmp_path_factory.mktemp("collector") / "spans.json.gz").write_bytes(
        gzip.compress("\r\n".join(lines).encode())
    )
    for words in ((), ("--id", "abab")):
        assert trace(export, "--json", *words).stdout == trace(folder, "--json", *words).stdout


def test_one_request_shows_each_rounds_tokens_and_no_control_character(folder):
    shown = trace(folder, "--id", "AAAA").stdout
    assert "2/3  sky is[ green] blue" in shown
    assert "0/3 [ sky is green]</script><img src=x onerror=alert(1)>\\x1b[2J[bold]" in shown
    assert "\x1b" not in shown + trace(folder).stdout


def test_a_torn_last_line_is_skipped_with_a_note(folder):
    path = next(folder.iterdir())
    path.write_text(path.read_text() + path.read_text()[:200])
    result = trace(folder, "--json")
    assert (json.loads(result.stdout)["requests"], "last line, which is cut short" in result.stderr) == (
        2,
        True,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("absent",), "No such file"),
        (("", "--id", "ffff"), "no request of trace ffff"),
        (("", "--id", "xyz"), "hexadecimal"),
    ],
)
def test_what_cannot_be_shown_is_named(folder, words, message):
    result = trace(folder / words[0], *words[1:])
    assert (result.exit_code, message in result.stderr) == (1, True)


@pytest.mark.engine
def test_the_page_draws_without_errors_or_network_and_keeps_text_as_text(folder):
    page = folder / "page.html"
    assert trace(folder, "--html", page).exit_code == 0
    body = rendered(page)
    assert body.count('class="plot-container') == 4
    assert "<img" not in body
    assert "&lt;img src=x" in body
