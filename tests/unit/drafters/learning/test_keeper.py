"""The versions' keeper, on a real directory."""

import contextlib
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from foredraft.cluster.status import TrainerReport
from foredraft.cluster.versions import FirstDrafts, HeldOutAcceptance
from foredraft.drafters.learning.keeper import Keeper
from foredraft.drafters.learning.learner import CheckpointFiles
from foredraft.drafters.learning.messages import Candidate, CheckIn, VersionError, VersionName

BASIS = "org/tuned, starting from nothing"
HELD_OUT = HeldOutAcceptance(requests=20, rounds=1000, survival=[0.5, 0.2, 0.1])


@contextlib.contextmanager
def opened(directory, basis=BASIS, keep=3):
    """A keeper whose clock is its `now`, which only a test moves."""
    clock = SimpleNamespace(now=0)
    with contextlib.closing(Keeper(directory, basis, keep, lambda: clock.now)) as keeper:
        keeper.clock = clock
        keeper.maintain()
        yield keeper


@pytest.fixture
def keeper(tmp_path):
    with opened(tmp_path) as keeper:
        yield keeper


@contextlib.contextmanager
def full_disk():
    """No file may grow past 100 bytes, so writing fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def ruling(keeper):
    return keeper.check_in(CheckIn("a", BASIS, VersionName()))


def in_use(keeper):
    return ruling(keeper).version.number


def promote(keeper, origin="trained", against=None, size=10):
    against = against or ruling(keeper).version
    files = CheckpointFiles(b"{}", f"after {against.number}".encode().ljust(size))
    return keeper.promote(Candidate(BASIS, origin, files, against, HELD_OUT, HELD_OUT))


def serve(keeper, version, rate):
    """Report live drafts, and the same again after as long as probation lasts."""
    drafts = FirstDrafts(requests=40, made=2400, right=2400 * rate)
    keeper.check_in(CheckIn("a", BASIS, version, drafts))
    keeper.clock.now += 120
    keeper.check_in(CheckIn("a", BASIS, version, drafts))
    keeper.check_in(CheckIn("t", BASIS, VersionName(), trainer=TrainerReport(activity="training")))


def folders(directory):
    return sorted(path.name for path in Path(directory).iterdir() if path.is_dir())


def test_it_keeps_the_latest_good_versions_and_remembers_the_rest(keeper, tmp_path):
    for _ in range(4):
        promote(keeper)
    assert keeper.roll_back() == 3
    name = promote(keeper)
    assert folders(tmp_path) == ["v2", "v3", "v5"]
    assert keeper.checkpoint(name).weights.strip() == b"after 3"
    assert [version.number for version in keeper.status("r").versions] == [0, 1, 2, 3, 4, 5]


def test_a_restart_resumes_from_the_best_version_that_is_whole(tmp_path):
    with opened(tmp_path, keep=5) as keeper:
        for _ in range(4):
            promote(keeper)
        keeper.roll_back()
    with opened(tmp_path) as keeper:
        assert in_use(keeper) == 3
    (tmp_path / "v3" / "model.safetensors").write_bytes(b"after 9   ")
    shutil.rmtree(tmp_path / "v2")
    with opened(tmp_path) as keeper:
        assert in_use(keeper) == 1
        second, third = keeper.status("r").problems
    assert second.endswith("is missing")
    assert third.startswith("version 3 is damaged")


def test_a_version_that_is_damaged_while_in_use_is_given_to_no_replica(keeper, tmp_path):
    promote(keeper)
    second = promote(keeper)
    (tmp_path / "v2" / "model.safetensors").write_bytes(b"")
    with pytest.raises(VersionError, match="version 2 is damaged"):
        keeper.checkpoint(second)
    assert in_use(keeper) == 1


def test_a_version_is_held_to_the_live_drafts_of_the_one_before_it(keeper):
    first = promote(keeper)
    serve(keeper, first, 0.8)
    second = promote(keeper)
    serve(keeper, first, 0.0)  # from a replica that has yet to change
    assert in_use(keeper) == 2
    serve(keeper, second, 0.6)
    assert in_use(keeper) == 1
    assert "60% of its live first drafts were right, against 80%" in keeper.status("r").versions[2].reason
    serve(keeper, first, 0.1)  # its own probation is over, so this is the traffic's doing
    assert (in_use(keeper), keeper.promotions, keeper.rollbacks) == (1, 2, 1)


def test_a_pin_outlasts_bad_drafts_candidates_and_a_restart(tmp_path):
    with opened(tmp_path) as keeper:
        first = promote(keeper)
        promote(keeper)
        keeper.pin(1)
        serve(keeper, first, 0.0)
        for refused in (keeper.roll_back, lambda: promote(keeper)):
            with pytest.raises(VersionError, match="version 1 is pinned"):
                refused()
        with pytest.raises(VersionError, match="no version 7, but only 0, 1, 2"):
            keeper.pin(7)
    with opened(tmp_path) as keeper:
        assert in_use(keeper) == 1
        assert keeper.pin(None) == 2


def test_nothing_is_promoted_for_beating_a_forced_version_or_one_that_has_gone(keeper):
    first = promote(keeper)
    forced = promote(keeper, "forced")
    with pytest.raises(VersionError, match="still on probation"):
        promote(keeper)
    serve(keeper, forced, 0.0)
    with pytest.raises(VersionError, match="changed while the candidate was being judged"):
        promote(keeper, against=forced)
    assert ruling(keeper).version == first


def test_a_full_disk_stops_promotions_but_not_a_rollback_and_leaves_no_half_file(keeper, tmp_path):
    first = promote(keeper)
    with full_disk():
        with pytest.raises(VersionError, match="cannot write to"):
            promote(keeper, size=1000)
        serve(keeper, first, 0.0)
        keeper.maintain()
        problems = keeper.status("r").problems
    assert in_use(keeper) == 0
    assert problems == [f"cannot use {tmp_path}: File too large"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".lock", "ledger.json", "v1"]
    keeper.maintain()
    assert keeper.status("r").problems == []
    assert "rolled back" in (tmp_path / "ledger.json").read_text()


def test_a_directory_that_is_not_its_own_is_left_as_it_is(tmp_path):
    def problem_of(**options):
        with opened(tmp_path, **options) as other:
            assert other.check_in(CheckIn("a", options.get("basis", BASIS), VersionName())) is None
            return other.status("r").problems[0]

    with opened(tmp_path) as keeper:
        promote(keeper)
        assert "another application is using it" in problem_of()
        assert keeper.check_in(CheckIn("b", "another model", VersionName())) is None
    assert f"its versions are for {BASIS}" in problem_of(basis="another model")
    (tmp_path / "ledger.json").write_text("{")
    assert "ledger.json is damaged" in problem_of()
    assert (tmp_path / "ledger.json").read_text() == "{"

    (tmp_path / "ledger.json").unlink()
    with opened(tmp_path) as keeper:
        assert promote(keeper).number == 2
    assert folders(tmp_path) == ["v1", "v2"]


def test_it_says_when_the_trainer_falls_silent(keeper):
    serve(keeper, VersionName(), 0.5)
    assert keeper.status("r").problems == []
    keeper.clock.now += 30
    assert keeper.status("r").problems == ["the trainer does not report, so nothing is being learnt"]


def test_one_target_tries_a_version_first_and_one_that_spoils_it_reaches_no_other(keeper):
    def told(replica, has, **news):
        answer = keeper.check_in(CheckIn(replica, BASIS, has, is_dear=True, **news))
        return answer and answer.version

    first = promote(keeper)
    assert (told("a", VersionName()), told("b", VersionName())) == (first, None)
    keeper.clock.now += 61  # the first has gone
    assert (told("b", VersionName()), told("c", VersionName())) == (first, None)
    assert (told("b", first), told("c", VersionName())) == (first, first)

    second = promote(keeper)
    assert (told("b", first), told("c", first)) == (second, None)
    told("b", first, spoilt_by=second)
    assert told("c", first) == first
    assert "version 2 is damaged: it could not be loaded on b" in keeper.status("r").problems


def test_an_empty_directory_recovers_the_version_that_a_replica_has(tmp_path):
    with opened(tmp_path / "lost") as keeper:
        promote(keeper)
        name = promote(keeper)
        files = keeper.checkpoint(name)
    with opened(tmp_path / "new") as keeper:
        answer = keeper.check_in(CheckIn("a", BASIS, name))
        assert (answer.version, answer.wants_a_copy) == (name, True)
        keeper.recover(name, CheckpointFiles(b"{}", b"damaged"))
        assert in_use(keeper) == 0
        keeper.recover(name, files)
        assert (ruling(keeper).version, keeper.checkpoint(name)) == (name, files)
        assert promote(keeper).number == 3
