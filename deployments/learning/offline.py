"""Train a drafter on a target's replies to some prompts, on this machine. This is `foredraft train`.

The target answers every prompt first, and then leaves its GPUs to the training. Until the drafter is whole,
the output folder has `unfinished/`, from which another run goes on:

    job.json        what the run was asked for
    examples/       one for each prompt that has been answered
    state-N.pt      the optimiser's, after training on N tokens
"""

import hashlib
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Protocol

import msgspec

from foredraft.cluster.config import Config, parse_config
from foredraft.cluster.errors import DeployError
from foredraft.cluster.placement.hardware import CPU
from foredraft.cluster.placement.pools import TRAINER, deployment_specs
from foredraft.cluster.placement.seating import place
from foredraft.cluster.policies.gate import acceptance_of
from foredraft.cluster.versions import HeldOutAcceptance
from foredraft.deployments.connecting import join_cluster
from foredraft.deployments.launch import Launch
from foredraft.deployments.learning.answering import Answering, Messages, answer_prompts
from foredraft.deployments.learning.workers import WorkerError, WorkerGroup
from foredraft.deployments.replica import prepare_replica
from foredraft.deployments.startup.nodes import this_machine
from foredraft.drafters.checkpoints.drafter_config import layers_read
from foredraft.drafters.checkpoints.pair import Pair
from foredraft.drafters.learning.buffer import BufferLimits, read_example, store_example, stored_numbers
from foredraft.drafters.learning.examples import MOST_STEP_ROWS
from foredraft.drafters.learning.learner import Learner, NotANumberError
from foredraft.drafters.learning.messages import basis_of
from foredraft.drafters.learning.store import lock_directory, write_checkpoint, write_whole

UNFINISHED = "unfinished"

_UNLIMITED = 1e15
_STEPS_AT_A_TIME = 4
_SAVE_SECONDS = 30
_SAVING_SHARE = 0.05  # of the time, at most
_SECRET_BYTES = 32
_BYTES_OF_A_TOKEN = 4  # of text, roughly
_BYTES_OF_A_FEATURE = 2


@dataclass(frozen=True)
class TrainingRequest:
    """What `foredraft train` is asked for."""

    config: Config
    prompts: Sequence[Messages]
    out: Path
    max_tokens: int
    temperature: float | None
    epochs: float | None  # None is the config's
    from_nothing: bool


@dataclass(frozen=True)
class TrainingResult:
    """What it came to."""

    answered: int  # prompts with a reply to learn from
    refusals: list[str]  # the cause of each
    trained_tokens: int
    held_out: HeldOutAcceptance
    held_out_before: HeldOutAcceptance | None  # of the drafter that it started from, if any


class Reporter(Protocol):
    """Something that shows how far a stage has come."""

    def __call__(self, stage: str, done: int, total: int, note: str = "") -> None: ...


class _Job(msgspec.Struct):
    """All that decides the examples. A run goes on only from one that was asked for the same."""

    drafter: str
    prompts: str  # their digest
    max_tokens: int
    temperature: float | None
    has_answered: bool = False
    refusals: list[str] = []


def train_drafter(request: TrainingRequest, report: Reporter) -> TrainingResult:
    """Write a drafter to `request.out`. Raises `DeployError`, and keeps its work for another run."""
    launch = _target_launch(request)
    work = request.out / UNFINISHED
    _require_room(request.out)
    pair = prepare_replica(launch, secrets.token_bytes(_SECRET_BYTES))
    try:
        with lock_directory(work):
            refusals = _answer(request, launch, pair, work, report)
            answered = _settle_held_out(work / "examples", refusals)
            with _learner(launch, pair, work / "examples") as learner:
                assert launch.config.learning is not None
                tokens = _train(learner, launch.config.learning.epochs, work, report)
                files = learner.checkpoint()
                held_out = acceptance_of(learner.replay(files.weights))
                before = None if launch.config.starts_from_nothing else acceptance_of(learner.replay(None))
            write_checkpoint(request.out, files)
        shutil.rmtree(work)
    except BlockingIOError:
        raise DeployError(f"--out: another run is writing to {request.out}") from None
    except OSError as error:
        raise DeployError(f"cannot write to {request.out}: {error.strerror}; run it again to go on") from None
    except (NotANumberError, WorkerError) as error:
        raise DeployError(f"training has failed: {error}; run it again to go on") from None
    return TrainingResult(answered, refusals, tokens, held_out, before)


