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
from foredraft.telemetry.tracing.gathered import Choice, RequestTrace
from foredraft.telemetry.tracing.spans import build_spans
from tests.support.browser import rendered
from tests.support.released import RELEASED

MS = 10**6
ORIGIN_NS = 1_800_000_000 * 10**9 + 1  # too precise for a float
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J[bold]"
WORDS = ["The", " sky", " is", " green", " blue", HOSTILE]  # by token id
PROPOSAL = [1, 2, 3]


def interval(start_ms, length_ms):
    start = ORIGIN_NS + start_ms * MS
    return Interval(start, start + length_ms * MS)


def make_record(start_ms, verify_ms, proposal, accepted):
    """A step, after whose verify a remote drafter takes 4 ms, of which 1 is transfer."""
    return Round(
        request="r",
        prefill=not proposal,
        proposed=len(proposal),
        accepted=accepted,
        committed=accepted + 1,
        batch_size=1,
        verify=interval(start_ms, verify_ms),
        next_draft=interval(start_ms + verify_ms, 4),
        remote=RemoteDraft("answered", "drafter", "node", transfer_ns=MS, queue_ns=MS, compute_ns=2 * MS),
        proposal=proposal,
    )


def make_spans(trace_id, queue_ms, accepted_by_round):
    """After its queue and a prefill of 20 ms, each round drafts for 3, transfers for 1 and verifies for 6."""
    records = [make_record(queue_ms, verify_ms=20, proposal=[], accepted=0)]
    token_ids = [WORDS.index("The")]
    now_ms = queue_ms + 24
    for accepted in accepted_by_round:
        records.append(make_record(now_ms, verify_ms=6, proposal=PROPOSAL, accepted=accepted))
        targets_word = " blue" if accepted else HOSTILE
        token_ids += [*PROPOSAL[:accepted], WORDS.index(targets_word)]
        now_ms += 10

    trace = RequestTrace(
        TraceContext(trace_id, parent_id="", sampled=True, received_ns=ORIGIN_NS),
        attributes={},
        choices={"r": Choice(records, delivered=len(token_ids), finish_reason="stop", token_ids=token_ids)},
        ended_ns=ORIGIN_NS + now_ms * MS,
    )
    return build_spans(trace, token_text=lambda token: WORDS[token])


@pytest.fixture
def folder(tmp_path):
    """Two replicas' files, with one request in each."""
    spans_by_replica = {
        "one": make_spans("aa" * 16, queue_ms=50, accepted_by_round=[2, 0]),
        HOSTILE: make_spans("ab" * 16, queue_ms=500, accepted_by_round=[3, 3, 1, 2]),
    }
    for replica, spans in spans_by_replica.items():
        resource = {"service.name": "f", "service.instance.id": replica}
        FileExporter(tmp_path, max_bytes=10**8, resource=resource).export([spans])
    return tmp_path


@pytest.fixture
def line(folder):
    """One whole trace, as its file holds it."""
    return min(folder.iterdir()).read_bytes()


def trace(*words):
    return CliRunner().invoke(app, ["trace", *map(str, words)])


def test_the_summary_splits_time_by_replica_and_ranks_requests(folder):
    summary = json.loads(trace(folder, "--json").stdout)
    assert [(row["trace_id"], row["seconds"], row["tokens"]) for row in summary["slowest"]] == [
        ("ab" * 16, 0.564, 14),
        ("aa" * 16, 0.094, 5),
    ]
    assert summary["per_position"] == [5 / 6, 4 / 6, 2 / 6]

    replicas = {replica["replica"]: replica for replica in summary["replicas"]}
    assert set(replicas) == {"one", HOSTILE}  # and not the drafter
    assert replicas["one"]["seconds"] == {
        "queue": 0.05,
        "prefill": 0.02,
        "draft": 0.006,
        "transfer": 0.002,
        "verify": 0.012,
        "other": 0,
    }


def one_span_a_group(folder):
    """Yield each span in a group of its own, and with its end as a number rather than a string."""
    for path in folder.iterdir():
        for group in json.loads(path.read_bytes())["resourceSpans"]:
            (scope,) = group["scopeSpans"]
            for span in scope["spans"]:
                span["endTimeUnixNano"] = int(span["endTimeUnixNano"])
                yield {"resource": group["resource"], "scopeSpans": [{"spans": [span]}]}


