"""A spec that is simulated again whenever one of its files is saved."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from mpkspec.api.drafter import with_draft
from mpkspec.schema.diagnostics import SpecError
from mpkspec.schema.source import Source
from mpkspec.tools.subjects import lower_subject, simulate_subject
from mpkspec.trace.format import Trace


def _stamp(path: Path) -> tuple[int, ...]:
    """Empty while the file is missing, as it is in the middle of some editors' saves."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_size, status.st_ino


class WatchedSpec:
    def __init__(self, reference: str, overrides: Sequence[str], ranks: int | None) -> None:
        self._subject = reference, overrides, ranks
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self.trace = self.reload()

    def was_saved(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.items())

    def _stamps_of(self, sources: Iterable[Source]) -> dict[Path, tuple[int, ...]]:
        """A file keeps its stamp from before it was read, so that a save since then is noticed."""
        paths = (source.imported_from or source.path for source in sources)
        return {path: self._stamps.get(path, _stamp(path)) for path in paths if path}

    def reload(self) -> Trace:
        """If it fails, the last trace stays, and any file that has an error is watched too."""
        self._stamps = {path: _stamp(path) for path in self._stamps}
        try:
            lowered = with_draft(lower_subject(*self._subject))
        except SpecError as error:
            self._stamps |= self._stamps_of(found.span.source for found in error.diagnostics)
            raise
        self._stamps = self._stamps_of(lowered.with_drafters_sources.sources)
        self.trace = simulate_subject(lowered)
        return self.trace
