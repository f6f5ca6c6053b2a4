"""`foredraft simulate`: three commands that read files, run `foredraft.cluster.simulation` and report.

Each imports the simulator only when it runs, so that it slows no other command's start.
"""

import typer

from foredraft.cli.simulate.fleet import fleet
from foredraft.cli.simulate.length import length
from foredraft.cli.simulate.replica import replica

simulate = typer.Typer(no_args_is_help=True, help="Replay the policies on simulated replicas.")
for command in (length, fleet, replica):
    simulate.command()(command)
