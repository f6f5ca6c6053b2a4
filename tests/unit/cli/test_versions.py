"""How the commands show an application that learns, and what they refuse before anything starts."""

import json
from datetime import UTC, datetime

import pytest
import yaml
from typer.testing import CliRunner

from foredraft.cli import status as status_command
from foredraft.cli import versions as versions_command
from foredraft.cli.main import app
from foredraft.cluster.status import LearningStatus, TrainerReport
from foredraft.cluster.versions import FirstDrafts, HeldOutAcceptance, Version
from tests.support.source import ROOT

RELEASED = json.loads((ROOT / "tests/released/2ed99c4/status.json").read_bytes())
MADE = datetime(2027, 1, 4, 9, 30, tzinfo=UTC)


def held_out(*survival):
    return HeldOutAcceptance(requests=9, rounds=400, survival=list(survival))


LEARNING = LearningStatus(
    id="registry",
    directory="/data/<b>drafters",
    in_use=1,
    pinned=None,
    versions=[
        Version(number=0, created=MADE, origin="config"),
        Version(
            number=1,
            created=MADE,
            origin="trained",
            held_out=held_out(0.5, 0.25),
            replaced_held_out=held_out(0, 0),
            live=FirstDrafts(requests=9, made=200, right=104),
        ),
        Version(number=2, created=MADE, origin="forced", standing="rolled back", reason="by an operator"),
    ],
    trainer=TrainerReport(activity="training", steps=1200),
    problems=["the disk\x1b[2J is full"],
)


@pytest.fixture
def run(monkeypatch):
    """Runs a command against a cluster that answers with this status."""

    def run(status, *words):
        for command in (status_command, versions_command):
            monkeypatch.setattr(command, "fetch_status", lambda *_: status)
        result = CliRunner().invoke(app, list(map(str, words)))
        return result.exit_code, " ".join(result.output.split())

    return run


def test_each_version_has_a_row_and_the_page_plots_them(run, tmp_path):
    status = RELEASED | {"learning": LEARNING.model_dump()}
    code, text = run(status, "versions", "--html", tmp_path / "page.html")
    assert code == 0
    assert "1 2027-01-04 09:30 1.75 1.00 52% in use" in text
    assert "Version 2 was rolled back: by an operator." in text
    assert r"the disk\x1b[2J is full" in text
    page = (tmp_path / "page.html").read_text()
    assert '"x": [0, 1, 2], "y": [null, 1.75, null]' in page
    assert "<b>drafters" not in page


def test_the_status_names_the_version_a_replica_that_lacks_it_and_the_problems(run):
    sampling = {"version": 0, "sampled_requests": 1, "sampled_tokens": 9, "dropped_requests": 0}
    target = RELEASED["targets"][0] | {"learning": sampling}
    status = RELEASED | {
        "learning": LEARNING.model_dump(),
        "targets": [target],
        "alarms": ["learning: no room"],
    }
    _, text = run(status, "status")
    assert (
        f"The drafter is at version 1. {target['id']} still has version 0. The trainer is training." in text
    )
    assert "ALARM on learning: no room." in text


def test_an_application_that_does_not_learn_is_told_how_to(run):
    code, text = run(RELEASED, "versions")
    assert (code, "does not learn; add `learning`" in text) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prompts", "absent.txt"], "absent.txt"),
        (["--prompts", "prompts.txt", "--epochs", "0"], "--epochs takes a number above 0"),
    ],
)
def test_train_refuses_bad_arguments_before_it_starts_anything(run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model": "org/tuned"}))
    (tmp_path / "prompts.txt").write_text("Hello")
    code, text = run(None, "train", "config.yaml", "--out", "drafter", *words)
    assert (code, message in text) == (1, True)
    assert not (tmp_path / "drafter").exists()
