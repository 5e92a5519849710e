"""A spec that is simulated again whenever one of its files is saved."""

from collections.abc import Sequence
from pathlib import Path

from mpkspec.tools.subjects import lower_subject
from mpkspec.tools.what_if import simulate_spec
from mpkspec.trace.format import Trace
from mpkspec.trace.profile import DEFAULT, load_profile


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

    def reload(self) -> Trace:
        """If it fails, the trace and the files that are watched stay those of the last version."""
        self._stamps = {path: _stamp(path) for path in self._stamps}
        lowered = lower_subject(*self._subject)
        paths = (source.imported_from or source.path for source in lowered.spec.sources)
        self._stamps = {path: self._stamps.get(path, _stamp(path)) for path in paths if path}
        self.trace = simulate_spec(lowered, load_profile(DEFAULT))
        return self.trace
