"""Every check of a configuration that needs no replica. `foredraft check` and the builder both run these."""

from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.graphs import GraphCount
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review, checkpoints_exist, method_and_placement, review
from foredraft.drafters.methods import method_of
from foredraft.engine.preview import Question, preview

# Engine options that name a file, each with the options that mean nothing without that file.
_FILE_OPTIONS = {
    "chat_template": (),
    "tool_parser_plugin": ("tool_call_parser", "enable_auto_tool_choice"),
    "reasoning_parser_plugin": ("reasoning_parser",),
}


@dataclass(frozen=True)
class Engine:
    """One deployment's vLLM. `graphs` is None if its configuration was refused, or cannot be built here."""

    deployment: str
    hardware: str
    graphs: GraphCount | None


@dataclass(frozen=True)
class Verdict:
    findings: Review
    engines: list[Engine]  # empty if the config.json files cannot be read, or vLLM was not asked


def vet(
    pair: Pair,
    wanted: Sequence[DeploymentSpec],
    always_ask_vllm: bool = False,
    may_be_elsewhere: bool = False,
) -> Verdict:
    """Review the checkpoints' headers, and then ask vLLM, which takes seconds, unless they have failed.

    With `may_be_elsewhere`, a file that this machine cannot find is no fault, as a replica's node may.
    """
    existence = Review().run(pair, checkpoints_exist)
    if may_be_elsewhere and existence.problems:
        findings = Review(skipped={"checkpoints": "; ".join(existence.problems)})
        if pair.separate or method_of(pair).checkpoint != "needed":  # else it would look in the target
            findings.run(pair, method_and_placement)
    else:
        findings = review(pair)
    if findings.problems and not always_ask_vllm:
        return Verdict(findings, [])

    is_readable = _is_readable(pair)
    questions = [Question(pair, spec, is_readable) for spec in wanted]
    if may_be_elsewhere:
        questions = [_without_files(question) for question in questions]
    if not is_readable and not findings.problems:
        findings.skipped["vLLM configuration"] = "a config.json cannot be read"
    if not is_readable:  # then only the options can be judged
        questions = [question for question in questions if question.spec.pool.engine_args]
    has_failed, engines = bool(findings.problems), []
    for question, answer in zip(questions, preview(questions), strict=True):
        if has_failed:  # vLLM's account of the same faults would only confuse
            answer.findings.problems = [each for each in answer.findings.problems if ".engine_args:" in each]
        findings.include(answer.findings)
        engines.append(Engine(question.spec.name, question.hardware.name, answer.graphs))
    return Verdict(findings, engines if is_readable else [])


def _without_files(question: Question) -> Question:
    for option, dependents in _FILE_OPTIONS.items():
        if option in question.spec.pool.engine_args:
            question = question.without(option, *dependents)
    return question


def _is_readable(pair: Pair) -> bool:
    try:
        return all(checkpoint.config for checkpoint in (pair.target, pair.drafter))
    except (DeployError, UnreadError):
        return False
