"""Every check of a configuration that needs no replica. `foredraft check` and the builder both run these.

There are two steps. The review reads the checkpoints' configurations and headers, which is quick. The preview
has vLLM build each deployment's configuration in another process, which takes seconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.graphs import GraphCount
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review, checkpoints_exist, method_and_placement, review
from foredraft.drafters.methods import method_of
from foredraft.engine.causes import is_about_an_absent_hub
from foredraft.engine.launch.proposals import Proposals
from foredraft.engine.preview import CONFIGURATION_CHECK, Question, preview

CHECKPOINTS_CHECK = "checkpoints"  # what is skipped if they cannot be found

# Engine options that name a file, each with the options that mean nothing without that file.
_FILE_OPTIONS = {
    "chat_template": (),
    "lora_modules": (),
    "tool_parser_plugin": ("tool_call_parser", "enable_auto_tool_choice"),
    "reasoning_parser_plugin": ("reasoning_parser",),
}


@dataclass(frozen=True)
class Engine:
    """The vLLM engine that one deployment's replicas would run."""

    deployment: str
    hardware: str
    graphs: GraphCount | None  # None if its configuration was refused, or cannot be built on this machine
    proposals: Proposals | None = None  # the same, and also for a drafter and for plain decoding


@dataclass(frozen=True)
class Verdict:
    """The result of all the checks of a configuration."""

    findings: Review
    engines: list[Engine]  # empty if the config.json files cannot be read, or vLLM was not asked


def vet(
    pair: Pair,
    wanted: Sequence[DeploymentSpec],
    always_ask_vllm: bool = False,
    may_be_elsewhere: bool = False,
) -> Verdict:
    """Review the checkpoints, and then ask vLLM about each of the `wanted` deployments.

    vLLM is not asked if the review has found a problem, unless `always_ask_vllm` is set. With
    `may_be_elsewhere`, a file that this machine cannot find is no fault, since a replica's node may have it.
    """
    findings = _review_checkpoints(pair, may_be_elsewhere)
    review_failed = bool(findings.problems)
    if review_failed and not always_ask_vllm:
        return Verdict(findings, engines=[])

    is_readable = _can_read_configs(pair)
    questions = [Question(pair, spec, is_readable) for spec in wanted if not spec.is_for_learning]
    if may_be_elsewhere:
        questions = [_without_file_options(question) for question in questions]
    if not is_readable:  # then vLLM can judge only the engine options
        questions = [question for question in questions if question.spec.pool.engine_args]
        if not review_failed:
            findings.skipped[CONFIGURATION_CHECK] = "a config.json cannot be read"

    engines: list[Engine] = []
    for question, answer in zip(questions, preview(questions), strict=True):
        if review_failed:  # vLLM's account of the same faults would only confuse
            answer.findings.problems = _about_engine_options(answer.findings.problems)
        answer.findings.passing += filter(is_about_an_absent_hub, answer.findings.problems)
        findings.include(answer.findings)
        if is_readable:
            engines.append(
                Engine(question.spec.name, question.hardware.name, answer.graphs, answer.proposals)
            )
    return Verdict(findings, engines)


def _review_checkpoints(pair: Pair, may_be_elsewhere: bool) -> Review:
    """Review the pair or, if its checkpoints may be elsewhere and are not here, check what needs neither."""
    if not may_be_elsewhere:
        return review(pair)
    existence = Review().run(pair, checkpoints_exist)
    absences = existence.problems
    if not absences:
        return review(pair)
    if existence.may_pass:  # the hub is away, which says nothing of where they are
        return existence

    findings = Review(skipped={CHECKPOINTS_CHECK: "; ".join(absences)})
    drafter_may_be_in_target = pair.separate is None and method_of(pair).checkpoint == "needed"
    if not drafter_may_be_in_target:
        findings.run(pair, method_and_placement)
    return findings


def _can_read_configs(pair: Pair) -> bool:
    try:
        return all(checkpoint.config for checkpoint in (pair.target, pair.drafter))
    except (DeployError, UnreadError):
        return False


def _without_file_options(question: Question) -> Question:
    for option, dependents in _FILE_OPTIONS.items():
        if option in question.spec.pool.engine_args:
            question = question.without(option, *dependents)
    return question


def _about_engine_options(problems: list[str]) -> list[str]:
    return [problem for problem in problems if ".engine_args:" in problem]