def starts_from_nothing(config: Config, from_nothing: bool) -> bool:
    """Return whether training would, as it does unless the config has an EAGLE-3 drafter."""
    speculation = config.speculation
    return from_nothing or speculation.method != "eagle3" or not (speculation.model or speculation.subfolder)


def _training_config(request: TrainingRequest) -> Config:
    """Return the config of one target that samples every request whole, beside its drafter."""
    config = request.config
    values = config.model_dump(mode="json", include={"model", "rehearsal", "target", "learning"})
    speculation: dict[str, object] = {"method": "eagle3", "lookup": False}
    learning = values.get("learning") or {}
    if not starts_from_nothing(config, request.from_nothing):
        given = config.speculation.model_dump(exclude_none=True)
        speculation |= {key: given[key] for key in ("model", "subfolder", "revision") if key in given}
    learning |= {"directory": request.out, "tokens_per_second": _UNLIMITED}
    if request.epochs is not None:
        learning["epochs"] = request.epochs
    target = values["target"] | {"min_replicas": 1, "max_replicas": 1}
    # Neither a hit in the prefix cache nor the rest of too large a step would be sampled.
    target["engine_args"] = target["engine_args"] | {"enable_prefix_caching": False}
    target["engine_args"]["max_num_batched_tokens"] = MOST_STEP_ROWS
    here = this_machine().hardware.name
    values |= {"speculation": speculation, "learning": learning, "target": target}
    values["hardware"] = here if here in config.hardware else config.hardware[0]
    values["tracing"] = {"directory": None, "otlp_endpoint": None}
    return parse_config(values)


def _target_launch(request: TrainingRequest) -> Launch:
    """Return the target's launch. It and the trainer take turns, so each has the whole machine."""
    config = _training_config(request)
    nodes = [this_machine()]
    specs = deployment_specs(config, nodes)
    for spec in specs:
        problems = [] if spec.rehearsed else place([spec], nodes).problems
        if problems:
            raise DeployError(f"training runs on this machine, which cannot hold it. {problems[0]}")
    return Launch(config, specs[0], Path.cwd(), pools=specs[:1], nodes=nodes)


