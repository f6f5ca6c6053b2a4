"""`foredraft train`: make an EAGLE-3 drafter for a config's target, from its replies to some prompts."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.prompts import read_prompts
from foredraft.cli.output.terminal import JsonFlag, err, fail, out, print_json, print_table, printable
from foredraft.cluster.errors import DeployError
from foredraft.cluster.versions import HeldOutAcceptance

if TYPE_CHECKING:
    from foredraft.deployments.learning.offline import TrainingResult

_LINE_SECONDS = 15  # between two lines of progress, where there is no terminal for a bar
_INTERRUPTED = 130


def train(
    config: ConfigArgument,
    prompts: Annotated[Path, typer.Option(help="What the target answers: JSON Lines, CSV or plain text.")],
    folder: Annotated[Path, typer.Option("--out", help="The drafter's folder. Give it again to resume.")],
    max_tokens: Annotated[int, typer.Option(min=8, help="Of each reply.")] = 512,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the target's own.")] = None,
    epochs: Annotated[float | None, typer.Option(help="Default: the config's `learning.epochs`.")] = None,
    from_nothing: Annotated[
        bool, typer.Option("--from-nothing", help="Even if the config has an EAGLE-3 drafter.")
    ] = False,
    app: AppOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train an EAGLE-3 drafter for a config's target, on this machine."""
    if epochs is not None and not 0 < epochs < math.inf:
        fail(f"--epochs takes a number above 0, not {epochs:g}")
    try:
        settings = read_config(config, app)
        conversations = read_prompts(prompts)
    except (DeployError, FileError) as error:
        fail(error)

    # This imports Ray, which is slow.
    from foredraft.deployments.learning.offline import TrainingRequest, starts_from_nothing, train_drafter

    speculation = settings.speculation
    start = (
        "nothing"
        if starts_from_nothing(settings, from_nothing)
        else speculation.model or speculation.subfolder
    )
    err.print(printable(f"Training a drafter for {settings.model}, starting from {start}."), soft_wrap=True)
    request = TrainingRequest(settings, conversations, folder, max_tokens, temperature, epochs, from_nothing)
    began = time.monotonic()
    try:
        with _ProgressView() as view:
            result = train_drafter(request, view.show)
    except DeployError as error:
        fail(error.message)
    except KeyboardInterrupt:
        err.print("Interrupted. Run the same command to go on from here.")
        raise typer.Exit(_INTERRUPTED) from None

    seconds = time.monotonic() - began
    if result.refusals:
        refused = f"The target refused {len(result.refusals):,} prompts. The first: {result.refusals[0]}"
        err.print(printable(refused), soft_wrap=True)
    if as_json:
        print_json(_as_json(result, folder, seconds))
    else:
        _print_result(result, folder, seconds)


class _ProgressView:
    """A bar for each stage on a terminal, and elsewhere a line now and then."""

    def __init__(self) -> None:
        name = TextColumn("{task.description}")
        note = TextColumn("{task.fields[note]}", markup=False)
        columns = (name, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), note)
        self._bars = Progress(*columns, console=err, disable=not err.is_terminal)
        self._tasks: dict[str, TaskID] = {}
        self._printed_at = -math.inf

    def __enter__(self) -> "_ProgressView":
        self._bars.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._bars.stop()

    def show(self, stage: str, done: int, total: int, note: str = "") -> None:
        is_new = stage not in self._tasks
        if is_new:
            self._tasks[stage] = self._bars.add_task(stage, note=note)
        self._bars.update(self._tasks[stage], completed=done, total=total, note=note)
        is_due = is_new or done == total or time.monotonic() - self._printed_at >= _LINE_SECONDS
        if is_due and not err.is_terminal:
            self._printed_at = time.monotonic()
            err.print(f"{stage}: {done:,} of {total:,}" + (f", {note}" if note else ""))


def _acceptance_as_json(acceptance: HeldOutAcceptance | None) -> dict[str, object] | None:
    if acceptance is None:
        return None
    return {"mean_accepted_length": acceptance.mean_accepted_length, **acceptance.model_dump()}


def _as_json(result: "TrainingResult", folder: Path, seconds: float) -> dict[str, object]:
    return {
        "out": str(folder),
        "seconds": round(seconds, 1),
        "answered_prompts": result.answered,
        "refused_prompts": len(result.refusals),
        "trained_tokens": result.trained_tokens,
        "held_out": _acceptance_as_json(result.held_out),
        "held_out_before": _acceptance_as_json(result.held_out_before),
    }


def _print_result(result: "TrainingResult", folder: Path, seconds: float) -> None:
    after = result.held_out
    before = result.held_out_before
    out.print(f"Trained on {result.trained_tokens:,} tokens in {seconds / 60:.1f} minutes.")
    out.print(
        f"Rounds that accept each position, on {after.requests:,} held-out of {result.answered:,} replies:"
    )
    positions = [f"position {position}" for position in range(1, len(after.survival) + 1)]
    rows = [
        [name, *(f"{share:.0%}" for share in acceptance.survival), f"{acceptance.mean_accepted_length:.2f}"]
        for name, acceptance in (("before", before), ("trained", after))
        if acceptance is not None
    ]
    print_table(["drafter", *positions, "mean accepted length"], rows)
    if before is not None and after.mean_accepted_length <= before.mean_accepted_length:
        out.print("It is no better than the drafter that it started from. More prompts may help.")
    out.print(
        printable(f"To serve it, set `speculation: {{method: eagle3, model: {folder}}}`."), soft_wrap=True
    )
