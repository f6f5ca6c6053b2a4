"""`foredraft sweep`: measure methods and proposal lengths beside plain decoding, and recommend the fastest.

`settings` lists what to try. `measuring` has `deploying` start each setting in turn, puts load on it, and has
`comparing` check its output. `store` keeps each result, so that a sweep can resume. `report` compares them,
with the intervals of `uncertainty`. `verdict` says whether there is a winner, and `page` draws it all.
"""

from pathlib import Path
from typing import Annotated

import yaml
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Option

from foredraft.cli.inputs.configs import AppOption, ConfigArgument, read_config
from foredraft.cli.inputs.files import FileError
from foredraft.cli.inputs.prompts import Conversation, built_in_prompts, read_prompts
from foredraft.cli.output.terminal import (
    JsonFlag,
    as_typed,
    err,
    fail,
    numbers,
    out,
    print_json,
    print_table,
    printable,
)
from foredraft.cli.sweep.deploying import ray_deployer
from foredraft.cli.sweep.measuring import Experiment
from foredraft.cli.sweep.page import sweep_page
from foredraft.cli.sweep.report import HEADINGS, INTERVAL_NOTE, SweepReport
from foredraft.cli.sweep.settings import PLAIN, Setting, list_settings, without_secrets
from foredraft.cli.sweep.store import Result, Store
from foredraft.cli.sweep.uncertainty import CONFIDENCE
from foredraft.cli.sweep.verdict import STANDING_HEADINGS, judge
from foredraft.cluster.config import Config
from foredraft.cluster.errors import DeployError
from foredraft.errors import ForedraftError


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
        Option("--requests", "-n", min=1, help="Default: every prompt, and at least 3 for each client."),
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
        parsed_config = read_config(config, app)
        concurrencies = numbers("--concurrency", [concurrency])
        workloads = _read_workloads(prompts or [])
        settings, notes = list_settings(parsed_config, method or [], numbers("--lengths", [lengths]))
        for note in notes:
            err.print(printable(note))
        experiment = Experiment(
            config=parsed_config,
            settings=settings,
            workloads=workloads,
            concurrencies=list(dict.fromkeys(concurrencies)),  # without repeats
            requests=requests,
            max_tokens=max_tokens,
        )
        store = Store(output)
        results = _run_with_progress(experiment, store, address)
    except (DeployError, FileError, ForedraftError, ConnectionError) as error:
        fail(error)

    repeats = [repeat for result in results if result.setting == PLAIN for repeat in store.repeats_of(result)]
    _present(SweepReport(parsed_config.model, results, repeats), parsed_config, output, as_json=as_json)
    _fail_if_output_changed(results)


def _read_workloads(paths: list[Path]) -> dict[str, list[Conversation]]:
    """Return the prompts of each file under the file's stem, or under its whole path if stems repeat."""
    if not paths:
        return {"built-in": built_in_prompts()}
    stems = {path.stem.lower() for path in paths}
    if len(stems) == len(paths):
        return {as_typed(path.stem): read_prompts(path) for path in paths}
    return {as_typed(str(path)): read_prompts(path) for path in paths}


def _run_with_progress(experiment: Experiment, store: Store, address: str | None) -> list[Result]:
    """Run the experiment under a progress bar. Without a terminal, print a line for each step."""
    progress = Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=err,
        refresh_per_second=1,
    )
    with ray_deployer(address) as deploy, progress:
        bar = progress.add_task("", total=experiment.trial_count)

        def show_progress(step: str, completed: int) -> None:
            progress.update(bar, description=printable(step), completed=completed)
            if not err.is_terminal:
                err.print(printable(step), soft_wrap=True)

        results = experiment.run(store, show_progress, deploy)
        progress.update(bar, description="done", completed=len(results))
    return results


def _present(report: SweepReport, config: Config, output: Path, as_json: bool) -> None:
    """Write the CSV file and the page, and print the results with the config of the chosen setting."""
    verdict = judge(report)
    serve_config = _serve_config(verdict.chosen, config)
    serve_config_text = yaml.safe_dump(serve_config, sort_keys=False)

    csv_path = output / "sweeps.csv"
    page_path = output / "report.html"
    report.write_csv(csv_path)
    sweep_page(report, verdict.reason, serve_config_text, verdict.table()).save(page_path)

    if as_json:
        print_json(
            {"results": report.rows(), "confidence": CONFIDENCE, **verdict.as_json(), "config": serve_config}
        )
    else:
        print_table(HEADINGS, report.table())
        out.print()
        print_table(STANDING_HEADINGS, verdict.table())
        conclusion = (
            f"\n{INTERVAL_NOTE}\nWrote {csv_path} and {page_path}.\n\n"
            f"{verdict.reason} To use it:\n\n{serve_config_text}"
        )
        out.print(printable(conclusion), soft_wrap=True)


def _serve_config(setting: Setting, config: Config) -> dict[str, object]:
    """Return a Serve config that deploys the user's config with this setting."""
    application = {
        "name": "llm",
        "import_path": "foredraft:build",
        "args": without_secrets(setting.arguments(config)),
    }
    return {"http_options": {"host": "127.0.0.1"}, "applications": [application]}


def _fail_if_output_changed(results: list[Result]) -> None:
    culprits = sorted({str(result.setting) for result in results if result.differences})
    if culprits:
        fail(f"greedy output differs from plain decoding's, beyond a near tie, with {', '.join(culprits)}")
