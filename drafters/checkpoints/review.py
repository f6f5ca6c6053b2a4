"""Whether a configuration's checkpoints fit each other, found out before any weights load."""

import logging
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from foredraft.cluster.errors import DeployError
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair, in_default_subfolder
from foredraft.drafters.methods import made_for, method_of
from foredraft.drafters.methods.checks import COLOCATE, heads_over_ranks, target_tensors
from foredraft.drafters.methods.draft_model import DRAFT_MODEL
from foredraft.drafters.methods.method import Advice, Check

CRASH_NOTICE = "A check crashed"

logger = logging.getLogger(__name__)


@dataclass
class Review:
    """What a series of checks found."""

    passed: list[str] = field(default_factory=list)  # names of checks
    skipped: dict[str, str] = field(default_factory=dict)  # to the reason
    problems: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    crashed: dict[str, str] = field(default_factory=dict)  # a check's name, to its exception and where

    def run(self, pair: Pair, *checks: Check) -> "Review":
        for check in checks:
            name, found = check.__name__.replace("_", " ").replace("vllm", "vLLM"), list[str]()
            try:
                found.extend(check(pair))
                if not found:
                    self.passed.append(name)
            except DeployError as error:
                found.append(str(error))
            except UnreadError as reason:
                self.skipped[name] = str(reason)
            except Exception as error:
                self.add_crash(name, _describe(error))
            self.advice += [each for each in found if isinstance(each, Advice)]
            self.problems += [each for each in found if not isinstance(each, Advice)]
        self._drop_repeats()
        return self

    def add_crash(self, name: str, what: str) -> None:
        self.crashed[name] = what
        logger.warning("%s, which is a fault in Foredraft, so %s is unchecked: %s", CRASH_NOTICE, name, what)

    def include(self, other: "Review") -> None:
        self.passed += other.passed
        self.skipped |= other.skipped
        self.problems += other.problems
        self.advice += other.advice
        for name, what in other.crashed.items():
            self.add_crash(name, what)
        self._drop_repeats()

    def require(self) -> None:
        """Raise for its problems. A check that crashed says nothing against the configuration."""
        if self.problems:
            raise DeployError("\n".join(self.problems))

    def _drop_repeats(self) -> None:
        self.passed = [name for name in dict.fromkeys(self.passed) if name not in self.skipped]
        self.problems = list(dict.fromkeys(self.problems))
        self.advice = list(dict.fromkeys(self.advice))


def _describe(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})"


def method_and_placement(pair: Pair) -> Iterator[str]:
    """Needs no download, unless the drafter must be looked for in the target's checkpoint."""
    method = method_of(pair)
    if method.checkpoint == "refused" and pair.separate:
        yield f"speculation: method {method.name} takes no `model`; remove it, or use draft_model"
    if pair.is_remote and method.why_colocated:
        yield f"placement: {method.name} cannot be disaggregated, since {method.why_colocated}; {COLOCATE}"
    if method.checkpoint == "needed" and not pair.separate:
        in_default_subfolder(pair.target, method.name)  # raises if that cannot be told
        yield (
            f"speculation: method {method.name} needs `model`, the drafter's hub name or folder, or "
            "`subfolder`, its folder in the target"
        )


def checkpoints_exist(pair: Pair) -> Iterator[str]:
    unread = None
    for checkpoint in filter(None, (pair.target, pair.separate)):
        try:
            _ = checkpoint.config
        except DeployError as error:
            yield str(error)
        except UnreadError as reason:
            unread = reason
    if unread:
        raise unread


def kind_of_target(pair: Pair) -> Iterator[str]:
    target = pair.target
    marks = ("eagle", "dflash", "dspark", "draftmodel", "assistant")
    is_marked = any(mark in target.architecture.lower() for mark in marks)
    is_multimodal = target.architecture.endswith("ForConditionalGeneration")  # such as Eagle2.5-VL
    if "speculators_config" in target.config or (is_marked and not is_multimodal):
        verifier = target.config.get("speculators_config", {}).get("verifier", {}).get("name_or_path")
        yield (
            f"model: {target.name} is a drafter; move it to `speculation.model`, with "
            f"`method: {made_for(target).name}`, and set `model` to {verifier or 'its target'}"
        )


def kind_of_drafter(pair: Pair) -> Iterator[str]:
    method = method_of(pair)
    if method.checkpoint != "needed" or not pair.separate:
        return
    found = made_for(pair.separate)
    if found is not method:
        kind = "an ordinary language model" if found is DRAFT_MODEL else f"a drafter for {found.name}"
        yield (
            f"speculation.method: {method.name} cannot run {pair.separate.location}, which is {kind}; "
            f"set `method: {found.name}`"
        )


def review(pair: Pair) -> Review:
    """Check the pair by its headers. A stage that finds a problem is the last, as others would repeat it."""
    result = Review()
    method = method_of(pair)
    is_found = pair.separate is not None or method.checkpoint != "needed"
    stages = [
        (method_and_placement, checkpoints_exist),
        (kind_of_target, kind_of_drafter),
        (heads_over_ranks, target_tensors, *(method.checks if is_found else ())),
    ]
    for stage in stages:
        if result.run(pair, *stage).problems:
            break
    return result
