"""Ask vLLM what it makes of a configuration on given hardware, on any machine and before anything loads.

`preview` takes a `Question` for each deployment and returns a `Preview` for each. vLLM settles on one
platform for each process, so each kind of hardware gets a process of its own. This module starts those
processes and imports no vLLM. The rest of the package runs inside them:

- `__main__.py` receives the questions, and `checks.py` answers each one.
- `cuda.py` and `rocm.py` are vLLM's platforms for a GPU that is described and not present.
- `refusals.py` turns vLLM's exceptions into findings.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.graphs import GraphCount
from foredraft.cluster.placement.hardware import CPU, NAMED, Hardware
from foredraft.cluster.placement.pools import DeploymentSpec
from foredraft.drafters.checkpoints.checkpoint import UnreadError
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.checkpoints.review import Review
from foredraft.engine.launch.options import pool_environment
from foredraft.engine.launch.proposals import Proposals
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment

CONFIGURATION_CHECK = "vLLM configuration"  # as a review lists `vllm_configuration` of checks.py

_TIMEOUT_SECONDS = 600  # importing vLLM takes a few of them, and the hub may take the rest
_MOST_PROCESSES = 3  # at a time; each holds about a gigabyte

# A process's environment variables, in a form that can be a dictionary's key.
_Environment = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Question:
    """One deployment to put to vLLM."""

    pair: Pair
    spec: DeploymentSpec
    is_readable: bool = True  # whether the config.json files are here; if not, only the options are parsed

    @property
    def hardware(self) -> Hardware:
        """What the deployment computes on, which in a rehearsal is the CPU."""
        return CPU if self.spec.on_cpu else self.spec.hardware

    @property
    def runs_the_drafter(self) -> bool:
        """Whether this deployment drafts: the Drafter if the pair is disaggregated, or else a Target."""
        return self.spec.is_drafter == self.pair.is_remote

    @property
    def has_tokenizer(self) -> bool:
        """Whether this machine can read more of the target than its config.json."""
        target = self.pair.target
        try:
            return bool(target.file("tokenizer_config.json") or target.tensors)
        except (DeployError, UnreadError):
            return False

    def without(self, *options: str) -> "Question":
        """Return the same question, with these of the target's engine options unset."""
        if self.spec.is_drafter:
            return self
        config = self.pair.config
        kept = {name: value for name, value in config.target.engine_args.items() if name not in options}
        pool = config.target.model_copy(update={"engine_args": kept})
        pair = replace(self.pair, config=config.model_copy(update={"target": pool}))
        return replace(self, pair=pair, spec=replace(self.spec, pool=pool))


@dataclass
class Preview:
    """What vLLM made of one deployment."""

    findings: Review = field(default_factory=Review)
    graphs: GraphCount | None = None  # None if vLLM built no configuration
    proposals: Proposals | None = None  # the same, and also for a drafter and for plain decoding


def preview(questions: Sequence[Question]) -> list[Preview]:
    """Return an answer for each question, in their order.

    Questions that need the same environment share a process, since importing vLLM takes most of the time.
    """
    answers = [Preview() for _ in questions]
    indices_by_environment: dict[_Environment, list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        if question.hardware.name in NAMED:
            indices_by_environment[_environment_for(question)].append(index)
        else:
            reason = "Foredraft has no description of this kind of GPU"
            answers[index].findings.skipped[CONFIGURATION_CHECK] = reason

    processes: dict[_Environment, Future[list[Preview]]] = {}
    with ThreadPoolExecutor(_MOST_PROCESSES) as executor:
        for environment, indices in indices_by_environment.items():
            its_questions = [questions[index] for index in indices]
            processes[environment] = executor.submit(_ask_in_a_process, its_questions, environment)

    for environment, indices in indices_by_environment.items():
        for index, answer in zip(indices, processes[environment].result(), strict=True):
            answers[index] = answer
    return answers


def _environment_for(question: Question) -> _Environment:
    """Return the environment of one of the deployment's replicas, but with every GPU hidden."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    variables |= pool_environment(question.pair.config, question.spec.pool)
    variables |= cpu_environment(threads=1)
    variables[PLATFORM_VARIABLE] = question.hardware.name
    if question.pair.target.offline:
        variables["HF_HUB_OFFLINE"] = "1"
    return frozenset(variables.items())


def _ask_in_a_process(questions: list[Question], environment: _Environment) -> list[Preview]:
    """Run `__main__.py` on these questions. If it gives no answers, each is recorded as a crash."""
    with tempfile.TemporaryDirectory(prefix="foredraft-") as folder:
        variables = os.environ | dict(environment) | {"TMPDIR": folder}
        if variables[PLATFORM_VARIABLE] != CPU.name:
            # What vLLM learns of a model on a described GPU must not be cached for a real engine.
            variables["VLLM_CACHE_ROOT"] = folder

        answers_file = Path(folder, "answers")
        try:
            process = subprocess.run(
                [sys.executable, "-P", "-m", __name__, answers_file],
                input=pickle.dumps(questions),
                env=variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return _crashes(questions, f"vLLM gave no answer in {_TIMEOUT_SECONDS} seconds")

        if answers_file.exists():
            answers: list[Preview] = pickle.loads(answers_file.read_bytes())
            return answers

    output_lines = process.stdout.decode(errors="replace").strip().split("\n")
    return _crashes(questions, f"its process ended with code {process.returncode}: {output_lines[-1]}")


def _crashes(questions: list[Question], cause: str) -> list[Preview]:
    return [Preview(Review(crashed={CONFIGURATION_CHECK: cause})) for _ in questions]