def _require_room(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise DeployError(f"--out: {out} is a file; name a folder")
    if out.exists() and not (out / UNFINISHED).is_dir() and any(out.iterdir()):
        raise DeployError(f"--out: {out} is not empty; name a new folder, or empty this one")


def _answer(request: TrainingRequest, launch: Launch, pair: Pair, work: Path, report: Reporter) -> list[str]:
    """Have the prompts answered that are not yet. Return the target's refusals."""
    digest = hashlib.sha256(msgspec.json.encode(request.prompts)).hexdigest()
    job = _Job(basis_of(launch.config), digest, request.max_tokens, request.temperature)
    job_file = work / "job.json"
    examples = work / "examples"
    remaining = dict(enumerate(request.prompts))
    stored = stored_numbers(examples)
    if stored and job_file.exists():
        job = _earlier_job(job, job_file)
    write_whole(job_file, msgspec.json.encode(job))
    if job.has_answered:
        return job.refusals

    for number in stored:
        remaining.pop(number, None)
    done = len(stored)

    def on_answer() -> None:
        nonlocal done
        done += 1
        report("Answering", done, len(request.prompts))

    report("Answering", done, len(request.prompts), _describe_room(pair, request, len(remaining), work))
    how = Answering(request.max_tokens, request.temperature, examples, on_answer)
    job.refusals = answer_prompts(pair, launch.on_cpu, remaining, how) if remaining else []
    job.has_answered = True
    write_whole(job_file, msgspec.json.encode(job))
    return job.refusals


def _describe_room(pair: Pair, request: TrainingRequest, prompts: int, work: Path) -> str:
    """Say how much of the disk so many prompts' features may take, before the time is spent."""
    assert pair.config.learning is not None
    prompt_tokens = len(msgspec.json.encode(request.prompts)) / len(request.prompts) / _BYTES_OF_A_TOKEN
    tokens = min(prompt_tokens + request.max_tokens, pair.config.learning.request_tokens)
    layers = len(layers_read(pair)) + 1
    needed = prompts * tokens * layers * pair.target.number("hidden_size") * _BYTES_OF_A_FEATURE
    free = shutil.disk_usage(work).free
    return f"features may take {needed / 1e9:.1f} of the {free / 1e9:.0f} GB that are free"


def _earlier_job(job: _Job, job_file: Path) -> _Job:
    """Return the unfinished run's job, or raise if that was asked for something else."""
    remedy = f"delete {job_file.parent} to begin again"
    try:
        earlier = msgspec.json.decode(job_file.read_bytes(), type=_Job)
    except ValueError:
        raise DeployError(f"--out: {job_file} is damaged; {remedy}") from None
    differences = {
        "another target or drafter": earlier.drafter != job.drafter,
        "other prompts": earlier.prompts != job.prompts,
        f"--max-tokens {earlier.max_tokens}": earlier.max_tokens != job.max_tokens,
        "another --temperature": earlier.temperature != job.temperature,
    }
    for difference, differs in differences.items():
        if differs:
            raise DeployError(
                f"--out: it holds an unfinished run with {difference}; repeat that, or {remedy}"
            )
    return earlier


def _settle_held_out(examples: Path, refusals: list[str]) -> int:
    """See that some examples are held out and some are not, however few. Return how many there are."""
    numbers = stored_numbers(examples)
    if len(numbers) < 2:
        cause = (
            f"the target refused {len(refusals):,}: {refusals[0]}"
            if refusals
            else "the others were too short"
        )
        shutil.rmtree(examples, ignore_errors=True)
        raise DeployError(
            f"{len(numbers)} of the prompts got a reply to learn from, and 2 are needed; {cause}"
        )
    first = read_example(examples, numbers[0])
    if all(read_example(examples, number).is_held_out == first.is_held_out for number in numbers):
        store_example(examples, numbers[0], replace(first, is_held_out=not first.is_held_out).encode())
    return len(numbers)


@contextmanager
def _learner(target: Launch, pair: Pair, examples: Path) -> Iterator[Learner]:
    (spec,) = [spec for spec in deployment_specs(target.config, target.nodes) if spec.name == TRAINER]
    if target.on_cpu:  # which has hidden any GPU from this process
        spec = spec.on(CPU)
    launch = replace(target, spec=spec, pools=[spec])
    limits = BufferLimits(most_bytes=inf, most_held_out=inf, directory=examples.absolute())
    if spec.pool.ranks == 1:
        from foredraft.drafters.learning.training import open_learner  # imports PyTorch

        yield open_learner(pair, limits, launch.cpu_threads)
        return
    with join_cluster("local"), closing(WorkerGroup(launch, limits)) as workers:
        yield workers


def _train(learner: Learner, epochs: float, work: Path, report: Reporter) -> int:
    """Train, going on from any state that is there. Return the number of tokens that were trained on."""
    contents = learner.contents()
    if not contents.can_train:
        raise DeployError("some worker has no reply to train on; give more prompts, or use fewer workers")
    total = round(epochs * contents.tokens)
    done = max((int(path.stem.removeprefix("state-")) for path in work.glob("state-*.pt")), default=0)
    if done:
        learner.load_state(_state_file(work, done).absolute())
    else:
        learner.choose_vocabulary()
    report("Training", done, total)

    save_at = time.monotonic() + _SAVE_SECONDS
    while done < total:
        trained = learner.train(_STEPS_AT_A_TIME)
        done += trained.tokens
        report("Training", min(done, total), total, f"loss {trained.loss:.2f}")
        if time.monotonic() >= save_at:
            began = time.monotonic()
            _save(learner.save_state, work, done)
            save_at = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - began) / _SAVING_SHARE)
    return done


def _save(save_state: Callable[[Path], None], work: Path, tokens: int) -> None:
    earlier = list(work.glob("state-*.pt"))
    save_state(_state_file(work, tokens).absolute())
    for path in earlier:
        path.unlink()


def _state_file(work: Path, tokens: int) -> Path:
    return work / f"state-{tokens}.pt"
