"""The list of commands, and what becomes of errors."""

import io
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Annotated

import typer

from mpkspec.cli import (
    bench,
    chat,
    debug,
    doctor,
    import_spec,
    inspect_spec,
    run,
    serve,
    tune,
    verify,
)
from mpkspec.cli.common import show, tell
from mpkspec.errors import MpkspecError
from mpkspec.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    # Given no default for the help flag, typer imports pydantic for it, which takes 0.1 s.
    context_settings={"help_option_names": ["-h", "--help"], "default_map": {"help": False}},
)
for command in (
    *(run.run, chat.chat, serve.serve, inspect_spec.check, import_spec.import_, inspect_spec.emit),
    *(debug.simulate, debug.view, debug.report, debug.graph, verify.verify, bench.bench),
    *(tune.tune, inspect_spec.schema, doctor.doctor),
):
    app.command(command.__name__.removesuffix("_"))(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        show(f"mpkspec {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Prints the version.")
    ] = False,
) -> None:
    """Compiles an LLM described in YAML into one persistent CUDA kernel.

    To begin, try `mpkspec run smollm2-135m` or `mpkspec view --demo`.
    """


@cache
def _command() -> Callable[..., object]:
    """Calling `app` itself would build every command's options anew."""
    return typer.main.get_command(app)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("mpkspec"), _ToStderr()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        _command()(arguments, prog_name="mpkspec")
    except MpkspecError as error:
        tell(error.report())
        sys.exit(error.exit_status)
    except OSError as error:  # as when stdout is on a full disk
        tell(f"error: {error}")
        with suppress(OSError):
            if sys.__stdout__ and sys.stdout is sys.__stdout__:
                sys.__stdout__.close()  # or Python would flush it again, and exit with 120
        sys.exit(1)
    except MemoryError:
        tell("error: this machine ran out of memory")
        sys.exit(1)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