@pytest.mark.parametrize("options", [(), ("--id", "abab")])
def test_a_collectors_export_in_any_order_and_batching_gives_the_same(folder, tmp_path_factory, options):
    groups = list(one_span_a_group(folder))
    random.Random(0).shuffle(groups)
    lines = ['{"resourceMetrics": []}']
    lines += [json.dumps({"resourceSpans": groups[start::4]}) for start in range(4)]
    export = tmp_path_factory.mktemp("collector") / "spans.json.gz"
    export.write_bytes(gzip.compress("\r\n".join(lines).encode()))

    expected = json.loads(trace(folder, "--json", *options).stdout)
    assert json.loads(trace(export, "--json", *options).stdout) == expected


def test_one_request_shows_each_rounds_tokens_and_no_control_character(folder):
    shown = trace(folder, "--id", "AAAA").stdout
    assert "2/3  sky is[ green] blue" in shown
    assert "0/3 [ sky is green]</script><img src=x onerror=alert(1)>\\x1b[2J[bold]" in shown
    assert "\x1b" not in shown
    assert "\x1b" not in trace(folder).stdout


def test_an_indented_document_with_a_byte_order_mark_is_read(line, tmp_path):
    path = tmp_path / "indented.json"
    path.write_text(json.dumps(json.loads(line), indent=2), "utf-8-sig")
    summary = json.loads(trace(path, "--json").stdout)
    assert summary["requests"] == 1
    assert summary["notes"] == []


@pytest.mark.parametrize(
    ("before", "after", "note"),
    [
        (b"", b'{"resourceSpans": [', "skipped its last line, which is cut short"),
        (b"", b'{"name": "caf\xc3', "skipped its last line, which is cut short"),
        (b"one\ntwo\n", b"", "skipped line 1 and 1 more: not whole OTLP JSON"),
        (b'{"name": "caf\xe9"}\n', b"", "skipped line 1: not UTF-8; save the file as UTF-8"),
    ],
)
def test_a_damaged_line_is_skipped_with_a_note(line, tmp_path, before, after, note):
    path = tmp_path / "damaged.jsonl"
    path.write_bytes(before + line + after)
    result = trace(path, "--json")
    assert json.loads(result.stdout)["requests"] == 1
    assert result.stderr == f"{path}: {note}\n"


def test_a_file_in_utf16_is_refused_with_the_cause(line, tmp_path):
    path = tmp_path / "wide.jsonl"
    path.write_text(line.decode(), "utf-16")
    result = trace(path)
    assert result.exit_code == 1
    assert "not UTF-8; save the file as UTF-8" in result.stderr


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", (), "No such file"),
        (".", ("--id", "ffff"), "no request of trace ffff"),
        (".", ("--id", "xyz"), "hexadecimal"),
    ],
)
def test_what_cannot_be_shown_is_named(folder, name, options, message):
    result = trace(folder / name, *options)
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.engine
def test_the_page_draws_without_errors_or_network_and_keeps_text_as_text(folder):
    page = folder / "page.html"
    assert trace(folder, "--html", page).exit_code == 0
    body = rendered(page)
    assert body.count('class="plot-container') == 4
    assert "<img" not in body
    assert "&lt;img src=x" in body


def test_a_file_without_totals_gives_the_same_summary_from_its_rounds(folder, tmp_path_factory):
    """Earlier releases wrote no totals."""
    older = tmp_path_factory.mktemp("older") / "spans.jsonl"
    older.write_text("".join(path.read_text() for path in folder.iterdir()).replace("foredraft.total.", "x."))
    summaries = [json.loads(trace(path, "--json", "--by", "replica").stdout) for path in (folder, older)]
    assert summaries[0] == summaries[1]


def test_a_copy_of_an_earlier_releases_file_changes_no_figure(tmp_path):
    (sample,) = (RELEASED / "2ed99c4/traces").iterdir()
    for name in ("one.jsonl", "copy.jsonl"):
        (tmp_path / name).write_bytes(sample.read_bytes())
    assert json.loads(trace(tmp_path, "--json").stdout) == json.loads(trace(sample, "--json").stdout)
