"""Commands that correct a model."""

from typing import Annotated

import typer

import tppr
from tppr.cli import options
from tppr.cli.models import Model, Weights, print_model
from tppr.cli.options import flag

classes = typer.Typer(help="Rename, merge or drop a model's classes.", no_args_is_help=True)

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="The classes.")]


@classes.command()
def rename(
    model: Model,
    old: Annotated[str, typer.Argument(metavar="OLD", help="The class.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its name from now on.")],
) -> None:
    """Give a class another name. Images that come under the old one join it."""
    print_model(tppr.rename(model, old, new))


@classes.command()
def merge(
    model: Model,
    names: Names,
    into: Annotated[str, flag("NAME", "A class, or a new name.")],
    backbone: Weights = None,
) -> None:
    """Make several classes one, as if they had been taught so."""
    from tppr.cli.display import showing_progress

    with showing_progress():
        merged = tppr.merge(model, names, into, backbone=backbone)
    print_model(merged)


@classes.command()
def drop(model: Model, names: Names, backbone: Weights = None) -> None:
    """Take classes out of the model's answers, without their images."""
    from tppr.cli.display import showing_progress

    with showing_progress():
        left = tppr.drop(model, names, backbone=backbone)
    print_model(left)


def forget(
    model: Model,
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Images, folders, archives or tables.")
    ],
    backbone: Weights = None,
    device: options.Device = None,
) -> None:
    """Take images out of the model, as if it had never seen them."""
    from tppr.cli.display import showing_progress

    with showing_progress() as progress:
        left = tppr.forget(
            model, sources, backbone=backbone, device=device or "auto", progress=progress
        )
    print_model(left)


def purge(model: Model) -> None:
    """Remove the previous version for good, so that it cannot be restored."""
    print_model(tppr.purge(model))
