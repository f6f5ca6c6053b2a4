"""The parts of a sweep that need no engine: its store, its intervals, and its verdict."""

import csv
import math
import random
import shutil
from statistics import fmean

import pytest

from foredraft.cli.inputs.files import FileError
from foredraft.cli.load import Sample
from foredraft.cli.sweep.measuring import Experiment
from foredraft.cli.sweep.report import SweepReport
from foredraft.cli.sweep.settings import PLAIN, Setting
from foredraft.cli.sweep.store import Result, Store, fingerprint
from foredraft.cli.sweep.uncertainty import (
    Block,
    Measured,
    blocks_of,
    mean_of,
    ratio_margin,
    throughput_margin,
)
from foredraft.cli.sweep.verdict import judge
from foredraft.cluster.config import parse_config
from foredraft.results import Acceptance
from tests.support.released import FIRST_RELEASE

SHORT = Setting("ngram", length=2)
LONG = Setting("ngram", length=5)


def result(setting, workload, tokens_per_second, fingerprint="mark", **more):
    return Result(
        setting=setting,
        workload=workload,
        concurrency=1,
        fingerprint=fingerprint,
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


# Intervals


def blocks(*seconds):
    return [Block(100, each) for each in seconds]


@pytest.mark.parametrize(
    ("requests", "concurrency", "sizes"),
    [(3, 1, [1, 1, 1]), (26, 8, [8, 9, 9]), (15, 8, [15]), (3, 8, [3]), (500, 2, [50] * 10)],
)
def test_a_block_holds_at_least_the_requests_that_are_in_flight_together(requests, concurrency, sizes):
    samples = [Sample("", 1, 0.5, 2, Acceptance())] * requests
    assert blocks_of(samples, concurrency) == [Block(size, 2 * size) for size in sizes]


def test_small_differences_give_the_textbooks_interval_of_a_mean():
    # Times of 99, 100 and 101 have a standard deviation of 1%, and t is 4.303 at two degrees of freedom.
    assert throughput_margin(blocks(99, 100, 101)) == pytest.approx(4.303 * 0.01 / math.sqrt(3), rel=1e-3)


def test_what_a_prompt_costs_both_settings_alike_cancels_out_of_their_ratio():
    assert throughput_margin(blocks(1, 5, 9)) > 1
    assert ratio_margin(blocks(1, 5, 9), blocks(2, 10, 18)) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_about_95_in_100_intervals_hold_the_true_ratio(count):
    rng = random.Random(count)
    held = []
    for _ in range(400):
        costs = [rng.uniform(1, 2) for _ in range(count)]  # of each block's prompts
        plain = [cost * rng.lognormvariate(0, 0.1) for cost in costs]
        fast = [cost * rng.lognormvariate(0, 0.1) / 2 for cost in costs]
        speed_up = Measured(sum(plain) / sum(fast), ratio_margin(blocks(*fast), blocks(*plain)))
        held.append(speed_up.low <= 2 <= speed_up.high)
    assert 0.92 < fmean(held) < 0.98


def test_one_block_or_blocks_that_do_not_pair_up_leave_the_interval_unknown():
    assert throughput_margin(blocks(1)) is None
    assert ratio_margin(blocks(1, 2), blocks(1, 2, 3)) is None
    assert mean_of([Measured(2, 0.1), Measured(8, None)]).describe(1, "x") == "4.0x (?)"


def test_a_mean_over_one_replicas_measurements_is_no_surer_than_they_are():
    assert mean_of([Measured(2, math.log(2))] * 4).describe(2, "x") == "2.00x (1.00-4.00)"


# The verdict


def timed(setting, *seconds, **more):
    return result(setting, "chat", 100 / fmean(seconds), blocks=blocks(*seconds), **more)


def verdict_on(plain, short, long, plain_again=None, **flaw):
    results = [timed(PLAIN, *plain), timed(SHORT, *short), timed(LONG, *long, **flaw)]
    return judge(SweepReport("model", results, repeats=[timed(PLAIN, *(plain_again or plain))]))


def test_a_lead_that_is_smaller_than_plain_decodings_own_drift_is_no_win():
    steady = {"plain": (100, 100, 100), "short": (60, 60, 60), "long": (50, 50, 50)}
    assert verdict_on(**steady, plain_again=(110, 110, 110)).winner == LONG
    drifted = verdict_on(**steady, plain_again=(80, 80, 80))
    assert drifted.winner is None
    assert drifted.speed_ups[LONG].describe(2, "x") == "2.00x (1.60-2.50)"


def test_a_setting_that_is_clearly_faster_than_every_other_wins():
    verdict = verdict_on(plain=(100, 101, 99), short=(80, 79, 81), long=(50, 51, 49))
    assert (verdict.winner, verdict.chosen) == (LONG, LONG)
    assert verdict.reason.startswith("The fastest is ngram at 5, at 2.00x (1.9")
    assert [standing for _, _, standing in verdict.table()] == ["slower", "slower", "fastest"]


def test_plain_decoding_can_win():
    verdict = verdict_on(plain=(50, 51, 49), short=(80, 79, 81), long=(100, 101, 99))
    assert (verdict.winner, verdict.reason) == (PLAIN, "The fastest is plain decoding.")


def test_settings_within_each_others_noise_have_no_winner_and_the_higher_mean_gets_the_config():
    verdict = verdict_on(plain=(100, 101, 99), short=(51, 49, 53), long=(50, 51, 49))
    assert (verdict.winner, verdict.chosen) == (None, LONG)
    assert "no winner: ngram at 5 cannot be told apart from ngram at 2." in verdict.reason
    assert "The config is for ngram at 5, since its measured speed-up is the highest" in verdict.reason
    assert [standing for _, _, standing in verdict.table()] == ["slower", "may be fastest", "may be fastest"]


def test_a_gain_within_the_noise_gets_the_config_of_plain_decoding():
    keys = verdict_on(plain=(100, 105, 95), short=(200, 201, 199), long=(97, 92, 102)).as_json()
    assert (keys["winner"], keys["chosen"], keys["speed_up"]) == (None, "plain decoding", 1)
    assert "since no speculation was shown to be faster" in keys["verdict"]
    _, _, long = keys["settings"]
    assert long["speed_up_low"] < 1 < long["speed_up"] < long["speed_up_high"]


def test_a_setting_that_is_ruled_out_is_no_rival():
    verdict = verdict_on(plain=(100, 101, 99), short=(51, 49, 53), long=(50, 51, 49), differences=1)
    assert verdict.winner == SHORT
    assert verdict.standing(LONG) == "ruled out"


def test_an_earlier_releases_measurement_has_an_unknown_interval_and_so_no_winner():
    report = SweepReport("model", [result(PLAIN, "chat", 1), timed(SHORT, 10, 10.1, 9.9)])
    verdict = judge(report)
    assert (verdict.winner, verdict.chosen) == (None, SHORT)
    assert "The uncertainty is unknown" in verdict.reason
    assert verdict.as_json()["speed_up_low"] is None
    plain, short = report.table()
    assert (plain[3], short[3], short[5]) == ("1.0 (?)", "10.0 (?)", "10.00x (?)")


def test_the_csv_file_has_the_columns_that_some_row_knows(tmp_path):
    sized = {"gpus": 2, "placement": "disaggregated", "prompt_tokens": 30.25, "output_tokens": 100.0}
    results = [result(PLAIN, "chat", 1), timed(SHORT, 10, 10.1, 9.9, **sized)]
    SweepReport("model", results).write_csv(tmp_path / "sweeps.csv")
    plain, short = csv.DictReader((tmp_path / "sweeps.csv").read_text().splitlines())
    assert [short[column] for column in sized] == ["2", "disaggregated", "30.2", "100.0"]
    assert [plain[column] for column in sized] == [""] * 4
    assert "speed_up_low" not in short


@pytest.mark.parametrize(("stored", "requests"), [({}, 2), ({"blocks": blocks(1, 1)}, 3)])
def test_a_sweep_that_an_earlier_release_began_goes_on_with_as_many_requests(tmp_path, stored, requests):
    config = parse_config({"model": "a/model"})
    prompts = [[{"role": "user", "content": "A"}]]
    store = Store(tmp_path)
    store.add(result(PLAIN, "chat", 1, fingerprint(PLAIN.for_one_replica(config), prompts * 2, 8), **stored))
    experiment = Experiment(config, [PLAIN, SHORT], {"chat": prompts}, [1], requests=None, max_tokens=8)
    (trial,) = experiment._trials(SHORT, SHORT.for_one_replica(config), store)
    assert len(trial.prompts) == requests
