"""Flags that several commands share."""

from typing import Annotated, Any

import typer

from tppr.errors import TpprError


def flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


Method = Annotated[str | None, flag("NAME", "The learning method, such as moments or tppr.")]
Backbone = Annotated[str | None, flag("NAME_OR_FOLDER", "A pretrained image encoder.")]
ImageSize = Annotated[int | None, flag("N", "Input side in pixels; a multiple of the patch size.")]
Rounds = Annotated[int | None, flag("N", "Training rounds in each task.")]
Seed = Annotated[int | None, flag("N", "Seed of all random choices.")]
Device = Annotated[str | None, flag("NAME", "auto, cpu, cuda or mps.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other setting; may be repeated."),
]


def given_settings(assignments: list[str] | None, **flags: object) -> dict[str, object]:
    """Values from --set stay text here; each setting converts its own."""
    settings: dict[str, object] = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise TpprError(f"--set takes KEY=VALUE, such as train.batch=32; got '{assignment}'.")
        settings[key.strip()] = value.strip().strip("'\"")
    return settings | {name: value for name, value in flags.items() if value is not None}
