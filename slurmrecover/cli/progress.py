"""A progress bar on standard error, if that is a terminal. It leaves no trace."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def progress_bar(title: str, size: int | None = None) -> Iterator[Callable[[float], object]]:
    """Gives a function that moves it on: by bytes of `size`, or else by a share of the whole."""
    console = Console(stderr=True)
    columns = (
        [progress.TaskProgressColumn()] if size is None else [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    )
    bar = progress.Progress(
        title,
        progress.BarColumn(),
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    with bar:
        yield partial(bar.advance, bar.add_task(title, total=1 if size is None else size))
