"""Commands for a model folder, and the one that looks at its sources first."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import typer

import tppr
from tppr.cli import options, tables
from tppr.cli.display import print_result, print_wide, showing_progress
from tppr.cli.options import Answering, Model, Read, Style, argument, flag, given_read
from tppr.cli.predictions import print_predictions
from tppr.core.errors import TpprError


class Lesson(TypedDict, total=False):
    relabel: Annotated[
        bool, typer.Option("--relabel", help="Move taught images that come under another label.")
    ]
    inexact: options.Inexact
    check: Annotated[str, flag("SOURCE", "Held-out images. A lesson that harms them is refused.")]
    max_drop: Annotated[float, flag("POINTS", "The loss that --check allows: 5.")]
    epsilon: options.Epsilon
    delta: options.Delta
    class_names: options.ClassNames
    groups: Annotated[
        Path, flag("FILE", "Under a budget: a table of each image's patient or part.")
    ]
    most_per_group: Annotated[
        int, flag("N", "The images that one group may give. The noise grows with it.")
    ]


def check(
    sources: Annotated[list[str], argument("SOURCE...", "Folders, archives or tables.")],
    style: Style = "table",
    read: Read = None,
    window: options.Window = None,
    multi_label: options.MultiLabel = False,
) -> None:
    """Show what learn would read, and what looks wrong. It needs no model."""
    with showing_progress() as progress:
        found = tppr.check(
            sources,
            read=given_read(read),
            window=window or "auto",
            multi_label=multi_label,
            progress=progress,
        )
    print_result(found, style, *tables.check_summary(found))


def learn(
    model: Model,
    site: Annotated[
        list[str], flag("[NAME=]SOURCE", "A site's folder, archive or table; may be repeated.")
    ],
    settings: options.LessonSettings,
    lesson: Lesson,
    read: Read = None,
    style: Style = "table",
) -> None:
    """Create a model from the sites' images, or teach it more.

    A new model uses the method totals, which trains nothing and cannot forget. --method tppr
    adds trained prompts to it. An existing model keeps its settings. After an interruption, the
    same command resumes.
    """
    given = options.given_settings(**settings)
    with showing_progress() as progress:
        learned = tppr.learn(
            model, site, settings=given, read=given_read(read), progress=progress, **lesson
        )
    print_model(learned, style)


def predict(
    model: Model,
    paths: Annotated[list[str], argument("PATH...", "Images, folders or archives.")],
    answering: Answering,
    top: Annotated[int, flag("K", "Classes to list for each image.")] = 1,
    heat_maps: Annotated[
        Path | None, flag("DIR", "Write each image there, with where the model saw it.")
    ] = None,
    style: Annotated[Literal["table", "csv", "json"], options.FORMAT] = "table",
) -> None:
    """Name the class of each image."""
    with showing_progress() as progress:
        predictions = tppr.predict(
            model, paths, top=top, heat_maps=heat_maps, progress=progress, **answering
        )
    print_predictions(predictions, style)


def evaluate(
    model: Model,
    source: Annotated[str, argument("SOURCE", "Labelled images.")],
    answering: Answering,
    read: Read = None,
    style: Style = "table",
    min_accuracy: Annotated[
        float | None, flag("PERCENT", "Below this accuracy, end with exit status 1.")
    ] = None,
    alone: Annotated[
        list[str] | None,
        flag("[NAME=]SOURCE", "A site's training images, to score a model of those alone too."),
    ] = None,
) -> None:
    """Show the accuracy by class and site, and the commonest confusions."""
    if min_accuracy is not None and not (min_accuracy == 0 or 1 < min_accuracy <= 100):
        raise TpprError(f"--min-accuracy takes a percentage, such as 90; got {min_accuracy:g}.")
    with showing_progress() as progress:
        result = tppr.evaluate(
            model, source, alone=alone or (), read=given_read(read), progress=progress, **answering
        )
    print_result(result, style, tables.evaluation_summary(result))
    if min_accuracy is not None and result.accuracy < min_accuracy:
        raise TpprError(f"The accuracy, {result.accuracy:.2f} %, is below {min_accuracy:g} %.")


def threshold(
    model: Model,
    source: Annotated[str, argument("SOURCE", "Held-out images, good and defective.")],
    miss_at_most: options.MissAtMost,
    loading: options.Loading,
    read: Read = None,
    style: Style = "table",
) -> None:
    """Set the defect score from which the model rejects, and show its false alarms."""
    with showing_progress() as progress:
        found = tppr.threshold(
            model,
            source,
            miss_at_most=miss_at_most,
            read=given_read(read),
            progress=progress,
            **loading,
        )
    print_result(found, style, tables.threshold_summary(found))


def review(
    model: Model,
    source: Annotated[str, argument("SOURCE", "Images, labelled or not.")],
    out: Annotated[Path, flag("FILE.html", "The page to write.")],
    answering: Answering,
    read: Read = None,
) -> None:
    """Write a page of pictures on which to find and correct wrong labels."""
    with showing_progress() as progress:
        tppr.review(model, source, out, read=given_read(read), progress=progress, **answering)
    print_wide(f"Wrote {out}")


def audit(
    model: Model,
    taught: Annotated[str, flag("SOURCE", "Labelled images that the model was taught.")],
    untaught: Annotated[str, flag("SOURCE", "Images of the same kind that it was not.")],
    loading: options.Loading,
    read: Read = None,
    style: Style = "table",
) -> None:
    """Measure how well a model folder or ONNX file tells taught images from untaught ones."""
    with showing_progress() as progress:
        result = tppr.audit(
            model, taught, untaught, read=given_read(read), progress=progress, **loading
        )
    print_result(result, style, tables.audit_summary(result))


def serve(
    model: Model,
    answering: Answering,
    host: Annotated[
        str, flag("ADDRESS", "Any but loopback needs a secret in TPPR_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, flag("N", "0 takes any.", min=0, max=65535)] = 8000,
) -> None:
    """Answer requests over HTTP until stopped, always with the model's newest version."""
    with suppress(KeyboardInterrupt):
        tppr.serve(model, host=host, port=port, **answering)


