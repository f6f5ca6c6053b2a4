"""Find out whether a configuration's checkpoints fit each other, before any weights load.

A *check* is a generator that takes a `Pair` and yields a sentence for each fault. `review` runs the checks in
this file, which hold for every method, and then the method's own.
"""

import logging
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from foredraft.cluster.config.http_options import key_warnings, option_warnings
from foredraft.cluster.errors import DeployError, PassingError
from foredraft.drafters.checkpoints.adapters import adapter_names
from foredraft.drafters.checkpoints.blank import require_a_shape
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair, in_default_subfolder
from foredraft.drafters.methods import made_for, method_of
from foredraft.drafters.methods.checks import COLOCATE, heads_over_ranks
from foredraft.drafters.methods.draft_model import DRAFT_MODEL
from foredraft.drafters.methods.learning import LEARNING_CHECKS
from foredraft.drafters.methods.method import Advice, Check
from foredraft.drafters.methods.tensors import target_tensors

CRASH_NOTICE = "A check crashed"

# An architecture whose name holds one of these is a drafter.
_DRAFTER_MARKS = ("eagle", "dflash", "dspark", "draftmodel", "assistant")

logger = logging.getLogger(__name__)


@dataclass
class Review:
    """What a series of checks found. Only `problems` stop a deployment."""

    passed: list[str] = field(default_factory=list)  # names of checks
    skipped: dict[str, str] = field(default_factory=dict)  # a check's name, to why it cannot be made here
    problems: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    crashed: dict[str, str] = field(default_factory=dict)  # a check's name, to its exception and where
    passing: list[str] = field(default_factory=list)  # those of the problems that may pass by themselves

    def run(self, pair: Pair, *checks: Check) -> "Review":
        """Run these checks, record what they find, and return this review."""
        for check in checks:
            self._run_one(pair, check)
        self._drop_repeats()
        return self

    def add_crash(self, name: str, what: str) -> None:
        """Record and log that a check itself failed."""
        self.crashed[name] = what
        logger.warning("%s, which is a fault in Foredraft, so %s is unchecked: %s", CRASH_NOTICE, name, what)

    def include(self, other: "Review") -> None:
        """Add another review's findings to this one's."""
        self.passed += other.passed
        self.skipped |= other.skipped
        self.problems += other.problems
        self.passing += other.passing
        self.advice += other.advice
        for name, what in other.crashed.items():
            self.add_crash(name, what)
        self._drop_repeats()

    @property
    def may_pass(self) -> bool:
        """Whether there are problems, and all of them may pass by themselves."""
        return bool(self.problems) and set(self.problems) <= set(self.passing)

    def require(self) -> None:
        """Raise `DeployError` if there are problems, as a `PassingError` if they all may pass.

        A crash says nothing against the configuration.
        """
        if self.problems:
            error_type = PassingError if self.may_pass else DeployError
            raise error_type("\n".join(self.problems))

    def _run_one(self, pair: Pair, check: Check) -> None:
        """Run a check. What it has yielded before it raises still counts."""
        name = check.__name__.replace("_", " ").replace("vllm", "vLLM")
        has_passed = True
        try:
            for finding in check(pair):
                has_passed = False
                if isinstance(finding, Advice):
                    self.advice.append(finding)
                else:
                    self.problems.append(finding)
        except PassingError as error:
            self.problems.append(str(error))
            self.passing.append(str(error))
        except DeployError as error:
            self.problems.append(str(error))
        except UnreadError as reason:
            self.skipped[name] = str(reason)
        except Exception as error:
            self.add_crash(name, _describe_crash(error))
        else:
            if has_passed:
                self.passed.append(name)

    def _drop_repeats(self) -> None:
        """Keep one of each finding. A check that was skipped for any deployment has not passed."""
        self.passed = [name for name in _unique(self.passed) if name not in self.skipped]
        self.problems = _unique(self.problems)
        self.passing = _unique(self.passing)
        self.advice = _unique(self.advice)


