"""`mpkspec import`."""

from pathlib import Path
from typing import Annotated

import typer

from mpkspec.cli.common import STDOUT, show, tell


def import_(
    model: Annotated[
        str, typer.Argument(metavar="DIR|HUB_ID|config.json", help="Only the config is read.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="SPEC", help="Where to write; by default stdout."),
    ] = None,
    family: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|PATH", help="The family to extend, in place of the model_type's."
        ),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit of a Hub model.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A config key that has no effect. May be repeated."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replaces a file that holds something else.")
    ] = False,
) -> None:
    """Writes a spec from a Hugging Face config."""
    from mpkspec.tools.importing.run import StartingSpecError, import_spec

    output = None if output == STDOUT else output
    try:
        made = import_spec(model, output, family, revision, ignore or (), force)
    except StartingSpecError as error:
        if output is None:
            show(error.text, end="")
        raise
    if output is None:
        show(made.text, end="")
    else:
        tell(f"wrote {output}, which extends {made.family} and has {made.parameters:,} parameters")
    if not made.has_checkpoint:
        tell("no safetensors files go with this config, so the spec names no checkpoint")
