"""The `tppr` command. Each command imports the library only when it runs."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer
import typer.core

from tppr.cli import corrections, experiments, federation, models, site
from tppr.cli.display import showing_messages
from tppr.cli.options import with_groups
from tppr.core.errors import TpprError, first_line, is_out_of_memory
from tppr.core.text import printable

# Typer escapes brackets for rich wherever that is installed, even in plain help.
typer.core.HAS_RICH = False

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _register(group: typer.Typer, *commands: Callable[..., None]) -> typer.Typer:
    for command in commands:
        group.command()(with_groups(command))
    return group


_register(app, *models.COMMANDS, *corrections.COMMANDS, *experiments.COMMANDS)
for name, summary, commands in (
    ("classes", "Rename, merge or drop a model's classes.", corrections.CLASS_COMMANDS),
    ("federation", "Run a federation across hosts.", federation.COMMANDS),
    ("site", "Take part in such a federation.", site.COMMANDS),
):
    app.add_typer(_register(typer.Typer(name=name, help=summary, no_args_is_help=True), *commands))


@app.callback(invoke_without_command=True)
def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """One image classifier for several sites, learning new classes without forgetting the old."""
    if version:
        from importlib import metadata

        typer.echo(f"tppr {metadata.version('tppr')}")
        raise typer.Exit


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # any file name must be printable
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with showing_messages():
            app(prog_name="tppr")
    except Exception as error:
        if is_out_of_memory(error):
            advice = "Use fewer or smaller images, or smaller batches."
            message = f"Out of memory. {advice} ({first_line(error)})"
        elif isinstance(error, TpprError | OSError):
            message = str(error)
        else:
            raise
        typer.echo(f"Error: {printable(message)}", err=True)
        sys.exit(1)
