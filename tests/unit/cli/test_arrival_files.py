"""The reader of arrivals, on invented rows in the layouts of the published traces."""

import gzip
import json
import os
import random
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from foredraft.cli.inputs import arrival_formats, arrivals
from foredraft.cli.inputs.arrivals import HoursOption, StartOption, read_arrivals
from foredraft.cli.inputs.files import FileError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST_HEADER = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
BAILIAN = {"chat_id": 4, "parent_chat_id": -1, "type": "text", "turn": 1, "hash_ids": [0, 1]}


def json_trace(key, first, second, **others):
    records = [
        {key: first, "input_length": 900, "output_length": 50, **others},
        {key: second, "input_length": 700, "output_length": 80, **others},
    ]
    return "".join(json.dumps(record) + "\n" for record in records)


# Each has a request of 900 and 50 tokens, and one of 700 and 80 tokens 2.5 seconds later.
LAYOUTS = {
    "Azure 2023": HEADER + "2023-11-16 23:59:59.2500000,900,50\r\n2023-11-17 00:00:01.7500000,700,80",
    "Azure 2024": HEADER + "2024-05-12 00:00:01+00:00,900,50\n2024-05-12 00:00:03.500000+00:00,700,80\n",
    "Azure 2025": "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
    "2024-10-15T12:00:00.250Z,0,900,50\n2024-10-15T12:00:02.750Z,3,700,80\n",
    "BurstGPT 1": BURST_HEADER + "5,ChatGPT,900,50,950,API log\n6,GPT-4,33,0,33,API log\n"
    "7.5,GPT-4,700,80,780,Conversation log\n",
    "BurstGPT 3": "Timestamp,Session ID,Elapsed time,Model,"
    "Request tokens,Response tokens,Total tokens,Log Type\n"
    "19000000.0,,1,GPT-4,0,0,0,API log\n19000001.0,,9,GPT-4,900,50,950,API log\n"
    "19000003.5,0a-1b,4,ChatGPT,700,80,780,Conversation log\n",
    "Vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,900,50\n2.5,700,80\n",
    "Splitwise": "request_id,request_type,application_id,arrival_timestamp,"
    "batch_size,prompt_size,token_size\n"
    "0,2,0,0.125,1,900.0,50.0\n1,2,0,2.625,1,700.0,80.0\n",
    "Mooncake": json_trace("timestamp", 0, 2500, hash_ids=[0, 1]),
    "Bailian": json_trace("timestamp", 61, 63.5, **BAILIAN),
    "seconds": json_trace("seconds", 0, 2.5, hash_ids=[0]),
    "milliseconds": json_trace("milliseconds", 0.5, 2500.5),
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a trace of a few hundred rows a large one."""
    monkeypatch.setattr(arrival_formats, "BLOCK_CHARACTERS", 100)


def every_ten_minutes(hours):
    """Return rows whose prompt's length is the minute at which they arrive."""
    return [f"{5000 + minute * 60},{minute},1\n" for minute in range(0, hours * 60, 10)]


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_published_layout_is_read(save, layout, pack):
    read = read_arrivals(save(pack(LAYOUTS[layout])))
    assert read.seconds.tolist() == pytest.approx([0, 2.5])
    assert read.prompt_tokens.tolist() == [900, 700]
    assert read.output_tokens.tolist() == [50, 80]


def test_only_burstgpt_means_a_failure_by_no_output(save):
    assert read_arrivals(save(HEADER + "0,5,0\n1,6,2\n")).output_tokens.tolist() == [0, 2]


def test_a_trace_can_come_through_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "w") as pipe:
            pipe.write(LAYOUTS["Vidur"])
        assert read_arrivals(Path(f"/dev/fd/{reader}"), hours=1).seconds.tolist() == [0, 2.5]


def swap_neighbours(rows):
    return [rows[index ^ 1] for index in range(len(rows))]


@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(list, id="in order"),
        pytest.param(swap_neighbours, id="nearly in order"),
        pytest.param(lambda rows: rows[::-1], id="newest first"),
        pytest.param(lambda rows: rows[::2] + rows[1::2], id="two traces joined"),
        pytest.param(lambda rows: random.Random(0).sample(rows, len(rows)), id="shuffled"),
        pytest.param(lambda rows: [rows[0], rows[130], *rows[1:130], *rows[131:]], id="one early row"),
        pytest.param(lambda rows: [*rows, "\n" * 500], id="blank end"),
    ],
)
@pytest.mark.parametrize(
    ("start", "hours", "minutes"),
    [(0, 1, range(0, 60, 10)), (20.5, 3, range(1230, 1410, 10)), (49, None, range(2940, 3000, 10))],
)
def test_a_window_holds_its_start_and_not_its_end(save, small_blocks, arrange, start, hours, minutes):
    read = read_arrivals(save(HEADER + "".join(arrange(every_ten_minutes(50)))), start, hours)
    assert read.prompt_tokens.tolist() == list(minutes)
    assert read.seconds.tolist() == [(minute - minutes[0]) * 60 for minute in minutes]


