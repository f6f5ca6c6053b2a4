"""A drafter that learns from nothing while it serves, beside plain decoding in the same cluster.

It is sent the first file's prompts, and then those of the second as a change of traffic. The last prompts of
each file are kept for judging, and opt out of learning. Every setting of `learning` has its default.
"""

import argparse
import shutil
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.spread import ratio
from benchmarks.turns import served, turn_order
from foredraft.cli.inputs.prompts import Conversation, read_prompts
from foredraft.cli.output.terminal import err, print_json
from foredraft.cluster.status import LearningStatus, Status, TrainerReport
from tests.support.learning import add_noise, changed_copy
from tests.support.models import SMALL_DRAFTER
from tests.support.serving import BIN, ServeRun, wait_for

TOKENS = 128
CONCURRENCY = 32
JUDGING_PROMPTS = 48
_LOOK_SECONDS = 10
_LAST_CANDIDATE_SECONDS = 150
DRAFTING = {"method": "eagle3", "num_speculative_tokens": 3, "lookup": False}
APPS = {
    "plain": {"model": SMALL_DRAFTER, "speculation": "none"},
    "learning": {"model": SMALL_DRAFTER, "speculation": DRAFTING, "learning": {"directory": "drafters"}},
}


@dataclass(frozen=True)
class Answer:
    """One reply, as far as it is compared."""

    text: str
    seconds: float
    rounds: int
    accepted: int


def answer(http: httpx.Client, app: str, prompt: Conversation, learns: bool, tokens: int = TOKENS) -> Answer:
    """Ask an application for a greedy reply."""
    request = {"messages": prompt, "max_tokens": tokens, "temperature": 0}
    began = time.perf_counter()
    response = http.post(
        f"/{app}/v1/chat/completions", json=request, headers={"x-foredraft-learn": str(learns)}
    )
    seconds = time.perf_counter() - began
    reply = response.raise_for_status().json()
    counts = (reply.get("metrics") or {}).get("speculative_decoding") or {}
    accepted = counts.get("num_accepted_draft_tokens", 0)
    return Answer(
        reply["choices"][0]["message"]["content"], seconds, counts.get("num_spec_steps", 0), accepted
    )


def accepted_length(answers: Sequence[Answer]) -> float:
    return 1 + sum(each.accepted for each in answers) / max(sum(each.rounds for each in answers), 1)


