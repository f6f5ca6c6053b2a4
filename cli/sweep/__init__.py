"""`foredraft sweep`."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import yaml
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Option

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.inputs.prompts import built_in_prompts, read_prompts
from foredraft.cli.inputs.tables import FileError
from foredraft.cli.output.terminal import (
    JsonFlag,
    err,
    fail,
    numbers,
    out,
    print_json,
    print_table,
    printable,
)
from foredraft.cli.sweep.measuring import Sweep, deploy_on_ray
from foredraft.cli.sweep.report import HEADINGS, Report
from foredraft.cli.sweep.settings import list_settings, without_secrets
from foredraft.cli.sweep.store import Store
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.errors import ForedraftError

if TYPE_CHECKING:
    from foredraft.cli.sweep.measuring import Deploy


@contextlib.contextmanager
def _deployer(address: str | None) -> Iterator["Deploy"]:
    """Ray starts only if something is left to measure."""
    with contextlib.ExitStack() as stack:

        def deploy(config: Config) -> contextlib.AbstractContextManager[object]:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            import ray
            from ray import serve

            if not ray.is_initialized():
                stack.enter_context(ray.init(address, logging_level=logging.ERROR, log_to_driver=False))
                logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
                if ray._private.worker.global_worker.node.head:  # ours alone, and nothing is sent over HTTP
                    serve.start(proxy_location="Disabled")
            return deploy_on_ray(config)

        yield deploy


def sweep(
    config: ConfigArgument,
    method: Annotated[
        list[str] | None,
        Option("--method", "-m", help="NAME or NAME=DRAFTER; repeat for more. Default: the config's."),
    ] = None,
    lengths: Annotated[str, Option("--lengths", "-l", help="Proposal lengths.")] = "1,3,5,7",
    concurrency: Annotated[str, Option("--concurrency", "-c", help="Requests in flight.")] = "1,8",
    prompts: Annotated[
        list[Path] | None,
        Option("--prompts", "-p", help="A workload: JSON Lines, CSV or text; repeat for more."),
    ] = None,
    requests: Annotated[
        int | None,
        Option("--requests", "-n", min=1, help="Default: every prompt, and twice the concurrency."),
    ] = None,
    max_tokens: Annotated[int, Option(min=2)] = 128,
    output: Annotated[
        Path, Option("--output", "-o", help="A folder. Run again with the same one to resume.")
    ] = Path("sweep"),
    address: Annotated[
        str | None, Option(help="The Ray cluster. Default: a running one, or else a new one.")
    ] = None,
    app: AppOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure methods and proposal lengths beside plain decoding, and print the config to use."""
    try:
        base, levels, paths = read_config(config, app), numbers("--concurrency", [concurrency]), prompts or []
        unique = len({path.stem.lower() for path in paths}) == len(paths)
        workloads = {path.stem if unique else str(path): read_prompts(path) for path in paths}
        plan = Sweep(
            base,
            workloads or {"built-in": built_in_prompts()},
            list(dict.fromkeys(levels)),
            requests,
            max_tokens,
        )
        settings, notes = list_settings(base, method or [], numbers("--lengths", [lengths]))
        for note in notes:
            err.print(printable(note))
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with _deployer(address) as deploy, Progress(*columns, console=err, refresh_per_second=1) as progress:
            task = progress.add_task("", total=len(settings) * len(plan.workloads) * len(plan.levels))

            def say(doing: str, done: int) -> None:
                progress.update(task, description=printable(doing), completed=done)
                if not err.is_terminal:
                    err.print(printable(doing), soft_wrap=True)

            report = Report(base.model, plan.run(settings, Store(output), deploy, say))
            progress.update(task, description="done", completed=len(report.results))
    except (DeployError, FileError, ForedraftError, ConnectionError) as error:
        fail(error)
    _conclude(base, report, output, as_json)


def _conclude(base: Config, report: Report, output: Path, as_json: bool) -> None:
    best, speed_up = report.best()
    application = {
        "name": "llm",
        "import_path": "foredraft:build",
        "args": without_secrets(best.arguments(base)),
    }
    served = {"http_options": {"host": "127.0.0.1"}, "applications": [application]}
    verdict, text = (
        f"The fastest is {best}, at {speed_up:.2f}x on average.",
        yaml.safe_dump(served, sort_keys=False),
    )
    report.write_csv(output / "sweeps.csv")
    report.page(verdict, text).save(output / "report.html")
    if as_json:
        print_json({"results": report.rows(), "speed_up": speed_up, "config": served})
    else:
        print_table(HEADINGS, report.table())
        out.print(
            printable(
                f"\nWrote {output / 'sweeps.csv'} and {output / 'report.html'}.\n{verdict} To use "
                f"it:\n\n{text}"
            ),
            soft_wrap=True,
        )
    if wrong := sorted({str(result.setting) for result in report.results if result.differences}):
        fail(f"greedy output differs from plain decoding's, beyond a near tie, with {', '.join(wrong)}")