def test_a_window_of_mooncake_is_in_hours_too(save, small_blocks):
    trace = "".join(json_trace("timestamp", ms, ms + 60_000, hash_ids=[]) for ms in range(0, 10**7, 360_000))
    assert read_arrivals(save(trace), 1, 0.2).seconds.tolist() == [0, 60, 360, 420]


def test_a_window_of_an_ordered_trace_parses_little_else(save, small_blocks):
    rows = every_ten_minutes(50)
    rows[101] = rows[101].replace(",1\n", ",?\n")
    path = save(HEADER + "".join(rows))
    assert len(read_arrivals(path, 0, 1).seconds) == 6
    assert len(read_arrivals(path, 40, 1).seconds) == 6
    with pytest.raises(FileError, match=r"line 103: GeneratedTokens is '\?'"):
        read_arrivals(path, 16, 1)


def test_a_cell_of_many_lines_may_cross_a_block(save, small_blocks):
    note = "9,9,9,9\n" * 40
    trace = f'time,input_tokens,output_tokens,note\n0,1,2,"{note}"\n3,4,5,\n'
    assert read_arrivals(save(trace)).prompt_tokens.tolist() == [1, 4]


@pytest.mark.parametrize("window", [(), (1,), (1, 49)])
def test_a_long_trace_is_refused_before_its_end_is_read(save, small_blocks, window):
    path = save(HEADER + "".join(every_ten_minutes(60)) + "999999,1,?\n")
    with pytest.raises(FileError, match=r"over 2 days.* 2 days and 2,000,000 requests.* --start and --hours"):
        read_arrivals(path, *window)


def test_the_limit_on_requests_holds_within_the_window(save, monkeypatch):
    monkeypatch.setattr(arrivals, "_MAX_REQUESTS", 12)
    path = save(HEADER + "".join(every_ten_minutes(5)))
    assert len(read_arrivals(path, 1, 2).seconds) == 12
    with pytest.raises(FileError, match=r"too many requests in the window.* --start and --hours"):
        read_arrivals(path, 1, 2.1)


def test_a_huge_trace_in_no_order_must_be_sorted(save, monkeypatch):
    monkeypatch.setattr(arrivals, "_MAX_UNORDERED_ROWS", 12)
    with pytest.raises(FileError, match="not in order of time; sort them"):
        read_arrivals(save(HEADER + "".join(every_ten_minutes(5)[::-1])), hours=1)


@pytest.mark.parametrize(
    ("start", "hours", "message"),
    [
        (60, 1, "ends 49.83 hours after its first request"),
        (1.01, 0.1, "two different times in the window"),
        (float("nan"), 1, "--start is nan"),
        (0, 0, "--hours is 0"),
    ],
)
def test_an_empty_window_is_refused(save, small_blocks, start, hours, message):
    with pytest.raises(FileError, match=message):
        read_arrivals(save(HEADER + "".join(every_ten_minutes(50))), start, hours)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json_trace("timestamp", 0, 2500), "unit is unclear; rename that key to `seconds` or to `millis"),
        (json_trace("timestamp", 0, 2, hash_ids=[], turn=1), "unit is unclear"),
        (json_trace("timestamp", 0, 2.5, hash_ids=[]), "line 2: `timestamp` is 2.5.* unit is unclear"),
        (json_trace("delay", 0, 2), "has no `timestamp`"),
        (json_trace("seconds", 0, None), "line 2: expected a number under `seconds`"),
        (json_trace("seconds", 0, "nan"), "line 2: Expected `float` >= 0"),
        (LAYOUTS["Mooncake"].replace("700", "-7"), "line 2: Expected `int` >= 0.*input_length"),
        (LAYOUTS["Mooncake"][:-9], "line 2 is not one whole JSON object"),
        ("# My trace\n" + LAYOUTS["Mooncake"], "line 1 is not one whole JSON object"),
        ('[{"timestamp": 0}]', "is a JSON array"),
        (HEADER + "1700000000000,1,1\n1700000002500,1,1\n", "line 2: .* in a smaller unit; write seconds"),
        (HEADER + "0,1,1\n1,1,200,7\n", "line 3 has more cells"),
        (HEADER + "0,1,1\n1,nan,1\n", "line 3: ContextTokens is 'nan'"),
        (HEADER, "needs arrivals at two different times"),
        ("", "no column named `timestamp` or `ContextTokens` or `GeneratedTokens`"),
        ("num_prefill_tokens,num_decode_tokens\n1,2\n", "no column named `arrived_at`$"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (gzip.compress(LAYOUTS["Vidur"].encode(), mtime=0)[:-12], "gzip file that is damaged or cut short"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(save, content, message):
    with pytest.raises(FileError, match=message):
        read_arrivals(save(content))


def test_the_options_have_the_names_that_the_errors_give(save):
    app = typer.Typer()

    @app.command()
    def count(path: Annotated[Path, typer.Argument()], skip: StartOption = 0, take: HoursOption = None):
        print(read_arrivals(path, skip, take).prompt_tokens.tolist())

    path = save(HEADER + "".join(every_ten_minutes(2)))
    assert CliRunner().invoke(app, [str(path), "--start", "1", "--hours", "0.25"]).output == "[60.0, 70.0]\n"