class Experiment:
    """The running cluster."""

    def __init__(self, run: ServeRun) -> None:
        self._run = run
        self._http = httpx.Client(base_url=run.url, timeout=600)

    def status(self) -> Status:
        return Status.model_validate(self._http.get("/learning/foredraft/status").json())

    def learning(self) -> LearningStatus:
        return wait_for(lambda: self.status().learning, what="the registry", pause=1)

    def send(self, prompts: Sequence[Conversation], learns: bool) -> list[Answer]:
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            return list(pool.map(lambda prompt: answer(self._http, "learning", prompt, learns), prompts))

    def learn_from(self, prompts: Sequence[Conversation]) -> dict[str, object]:
        """Send the prompts, and wait until the trainer has used them up and has judged its last candidate."""
        began = time.monotonic()
        self.send(prompts, learns=True)
        answered_at = time.monotonic()
        minutes_by_version: dict[int, float] = {}

        def look() -> TrainerReport:
            time.sleep(_LOOK_SECONDS)
            learning = self.learning()
            minutes_by_version.setdefault(learning.in_use, round((time.monotonic() - began) / 60, 1))
            err.print(f"{learning.trainer}")
            return learning.trainer

        trainer = look()
        while trainer.activity != "waiting for traffic":
            trainer = look()
        deadline = time.monotonic() + _LAST_CANDIDATE_SECONDS  # it may have judged that already
        while look().candidates == trainer.candidates and time.monotonic() < deadline:
            pass
        time.sleep(2 * _LOOK_SECONDS)  # for the verdict to reach the target
        return {
            "prompts": len(prompts),
            "minutes_to_answer": round((answered_at - began) / 60, 1),
            "minutes_in_all": round((time.monotonic() - began) / 60, 1),
            "minutes_by_version": minutes_by_version,
        }

    def compare(self, prompts: Sequence[Conversation]) -> dict[str, object]:
        """Have both applications answer each prompt alone, in turns."""
        answers: dict[str, list[Answer]] = {app: [] for app in APPS}
        for turn, prompt in enumerate(prompts):
            for app in turn_order(list(APPS), turn):
                answers[app].append(answer(self._http, app, prompt, learns=False))
        plain, learnt = answers["plain"], answers["learning"]
        return {
            "version": self.learning().in_use,
            "mean_accepted_length": accepted_length(learnt),
            "speed_over_plain": ratio([each.seconds for each in learnt], [each.seconds for each in plain]),
            "same_text": sum(ours.text == theirs.text for ours, theirs in zip(learnt, plain, strict=True)),
            "of": len(prompts),
        }

    def offer_a_bad_candidate(self, prompts: Sequence[Conversation]) -> dict[str, object]:
        """Offer the best version with noise in it, and then force it while these prompts are sent."""
        good = self.learning().in_use
        folder = self._run.folder
        bad = changed_copy(
            folder / "drafters" / f"v{good}", folder / "bad", lambda weights: add_noise(weights, 0.1)
        )
        command = [BIN / "foredraft", "versions", "offer", bad, "--address", self._run.ray_address]
        refusal = subprocess.run(command, capture_output=True, text=True, check=False).stderr.strip()
        stayed = self.learning().in_use == good
        subprocess.run([*command, "--force"], capture_output=True, check=True)
        time.sleep(3)
        self.send(prompts, learns=False)
        learning = self.learning()
        forced = learning.versions[-1]
        return {
            "refused": stayed,
            "refusal": refusal.partition("promoted: ")[2],
            "forced": f"{forced.standing}: {forced.reason}",
            "back_at_the_good_version": learning.in_use == good,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path, help="the first traffic's prompts")
    parser.add_argument("second", type=Path, help="those of the traffic that follows")
    parser.add_argument("--requests", type=int, default=1000, help="of each file, at most")
    parser.add_argument("--keep", type=Path, help="a new folder, for the versions")
    options = parser.parse_args()
    first = read_prompts(options.first)
    second = read_prompts(options.second)

    results: dict[str, object] = {}

    def note(name: str, result: object) -> None:
        results[name] = result
        err.print(f"{name}: {result}", soft_wrap=True)

    began = time.monotonic()
    with served(APPS) as run:
        note("minutes_to_start", round((time.monotonic() - began) / 60, 1))
        experiment = Experiment(run)
        pids = [target.pid for target in experiment.status().targets]
        note("first_traffic", experiment.learn_from(first[:-JUDGING_PROMPTS][: options.requests]))
        note("on_the_first", experiment.compare(first[-JUDGING_PROMPTS:]))
        note(
            "on_the_second_before", accepted_length(experiment.send(second[-JUDGING_PROMPTS:], learns=False))
        )
        note("second_traffic", experiment.learn_from(second[:-JUDGING_PROMPTS][: options.requests]))
        note("on_the_second", experiment.compare(second[-JUDGING_PROMPTS:]))
        note("on_the_first_after", accepted_length(experiment.send(first[-JUDGING_PROMPTS:], learns=False)))
        note("bad_candidate", experiment.offer_a_bad_candidate(second[-JUDGING_PROMPTS:]))
        note("same_engine", pids == [target.pid for target in experiment.status().targets])
        note("versions", [version.model_dump(mode="json") for version in experiment.learning().versions])
        if options.keep:
            time.sleep(5)  # for the rollback to reach the ledger
            shutil.copytree(run.folder / "drafters", options.keep)
    print_json(results)


if __name__ == "__main__":
    main()
