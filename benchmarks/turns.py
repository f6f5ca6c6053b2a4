"""What the benchmarks share: their prompts, and a way for rival servers to take turns on one machine.

A machine's speed drifts from minute to minute. When the rivals take turns on each prompt, a slow spell falls
on all of them alike.
"""

import argparse
import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, harmonic_mean

import msgspec
import psutil

import tests.conftest  # noqa: F401  # keeps Ray on loopback
from benchmarks.spread import spread
from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.load import Figures, interleave
from foredraft.cli.output.terminal import err
from tests.support.serving import BIN, ServeRun, free_port, write_config


@dataclass(frozen=True)
class Rival:
    """A server that takes part in a comparison."""

    url: str
    pid: int | None = None  # this process and its descendants are paused while others have their turn
    beside_pid: int | None = None  # another rival's process that goes on running during this one's turn


@dataclass(frozen=True)
class Score:
    """One rival's figures over all its turns."""

    tokens_per_second: float
    ttft_ms: float  # the mean of each turn's mean, as is the next
    tpot_ms: float
    mean_accepted_length: float | None  # None without speculation
    seconds: list[float]  # of each turn
    tokens_per_second_by_turn: dict[str, float]


def parser_with_prompt_files(description: str) -> argparse.ArgumentParser:
    """Return a parser whose positional arguments, `files`, are prompt files."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="*", type=Path, help="prompt files; default: the built-in prompts")
    return parser


def mixed_prompts(files: Sequence[Path]) -> list[Conversation]:
    """Return a prompt from each file in turn, or the built-in prompts if there are no files."""
    if not files:
        return built_in_prompts()
    return interleave([read_prompts(path) for path in files])


@contextlib.contextmanager
def served(apps: Mapping[str, Mapping]) -> Iterator[ServeRun]:
    """Run `serve run` on these applications' arguments. Each is served at the route of its name."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        port = free_port()
        config = write_config(folder, port, apps)
        with ServeRun(folder, [config], port) as run:
            run.wait_until_ready(*(f"/{app}" for app in apps))
            yield run


def turn_order(names: Sequence[str], turn: int) -> list[str]:
    """Return the order in which rivals go. Every other turn reverses it, so that none is always first."""
    return list(reversed(names)) if turn % 2 else list(names)


def take_turns(
    rivals: Mapping[str, Rival], turns: Sequence[Sequence[Conversation]], concurrency: int, tokens: int
) -> dict[str, Score]:
    """Have every rival answer each turn's prompts, with exactly `tokens` in each reply."""
    history: dict[str, list[Figures]] = {name: [] for name in rivals}
    for turn, prompts in enumerate(turns):
        for name in turn_order(list(rivals), turn):
            rival = rivals[name]
            with contextlib.ExitStack() as pauses:
                for other in rivals.values():
                    if other.pid not in (None, rival.pid, rival.beside_pid):
                        pauses.enter_context(paused(other.pid))
                figures = _bench(rival.url, prompts, concurrency=concurrency, tokens=tokens)
            history[name].append(figures)
            err.print(f"{name} at {concurrency}: {figures.output_tokens_per_second:.2f} tokens/s")
    return {name: _score(each_turn) for name, each_turn in history.items()}


def scores_as_json(scores: Mapping[str, Score]) -> dict[str, dict]:
    """Return the scores in the form in which a benchmark prints them."""
    return {name: asdict(score) for name, score in scores.items()}


@contextlib.contextmanager
def paused(pid: int) -> Iterator[None]:
    """Pause a process and its descendants. Even an idle Ray takes time, which its rivals must not pay."""
    root = psutil.Process(pid)
    family = [root, *root.children(recursive=True)]
    try:
        for process in family:
            process.suspend()
        yield
    finally:
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def _bench(url: str, prompts: Sequence[Conversation], concurrency: int, tokens: int) -> Figures:
    """Run `foredraft bench` on these prompts, greedily, with exactly `tokens` in each reply."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".jsonl") as file:
        for prompt in prompts:
            print(json.dumps({"messages": prompt}), file=file, flush=True)
        command = [
            BIN / "foredraft",
            "bench",
            url,
            f"--prompts={file.name}",
            f"--concurrency={concurrency}",
            f"--requests={len(prompts)}",
            f"--max-tokens={tokens}",
            "--ignore-eos",
            "--json",
        ]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    (result,) = json.loads(finished.stdout)["results"]
    return msgspec.convert(result, Figures)


def _score(turns: list[Figures]) -> Score:
    tokens = sum(figures.output_tokens for figures in turns)
    seconds = sum(figures.seconds for figures in turns)
    lengths = [figures.mean_accepted_length or 0 for figures in turns]
    mean_accepted_length = harmonic_mean(lengths)  # over all rounds, since each turn has as many tokens
    return Score(
        tokens_per_second=tokens / seconds,
        ttft_ms=fmean(figures.ttft_ms.mean for figures in turns),
        tpot_ms=fmean(figures.tpot_ms.mean for figures in turns),
        mean_accepted_length=mean_accepted_length or None,
        seconds=[figures.seconds for figures in turns],
        tokens_per_second_by_turn=spread([figures.output_tokens_per_second for figures in turns]),
    )
