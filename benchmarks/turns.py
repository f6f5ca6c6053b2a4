"""Servers that take turns on one machine, so that a slow spell falls on all of them alike."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import psutil

import tests.conftest  # noqa: F401  # keeps Ray on loopback
from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.output.terminal import err
from tests.support.serving import BIN, ServeRun, free_port, write_config


@dataclass(frozen=True)
class Entrant:
    url: str
    process: int | None = None  # with its descendants, stopped while others have their turn
    beside: int | None = None  # another entrant's process that goes on running

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Even an idle Ray takes processor time, and that is our cost and not a rival's."""
        family = (
            [root := psutil.Process(self.process), *root.children(recursive=True)] if self.process else []
        )
        try:
            for process in family:
                process.suspend()
            yield
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()


def mixed_prompts(files: Sequence[Path]) -> list[Conversation]:
    """One from each file in turn."""
    each = [read_prompts(path) for path in files] or [built_in_prompts()]
    return [prompt for prompt in chain.from_iterable(zip_longest(*each)) if prompt]


@contextlib.contextmanager
def served(apps: Mapping[str, Any]) -> Iterator[ServeRun]:
    with tempfile.TemporaryDirectory() as name:
        port = free_port()
        with ServeRun(Path(name), [write_config(Path(name), port, apps)], port) as run:
            run.wait_until_ready(*(f"/{app}" for app in apps))
            yield run


def bench(url: str, prompts: Sequence[Conversation], concurrency: int, tokens: int) -> dict[str, Any]:
    """`foredraft bench`, greedy, with exactly `tokens` in each reply."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        file.write("".join(json.dumps({"messages": prompt}) + "\n" for prompt in prompts))
        file.flush()
        options = {"-p": file.name, "-c": concurrency, "-n": len(prompts), "--max-tokens": tokens}
        command = [
            BIN / "foredraft",
            "bench",
            url,
            *map(str, chain(*options.items())),
            "--ignore-eos",
            "--json",
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    return dict(json.loads(done.stdout)["results"][0])


def take_turns(
    entrants: Mapping[str, Entrant], turns: Sequence[Sequence[Conversation]], concurrency: int, tokens: int
) -> dict[str, dict[str, Any]]:
    """Every entrant answers each turn's prompts. The order is reversed from one turn to the next."""
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in entrants}
    for index, prompts in enumerate(turns):
        for name in list(entrants)[:: -1 if index % 2 else 1]:
            with contextlib.ExitStack() as others:
                for other in entrants.values():
                    if other.process not in (entrants[name].process, entrants[name].beside):
                        others.enter_context(other.stopped())
                results[name].append(result := bench(entrants[name].url, prompts, concurrency, tokens))
            err.print(
                f"{name} at {concurrency}: {result['output_tokens_per_second']:.2f} tokens/s", markup=False
            )
    return {
        name: {
            "tokens_per_second": sum(r["output_tokens"] for r in runs) / sum(r["seconds"] for r in runs),
            **{key: sum(r[key]["mean"] for r in runs) / len(runs) for key in ("ttft_ms", "tpot_ms")},
            "mean_accepted_length": sum(r["mean_accepted_length"] or 0 for r in runs) / len(runs) or None,
        }
        for name, runs in results.items()
    }
