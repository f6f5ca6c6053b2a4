"""The entry point of the `foredraft` command, which lists its sub-commands.

Every sub-command is imported here, even to print `--help`. So each imports Ray, and anything else that is
slow to load, inside the function that needs it.
"""

from foredraft.cli.apply import apply
from foredraft.cli.bench import bench
from foredraft.cli.check import check
from foredraft.cli.output.terminal import Program
from foredraft.cli.plan import plan
from foredraft.cli.simulate import simulate
from foredraft.cli.size import size
from foredraft.cli.status import status
from foredraft.cli.sweep import sweep
from foredraft.cli.trace import trace
from foredraft.cli.train import train
from foredraft.cli.versions import versions

app = Program(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (check, plan, size, apply, status, trace, bench, sweep, train):
    app.command()(command)
app.add_typer(simulate, name="simulate")
app.add_typer(versions, name="versions")


@app.callback()
def main() -> None:
    """Deploy, inspect and measure Foredraft. To try it on one machine, use `serve run foredraft:build`."""
