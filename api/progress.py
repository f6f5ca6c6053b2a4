"""Show how far a batch has come."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from foredraft.batch import BatchProgress
from foredraft.errors import RequestError

ProgressCallback = Callable[[BatchProgress], object]


@contextlib.contextmanager
def reporting(progress: bool | ProgressCallback | None, total: int) -> Iterator[ProgressCallback]:
    """Give the function to call as each item ends: the caller's own, or one that draws a bar on stderr.

    True and False turn the bar on and off. None turns it on in a terminal or a notebook.
    """
    if callable(progress):
        yield progress
        return
    if progress not in (None, True, False):
        raise RequestError(f"progress: got {progress!r}; pass True, False, None or a function")

    console = Console(stderr=True)
    if progress is None:
        progress = console.is_terminal or console.is_jupyter
    if not progress:
        yield lambda event: None
        return

    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[failed]} failed"),
        console=console,
        redirect_stdout=False,  # what the program prints must not move to stderr
    )
    task = bar.add_task("batch", total=total, failed=0)
    with bar:
        yield lambda event: bar.update(task, completed=event.finished, failed=event.failed)
