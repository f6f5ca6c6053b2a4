"""The readers of prompts, sweeps, arrivals, configs and a saved status, on files as people save them."""

import json

import pytest
import yaml

from foredraft.cli.inputs.arrivals import read_arrivals
from foredraft.cli.inputs.configs import read_config, read_config_file
from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.measurements import read_sweeps
from foredraft.cli.inputs.prompts import built_in_prompts, read_prompts
from foredraft.cli.inputs.status import read_costs
from foredraft.cli.output.terminal import printable
from foredraft.cluster.errors import DeployError
from foredraft.cluster.simulation.sweeps import Point, Sweep

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]

SWEEP_HEADER = "model,method,workload,gpu,n,baseline_tok_s,tok_s,per_position"
SWEEPS = f"""{SWEEP_HEADER}
m,eagle3,easy,g,1,400,600,0.9
m,eagle3,easy,g,3,400,1000,0.9 0.8 0.7
m,eagle3,hard,g,1,400,360,0.3
"""
ARRIVALS_HEADER = "timestamp,ContextTokens,GeneratedTokens"
COSTS = {
    "batches": [1, 4],
    "lengths": [0, 2],
    "chosen": [2, 0],
    "round_seconds": [[0.01, 0.02], [0.03, 0.04]],
    "survival": [0.8, 0.5],
    "prefill_token_seconds": 0.001,
}


def status_with(**changes):
    return json.dumps({"targets": [{"costs": COSTS | changes}]})


@pytest.fixture
def save(tmp_path):
    def save(name, text, encoding="utf-8", newline=""):
        path = tmp_path / name
        path.write_text(text, encoding, newline=newline)
        return path

    return save