def app(
    folder: Annotated[
        Path, argument("FOLDER", "A model's, a site's or a federation's. Or a new one.")
    ],
    port: Annotated[int, flag("N", "0 takes any.", min=0, max=65535)] = 0,
    browser: Annotated[bool, typer.Option(help="Open the app in the usual browser.")] = True,
    device: options.Device = "auto",
) -> None:
    """Teach, review, correct and watch in a browser, until stopped."""
    with suppress(KeyboardInterrupt):
        tppr.app(folder, port=port, browser=browser, device=device)


def info(model: Model, style: Style = "table") -> None:
    """Show the classes, when each was learned and from how many images, and any corrections."""
    print_model(tppr.info(model), style)


def export(
    model: Model,
    folder: Annotated[Path | None, flag("DIR", "The predict-only model to write.")] = None,
    onnx: Annotated[Path | None, flag("FILE", "The ONNX file to write.")] = None,
    int8: Annotated[
        bool | None,
        typer.Option(
            "--int8/--fp32",
            help="8-bit products take a quarter of the space. By default, as the model was taught.",
        ),
    ] = None,
    threshold: options.Threshold = None,
    heat_maps: Annotated[
        bool, typer.Option("--heat-maps", help="Give the ONNX file the output heat.")
    ] = False,
    backbone: options.Weights = None,
) -> None:
    """Write a model that only predicts: as a folder, or as one ONNX file with its encoder."""
    tppr.export(
        model,
        onnx,
        folder=folder,
        backbone=backbone,
        int8=int8,
        threshold=threshold,
        heat_maps=heat_maps,
    )
    print_wide(*(f"Wrote {path}" for path in (folder, onnx) if path))


def print_model(model: "tppr.ModelInfo", style: str = "table") -> None:
    from tppr.model.inference.description import info_as_json

    print_result(info_as_json(model), style, tables.model_summary(model))


COMMANDS = app, check, learn, predict, evaluate, threshold, review, audit, info, export, serve
