"""What is wrong with a spec, gathered so that it is all reported at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rich.cells import cell_len

from mpkspec.errors import InputError, printable
from mpkspec.schema.source import Span

EXHAUSTED = "work"  # the code of a mistake after which nothing more can be evaluated

_SHOWN = 50
_MOST_FAILURES = 5_000  # counting each layer's, and what depends on them
_LINE_WIDTH = 160


@dataclass(frozen=True)
class Diagnostic:
    code: str
    span: Span
    message: str
    help: str
    notes: tuple[tuple[Span, str], ...] = ()
    # Of one that was moved to a param: how it stood at its step, and every suspect param.
    moved_from: "Diagnostic | None" = field(default=None, compare=False)
    suspects: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        text, at = self.span.line_text.replace("\t", " "), self.span.column - 1
        if len(text) > _LINE_WIDTH:
            cut = max(0, at - _LINE_WIDTH // 2)
            text, at = text[cut : cut + _LINE_WIDTH], at - cut
        text = printable(text)
        marked = text[at : at + self.span.end - self.span.start]
        margin = " " * len(str(self.span.line))
        lines = [
            f"{self.span}: error[{self.code}]: {self.message}",
            f"  {self.span.line} | {text}",
            f"  {margin} | {' ' * cell_len(text[:at])}{'^' * max(1, cell_len(marked))}",
            *([f"  note: {self.span.citation}"] if self.span.citation else []),
            *(f"  note: {span}: {note}" for span, note in self.notes),
            f"  help: {self.help}",
        ]
        return printable("\n".join(lines))


class SpecError(InputError):
    """One or more mistakes in a spec. `diagnostics` holds each with its place."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def report(self) -> str:
        return str(self)

    def __str__(self) -> str:
        count = len(self.diagnostics)
        total = f"{count} error{'s' * (count != 1)} in the spec"
        if count > _SHOWN:
            total = f"more than {_SHOWN} errors in the spec; mend these to see the rest"
        return "\n\n".join([*map(str, self.diagnostics[:_SHOWN]), total])


def spec_error(
    code: str, span: Span, message: str, help: str, *notes: tuple[Span, str]
) -> SpecError:
    return SpecError(Diagnostic(code, span, message, help, notes))


def already_reported() -> SpecError:
    """Abandons work that depends on an earlier mistake, without a second message."""
    return SpecError()


class Report:
    """Collects diagnostics. The same mistake met in every layer counts once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Span], Diagnostic] = {}
        self._failures = 0
        self._is_full = False

    def add(self, error: SpecError) -> None:
        """Raises all that has been found once there is no use in looking further."""
        if not self._is_full:
            for diagnostic in error.diagnostics:
                self._found.setdefault((diagnostic.code, diagnostic.span), diagnostic)
            self._failures += 1
            self._is_full = (
                len(self._found) > _SHOWN
                or (self._failures > _MOST_FAILURES and bool(self))
                or any(diagnostic.code == EXHAUSTED for diagnostic in error.diagnostics)
            )
        if self._is_full:
            self.raise_any()

    def error(self, code: str, span: Span, message: str, help: str) -> None:
        self.add(spec_error(code, span, message, help))

    def improve_help(self, code: str, span: Span, help: str) -> None:
        """For a mistake that was found before enough was known to advise on it."""
        if found := self._found.get((code, span)):
            self._found[code, span] = replace(found, help=help)

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            self.add(error)

    def __bool__(self) -> bool:
        return bool(self._found)

    def raise_any(self) -> None:
        if self._found:
            found = self._found.values()
            raise SpecError(*sorted(found, key=lambda d: (d.span.source.name, d.span.start)))
