"""A progress bar for loading weights, shown only on a terminal."""

import sys
from collections.abc import Collection, Iterator

from mpkspec.ir.layout import Pack


def loading(packs: Collection[Pack]) -> Iterator[Pack]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield from packs
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task("loading weights", total=sum(pack.bytes for pack in packs))
        for pack in packs:
            yield pack
            progress.advance(bar, pack.bytes)
