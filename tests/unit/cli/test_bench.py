import pytest
from typer.testing import CliRunner

from foredraft.cli.inputs.prompts import built_in_prompts, read_prompts
from foredraft.cli.inputs.tables import FileError
from foredraft.cli.load import Measurement, Sample
from foredraft.cli.main import app
from foredraft.cli.output.terminal import printable
from foredraft.results import Acceptance
from tests.support.serving import free_port

EXPECTED = [[{"role": "user", "content": text}] for text in ("Café, please", "Two\u2028lines")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "Café, please"}\n\n{"turns": ["Two\u2028lines", "more"]}\n'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Café, please"}]}\n"Two\u2028lines"'),
        ("a.json", '[\n {"Prompt": "Café, please"},\n {"prompt": "Two\u2028lines"}\n]'),
        ("a.csv", 'id,prompt\n1,"Café, please"\n,\n2,Two\u2028lines\n'),
        ("a.csv", "My prompts;\n\n Prompt ;id\nCafé, please;1\nTwo\u2028lines;2\n"),
        ("a.txt", "Café, please\n\nTwo\u2028lines\n"),
    ],
)
def test_prompt_files_read_the_same_however_they_were_saved(tmp_path, name, text, encoding, newline):
    (path := tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_prompts(path) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": }', "line 2 is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"question": "b"}', r"line 2: expected .* found \['question'\]"),
        ("a.jsonl", b'{"prompt": 4}', "line 1: expected text"),
        ("a.csv", b"question\nWhy?", "no column named `prompt`"),
        ("a.csv", b"id,prompt\n1,Well, why?", "line 2 has more cells"),
        ("a.txt", b"fine\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"\n\n", "holds no prompts"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_its_line(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=message):
        read_prompts(path)


def test_the_built_in_prompts_are_installed():
    assert len(built_in_prompts()) == 8


def test_the_figures_follow_their_definitions():
    samples = [
        Sample("", 11, 0.2, 1.2, Acceptance(4, 12, 6)),
        Sample("", 21, 0.4, 4.4, Acceptance(16, 48, 4)),
    ]
    summary = Measurement(2, 4.0, samples).summary()
    assert summary["output_tokens_per_second"] == 8
    assert (summary["ttft_ms"]["mean"], summary["tpot_ms"]["mean"]) == pytest.approx((300, 150))
    assert (summary["mean_accepted_length"], summary["acceptance_rate"]) == pytest.approx((1.5, 1 / 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "cannot reach"),
        (["-c", "1,0"], "--concurrency takes numbers"),
        (["-p", "absent.txt"], "No such file"),
    ],
)
def test_bench_fails_with_the_cause(options, message):
    result = CliRunner().invoke(app, ["bench", f"127.0.0.1:{free_port()}", *options])
    assert result.exit_code == 1
    assert message in result.output


def test_a_servers_text_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\x9b") == "é\\x1b[2J\\x9b"
