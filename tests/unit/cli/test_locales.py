"""The `foredraft` command as a process of its own, in locales that cannot encode what it prints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.released import FIRST_RELEASE
from tests.unit.cli.loopback import stand_in_server
from tests.unit.cli.test_bench import CHAT, EVENTS, MODELS, stream

pytestmark = pytest.mark.engine  # too slow for the quick tests: each starts Python anew

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
LATIN_1 = {"PYTHONIOENCODING": "latin-1"}
MODEL = "café-模型"


def foredraft(locale, *arguments):
    command = [Path(sys.executable).with_name("foredraft"), *arguments]
    finished = subprocess.run(command, env=os.environ | locale, capture_output=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture
def server():
    status = json.loads((FIRST_RELEASE / "status.json").read_bytes())
    with stand_in_server() as stand_in:
        stand_in.answer_json("/foredraft/status", status | {"model": MODEL})
        stand_in.answer_json(MODELS, {"data": [{"id": MODEL, "owned_by": "vllm"}]})
        stand_in.answers[CHAT] = lambda body: (200, stream(EVENTS))
        yield stand_in


def test_help_that_is_cut_short_with_an_ellipsis_is_printed():
    assert b"Usage" in foredraft(ASCII | {"COLUMNS": "30"}, "--help")


@pytest.mark.parametrize(
    ("locale", "shown"), [(ASCII, rb"caf\xe9-\u6a21\u578b"), (LATIN_1, b"caf\xe9-\\u6a21\\u578b")]
)
def test_only_what_the_locale_lacks_is_spelt_out(server, locale, shown):
    assert shown in foredraft(locale, "status", "--address", server.url)


def test_arguments_reach_the_server_as_typed_and_json_stays_valid(server):
    options = ["--model", MODEL.encode(), "--extra-body", '{"stop": "é"}'.encode()]
    report = json.loads(foredraft(ASCII, "bench", server.url, "-n", "1", "--json", *options))
    assert report["model"] == MODEL
    assert server.received[-1].body["model"] == MODEL
    assert server.received[-1].body["stop"] == "é"
