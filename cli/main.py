"""The `foredraft` command."""

import typer

from foredraft.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(bench)


@app.callback()
def main() -> None:
    """Inspect and measure Foredraft. To deploy it, use `serve run foredraft:build`."""
