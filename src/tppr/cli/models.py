"""Commands for a model folder."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

import tppr
from tppr.cli import options
from tppr.cli.options import flag

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="The model folder.")]
Weights = Annotated[
    str | None, flag("NAME_OR_FOLDER", "Where the model's backbone is now, if it has moved.")
]
FORMAT = typer.Option("--format", case_sensitive=False, help="How to print the result.")


def learn(
    model: Model,
    sites: Annotated[
        list[str],
        typer.Option(
            "--site", metavar="SOURCE", help="A site's folder, archive or table; may be repeated."
        ),
    ],
    preset: options.LessonPreset = None,
    method: options.Method = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    device: options.Device = None,
    read: options.Read = None,
    window: options.Window = None,
    assignments: options.Assignments = None,
) -> None:
    """Create a model from the sites' images, or teach it more.

    A new model uses the method totals, which trains nothing and cannot forget. An existing one
    keeps its settings. After an interruption, the same command resumes.
    """
    from tppr.cli.display import showing_progress

    settings = options.given_settings(
        assignments,
        preset=preset,
        method=method,
        backbone=backbone,
        image_size=image_size,
        rounds=rounds,
        seed=seed,
        device=device,
        window=window,
    )
    with showing_progress() as progress:
        learned = tppr.learn(
            model, sites, settings=settings, read=options.given_read(read), progress=progress
        )
    print_model(learned)


def predict(
    model: Model,
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Images, folders or archives.")
    ],
    top: Annotated[int, typer.Option(metavar="K", help="Classes to list for each image.")] = 1,
    style: Annotated[Literal["table", "csv", "json"], FORMAT] = "table",
    backbone: Weights = None,
    device: options.Device = None,
) -> None:
    """Name the class of each image."""
    from tppr.cli.display import showing_progress
    from tppr.cli.predictions import WRITERS

    with showing_progress() as progress:
        predictions = tppr.predict(
            model, paths, top=top, backbone=backbone, device=device or "auto", progress=progress
        )
    WRITERS[style](predictions, sys.stdout)


def evaluate(
    model: Model,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="Labelled images.")],
    style: Annotated[Literal["table", "json"], FORMAT] = "table",
    backbone: Weights = None,
    device: options.Device = None,
    read: options.Read = None,
) -> None:
    """Show the accuracy by class, and the commonest confusions."""
    from tppr.cli.display import plain_console, showing_progress
    from tppr.cli.tables import evaluation_summary

    with showing_progress() as progress:
        result = tppr.evaluate(
            model,
            source,
            read=options.given_read(read),
            backbone=backbone,
            device=device or "auto",
            progress=progress,
        )
    if style == "json":
        typer.echo(json.dumps(asdict(result), indent=2))
    else:
        plain_console().print(evaluation_summary(result))


def info(model: Model) -> None:
    """Show the classes, when each was learned, and from how many images."""
    print_model(tppr.info(model))


def export(
    model: Model,
    onnx: Annotated[Path, flag("FILE", "The ONNX file to write.")],
    int8: Annotated[
        bool | None,
        typer.Option(
            "--int8/--fp32",
            help="8-bit products take a quarter of the space. By default, as the model was taught.",
            show_default=False,
        ),
    ] = None,
    backbone: Weights = None,
) -> None:
    """Write the whole model as one ONNX file."""
    tppr.export(model, onnx, backbone=backbone, int8=int8)
    typer.echo(f"Wrote {onnx}")


def restore(model: Model) -> None:
    """Go back to the version before the last learn. Run it again to undo that."""
    print_model(tppr.restore(model))


def print_model(model: "tppr.ModelInfo") -> None:
    from tppr.cli.display import plain_console
    from tppr.cli.tables import model_summary

    plain_console().print(model_summary(model))
