"""The parts of a sweep that need no engine: its store, and its choice of the best setting."""

import shutil

import pytest

from foredraft.cli.inputs.files import FileError
from foredraft.cli.sweep.report import SweepReport
from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result, Store
from tests.support.released import FIRST_RELEASE

SHORT = Setting("ngram", length=2)
LONG = Setting("ngram", length=5)


def result(setting, workload, tokens_per_second, **more):
    return Result(
        setting=setting,
        workload=workload,
        concurrency=1,
        fingerprint="mark",
        hardware="cpu",
        tokens_per_second=tokens_per_second,
        ttft_ms=1,
        tpot_ms=1,
        histogram=[],
        proposed=0,
        outputs=[],
        **more,
    )


def test_a_stored_result_is_written_as_the_first_release_wrote_it(tmp_path):
    released = shutil.copytree(FIRST_RELEASE / "sweep", tmp_path / "released")
    stored = Store(released).find(PLAIN, "easy", 1, "6eb892360b646832")
    Store(tmp_path).add(stored)
    first_line, *_ = (released / "measurements.jsonl").read_text().splitlines(keepends=True)
    assert (tmp_path / "measurements.jsonl").read_text() == first_line


def test_a_line_that_an_interrupt_left_unfinished_is_dropped(tmp_path):
    Store(tmp_path).add(result(PLAIN, "chat", 10))
    with (tmp_path / "measurements.jsonl").open("a") as file:
        file.write('{"setting": {"met')
    Store(tmp_path).add(result(SHORT, "chat", 20))
    store = Store(tmp_path)
    assert store.find(PLAIN, "chat", 1, "mark").tokens_per_second == 10
    assert store.find(SHORT, "chat", 1, "mark").tokens_per_second == 20
    assert store.find(SHORT, "chat", 1, "another mark") is None


def test_a_file_that_is_not_a_sweeps_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "measurements.jsonl"
    path.write_text("my notes\nand more")
    with pytest.raises(FileError, match="choose another --output"):
        Store(tmp_path)
    assert path.read_text() == "my notes\nand more"


@pytest.mark.parametrize(
    ("flaw", "best", "speed_up"),
    [
        ({}, LONG, 4),
        ({"near_ties": 1}, LONG, 4),
        ({"differences": 1}, SHORT, 3),
        ({"broken": True}, SHORT, 3),
    ],
)
def test_the_best_setting_has_the_highest_geometric_mean_of_those_without_a_flaw(flaw, best, speed_up):
    results = [
        result(PLAIN, "chat", 10),
        result(PLAIN, "code", 100),
        result(SHORT, "chat", 10),
        result(SHORT, "code", 900),
        result(LONG, "chat", 40),
        result(LONG, "code", 400, **flaw),
    ]
    assert SweepReport("model", results).best() == (best, pytest.approx(speed_up))
