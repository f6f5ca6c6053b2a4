"""`foredraft apply`: check a config, and bring the running cluster to it while restarting the least.

`live` does that, and `report` shows its plan. With `--print`, `printed` writes a config instead.
"""

from typing import Annotated

import typer

from foredraft.cli.doors import describe_name_clashes, review_door
from foredraft.cli.inputs.configs import ConfigArgument, ConfigFile, read_config_file
from foredraft.cli.output.terminal import fail
from foredraft.cluster.errors import DeployError


def apply(
    config: ConfigArgument,
    address: Annotated[str, typer.Option(help="The Ray cluster.")] = "auto",
    app: Annotated[str | None, typer.Option(help="Only this application, of several.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would restart and why, and stop.")
    ] = False,
    print_config: Annotated[
        bool, typer.Option("--print", help="Print a config whose later versions Serve changes in place.")
    ] = False,
    patience: Annotated[
        float, typer.Option(min=0, help="The seconds that a new replica may wait for a node.")
    ] = 30,
) -> None:
    """Check a config, and deploy it to the running cluster, restarting only what must restart."""
    if dry_run and print_config:
        fail("--print deploys nothing, so it cannot go with --dry-run")
    try:
        file = read_config_file(config)
        doors = [name for name in file.doors if app in (None, name)]
        configs = {name: file.config(name) for name in _applications_meant(file, app, doors)}
        for door in doors:
            _require_a_sound_door(file, door)
        clashes = [] if app is None else describe_name_clashes(file, app)
        if clashes:
            raise DeployError("\n".join(clashes))
        # Both of these import Ray, which is slow.
        if print_config:
            from foredraft.cli.apply.printed import print_file

            print_file(file, configs, app)
        else:
            from foredraft.cli.apply.live import apply_file

            apply_file(file, configs, doors, app, address=address, dry_run=dry_run, patience_seconds=patience)
    except DeployError as error:
        fail(error.message)


def _applications_meant(file: ConfigFile, app: str | None, doors: list[str]) -> list[str]:
    """Return the models' applications that are to be applied. A door that is named is applied by itself."""
    if not doors:
        return file.choose(app, may_be_several=True)
    return list(file.applications) if app is None else []


def _require_a_sound_door(file: ConfigFile, door: str) -> None:
    behind = file.applications_meant(door, wanted=door)
    problems = review_door(file, door, {name: file.config(name) for name in behind}).problems
    if problems:
        raise DeployError("\n".join(f"{door}: {problem}" for problem in problems))