def review(pair: Pair) -> Review:
    """Check a pair by its config.json files, tokenizers and safetensors headers.

    The checks run in stages. A stage that finds a problem is the last, since later ones would only repeat it.
    """
    method = method_of(pair)
    lacks_its_drafter = method.checkpoint == "needed" and pair.separate is None
    method_checks = () if lacks_its_drafter else method.checks
    stages = [
        (method_and_placement, checkpoints_exist),
        (kind_of_target, kind_of_drafter, adapter_names),
        (
            heads_over_ranks,
            target_tensors,
            *method_checks,
            *(LEARNING_CHECKS if pair.config.learning else ()),
        ),
    ]

    findings = Review(advice=option_warnings(pair.config) + key_warnings(os.environ))
    for checks in stages:
        findings.run(pair, *checks)
        if findings.problems:
            break
    return findings


def method_and_placement(pair: Pair) -> Iterator[str]:
    """Check that the method goes with `speculation.model` and with `placement`.

    This needs no download, unless the drafter must be looked for in the target's checkpoint.
    """
    method = method_of(pair)
    if method.checkpoint == "refused" and pair.separate:
        yield f"speculation: method {method.name} takes no `model`; remove it, or use draft_model"
    if pair.is_remote and method.why_colocated:
        yield f"placement: {method.name} cannot be disaggregated, since {method.why_colocated}; {COLOCATE}"
    if pair.config.starts_from_nothing and not pair.separate:
        require_a_shape(pair.target)
        raise PassingError("model: the hub was away when its drafter's shape was worked out; try again")
    if method.checkpoint == "needed" and not pair.separate:
        if in_default_subfolder(pair.target, method.name):  # raises if the subfolders cannot be seen
            raise PassingError("model: the hub was away when its drafter was looked for; try again")
        yield (
            f"speculation: method {method.name} needs `model`, the drafter's hub name or folder, or "
            "`subfolder`, its folder in the target"
        )


def checkpoints_exist(pair: Pair) -> Iterator[str]:
    """Check that each checkpoint has a config.json. One that cannot be read hides no fault in the other."""
    checkpoints = [pair.target]
    if pair.separate:
        checkpoints.append(pair.separate)

    unread: UnreadError | PassingError | None = None
    for checkpoint in checkpoints:
        try:
            _ = checkpoint.config
        except PassingError as error:
            unread = error
        except DeployError as error:
            yield str(error)
        except UnreadError as reason:
            unread = unread or reason
    if unread:
        raise unread


def kind_of_target(pair: Pair) -> Iterator[str]:
    """Check that `model` names a target, and not a drafter."""
    target = pair.target
    is_marked = any(mark in target.architecture.lower() for mark in _DRAFTER_MARKS)
    is_multimodal = target.architecture.endswith("ForConditionalGeneration")  # such as Eagle2.5-VL
    is_drafter = "speculators_config" in target.config or (is_marked and not is_multimodal)
    if not is_drafter:
        return
    verifier = target.config.get("speculators_config", {}).get("verifier", {})
    its_target = verifier.get("name_or_path") or "its target"
    yield (
        f"model: {target.name} is a drafter; move it to `speculation.model`, with "
        f"`method: {made_for(target).name}`, and set `model` to {its_target}"
    )


def kind_of_drafter(pair: Pair) -> Iterator[str]:
    """Check that the drafter was made for the method that the configuration names."""
    method = method_of(pair)
    if method.checkpoint != "needed" or not pair.separate:
        return
    its_method = made_for(pair.separate)
    if its_method is method:
        return
    kind = "an ordinary language model" if its_method is DRAFT_MODEL else f"a drafter for {its_method.name}"
    yield (
        f"speculation.method: {method.name} cannot run {pair.separate.location}, which is {kind}; "
        f"set `method: {its_method.name}`"
    )


def _describe_crash(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"


def _unique(items: list[str]) -> list[str]:
    return list(dict.fromkeys(items))
