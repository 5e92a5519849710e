"""Progress bars for compiling kernels and loading weights, shown only on a terminal."""

import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from mpkspec.ir.layout import Pack

_UNNOTICED_S = 0.3  # kernels that are in the cache take less


@contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns()[:-1], TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield partial(progress.advance, progress.add_task(title, total=total))


def loading(packs: Collection[Pack]) -> Iterator[Pack]:
    with _bar("loading weights", sum(pack.bytes for pack in packs)) as advance:
        for pack in packs:
            yield pack
            advance(pack.bytes)


def await_compiles(compiles: Collection[Future[Any]]) -> None:
    if wait(compiles, _UNNOTICED_S).not_done:
        with _bar("compiling kernels for the cache", len(compiles)) as advance:
            for _ in as_completed(compiles):
                advance(1)