@pytest.mark.parametrize("encoding", ENCODINGS)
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
def test_prompt_files_read_the_same_however_they_were_saved(save, name, text, encoding, newline):
    assert read_prompts(save(name, text, encoding, newline)) == [
        [{"role": "user", "content": "Café, please"}],
        [{"role": "user", "content": "Two\u2028lines"}],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": }', "line 2 is not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"question": "b"}', r"line 2: expected .* found \['question'\]"),
        ("a.jsonl", b'{"prompt": 4}', "line 1: expected text"),
        ("a.csv", b"question\nWhy?", "no column named `prompt`"),
        ("a.csv", b"id,prompt\n1,Well, why?", "line 2 has more cells"),
        ("a.txt", b"fine\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"\xef\xbb\xbffine\n\xe9t\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"fine\n\x00\x01", "is not a text file"),
        ("a.txt", b"\n\n", "holds no prompts"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_its_line(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(FileError, match=message):
        read_prompts(path)


def test_the_built_in_prompts_are_installed():
    assert len(built_in_prompts()) == 8


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(SWEEPS, id="plain"),
        pytest.param("\ufeffMy sweeps\r\n\r\n" + SWEEPS.replace("\n", "\r\n\r\n"), id="title and blank rows"),
        pytest.param(SWEEPS.replace(",", ";").replace(".", ","), id="decimal commas"),
        pytest.param(SWEEPS.replace(",1000,", ',"1,000",'), id="thousands mark"),
        pytest.param(SWEEPS.replace("0.9\n", "90%\n"), id="percentage"),
        pytest.param(SWEEPS.replace("tok_s", "Tok S"), id="respelt header"),
    ],
)
def test_sweeps_read_the_same_however_they_were_saved(save, text):
    assert read_sweeps(save("sweeps.csv", text)) == [
        Sweep("m eagle3 easy g", {0: Point(400), 1: Point(600, (0.9,)), 3: Point(1000, (0.9, 0.8, 0.7))}),
        Sweep("m eagle3 hard g", {0: Point(400), 1: Point(360, (0.3,))}),
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"{ARRIVALS_HEADER}\n2023-11-16 18:15:47.125,1200,7\n2023-11-16 18:15:46,30,5",
        f"{ARRIVALS_HEADER}\n2023/11/16 18:15:46,30,5\n2023-11-16T19:15:47.125+01:00,1200,7",
        "seconds;prompt_tokens;output_tokens\n10;30;5\n11,125;1.200;7",
        f"{ARRIVALS_HEADER}\n5E-01,30,5\n1.625,1.2E+03,7",
    ],
)
def test_arrivals_are_put_in_order_and_counted_from_the_first(save, text):
    arrivals = read_arrivals(save("arrivals.csv", text))
    assert arrivals.seconds.tolist() == [0, 1.125]
    assert arrivals.prompt_tokens.tolist() == [30, 1200]
    assert arrivals.output_tokens.tolist() == [5, 7]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_status_needs_only_the_costs_of_one_target(save, encoding):
    status = {"targets": [{"id": "starting"}, {"costs": None}, {"costs": COSTS}]}
    assert (
        read_costs(save("status.json", json.dumps(status), encoding)).model_dump(exclude_unset=True) == COSTS
    )


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_sweeps, "n,tok_s\n1,2", "no column named `baseline_tok_s` or `per_position`"),
        (read_sweeps, f"{SWEEP_HEADER}\nm,x,w,g,2,400,500,0.9", "line 2: per_position should be 2 falling"),
        (read_sweeps, f"{SWEEP_HEADER}\nm,x,w,g,1,400,fast,0.9", "line 2: tok_s is 'fast'"),
        (read_sweeps, SWEEPS.replace(",", ";").replace("1000", "1.000"), "a decimal or a thousands mark"),
        (read_arrivals, f"{ARRIVALS_HEADER}\n01/02/2024,1,1", "line 2: timestamp is"),
        (read_arrivals, f"{ARRIVALS_HEADER}\n0,5%,1", "line 2: ContextTokens is '5%', not a whole number"),
        (read_costs, '{"targets": [{"costs": null}]}', "no target in it has timed a round"),
        (
            read_arrivals,
            f'{ARRIVALS_HEADER}\n"1,500.75",1,1',
            "line 2: timestamp is '1,500.75'; write seconds",
        ),
        (read_costs, '{\n"targets": [,]}', "line 2 is not JSON"),
        (read_costs, "[]", "expected the output of `foredraft status --json`"),
        (read_costs, status_with(chosen=[2, 7]), "expected the output of"),
        (read_costs, status_with(round_tokens=[[1]]), "expected the output of"),
        (read_costs, status_with(round_seconds=[[0.01, 0.02]]), "expected the output of"),
        (read_costs, status_with(prefill_token_seconds=-1), "expected the output of"),
    ],
)
def test_a_bad_measurement_file_is_refused_with_the_cause(save, read, text, message):
    with pytest.raises(FileError, match=message):
        read(save("bad", text))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_config_reads_the_same_in_each_encoding(save, encoding):
    config = read_config(save("config.yaml", "model: org/café\n", encoding, newline="\r\n"))
    assert config.model == "org/café"


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
@pytest.mark.parametrize("kind", ["List", "RayServiceList"])
def test_a_ray_service_is_found_in_a_list_of_objects(save, kind, dump):
    serve_config = "applications: [{import_path: 'foredraft:build', args: {model: org/m}}]"
    objects = [{"kind": "ConfigMap"}, {"kind": "RayService", "spec": {"serveConfigV2": serve_config}}]
    path = save(
        "all.yaml", dump({"apiVersion": "v1", "kind": kind, "items": objects}) + "\n---\nkind: Secret"
    )
    assert read_config(path).model == "org/m"
    assert read_config_file(path).manifests == (*objects, {"kind": "Secret"})


def test_a_config_in_a_legacy_encoding_is_refused_with_its_line(save):
    with pytest.raises(DeployError, match="line 2 is not UTF-8; save the file as UTF-8"):
        read_config(save("config.yaml", "model: org/m\n# café\n", "cp1252"))


def test_a_servers_text_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\x9b") == "é\\x1b[2J\\x9b"
