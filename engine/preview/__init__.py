"""Ask vLLM what it makes of a configuration on given hardware, on any machine and before anything loads.

vLLM settles on one platform for each process, so each kind of hardware gets a process of its own. This module
starts those and imports no vLLM. The rest of the package runs inside them.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
from foredraft.engine.plugins import PLATFORM_VARIABLE, cpu_environment

_SECONDS = 600  # importing vLLM takes a few of them, and the hub may take the rest
_MOST_PROCESSES = 3  # at a time; each holds about a gigabyte
_STAGE = "vLLM configuration"


@dataclass(frozen=True)
class Question:
    """One deployment to put to vLLM. Without `is_readable` checkpoints, only its options are parsed."""

    pair: Pair
    spec: DeploymentSpec
    is_readable: bool = True

    @property
    def hardware(self) -> Hardware:
        """What it computes on."""
        return CPU if self.spec.on_cpu else self.spec.hardware

    @property
    def has_tokenizer(self) -> bool:
        """False for a target of which this machine has only the config.json."""
        target = self.pair.target
        try:
            return bool(target.file("tokenizer_config.json") or target.tensors)
        except (DeployError, UnreadError):
            return False

    def without(self, *options: str) -> "Question":
        """The same question, with these of the target's engine options unset."""
        if self.spec.is_drafter:
            return self
        config = self.pair.config
        kept = {name: value for name, value in config.target.engine_args.items() if name not in options}
        pool = config.target.model_copy(update={"engine_args": kept})
        pair = replace(self.pair, config=config.model_copy(update={"target": pool}))
        return replace(self, pair=pair, spec=replace(self.spec, pool=pool))


@dataclass
class Preview:
    """vLLM's answer. `graphs` is None if it built no configuration."""

    findings: Review = field(default_factory=Review)
    graphs: GraphCount | None = None


def preview(questions: Sequence[Question]) -> list[Preview]:
    """An answer for each question, in their order."""
    answers = [Preview() for _ in questions]
    groups: dict[frozenset[tuple[str, str]], list[int]] = defaultdict(list)
    for index, question in enumerate(questions):
        if question.hardware.name in NAMED:
            groups[frozenset(_environment(question).items())].append(index)
        else:
            answers[index].findings.skipped[_STAGE] = "Foredraft has no description of this kind of GPU"
    with ThreadPoolExecutor(_MOST_PROCESSES) as pool:
        asking = {
            environment: pool.submit(_ask, [questions[index] for index in indices], dict(environment))
            for environment, indices in groups.items()
        }
    for environment, indices in groups.items():
        for index, answer in zip(indices, asking[environment].result(), strict=True):
            answers[index] = answer
    return answers


def _environment(question: Question) -> dict[str, str]:
    """A replica's, but with every GPU hidden."""
    environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    environment |= pool_environment(question.pair.config, question.spec.pool)
    environment |= cpu_environment(threads=1) | {PLATFORM_VARIABLE: question.hardware.name}
    if question.pair.target.offline:
        environment["HF_HUB_OFFLINE"] = "1"
    return environment


def _ask(questions: list[Question], environment: dict[str, str]) -> list[Preview]:
    with tempfile.TemporaryDirectory(prefix="foredraft-") as folder:
        answers = Path(folder, "answers")
        environment = environment | {"TMPDIR": folder}
        if environment[PLATFORM_VARIABLE] != CPU.name:  # what it learns of a model is not for a real engine
            environment["VLLM_CACHE_ROOT"] = folder
        try:
            ended = subprocess.run(
                [sys.executable, "-P", "-m", __name__, answers],
                input=pickle.dumps(questions),
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            failure = f"vLLM gave no answer in {_SECONDS} seconds"
        else:
            if answers.exists():
                return list(pickle.loads(answers.read_bytes()))
            last_line = ended.stdout.decode(errors="replace").strip().rpartition("\n")[2]
            failure = f"its process ended with code {ended.returncode}: {last_line}"
    return [Preview(Review(crashed={_STAGE: failure})) for _ in questions]
