"""Commands for simulated federations."""

from pathlib import Path
from typing import Annotated

import typer

import tppr
from tppr.cli import options
from tppr.cli.options import flag


def run(
    out: Annotated[Path, flag("RUN", "The run folder. Give it again to resume.")],
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG.toml]", help="Settings, over the preset's.")
    ] = None,
    preset: Annotated[str | None, flag("NAME", "A named recipe, such as demo or small.")] = None,
    data: Annotated[
        str | None, flag("SOURCE", "A folder, an archive, a Hugging Face data set, or digits.")
    ] = None,
    classes: Annotated[int | None, flag("N", "Keep the source's first N classes.")] = None,
    train_per_class: Annotated[int | None, flag("N", "Keep N training images a class.")] = None,
    test_per_class: Annotated[int | None, flag("N", "Keep N test images a class.")] = None,
    method: options.Method = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    tasks: Annotated[int | None, flag("N", "Steps in which the classes arrive.")] = None,
    clients: Annotated[int | None, flag("N", "Simulated sites.")] = None,
    beta: Annotated[str | None, flag("X|iid", "Label skew between sites; smaller is more.")] = None,
    rounds: options.Rounds = None,
    seed: options.Seed = None,
    device: options.Device = None,
    assignments: options.Assignments = None,
) -> None:
    """Simulate a federation that learns classes task by task.

    Flags override the file, and the file overrides the preset.
    """
    from tppr.cli.display import plain_console, showing_progress
    from tppr.reporting.tables import run_summary

    settings = options.given_settings(
        assignments,
        data=data,
        classes=classes,
        train_per_class=train_per_class,
        test_per_class=test_per_class,
        method=method,
        backbone=backbone,
        image_size=image_size,
        tasks=tasks,
        clients=clients,
        beta=beta,
        rounds=rounds,
        seed=seed,
        device=device,
    )
    with showing_progress() as progress:
        results = tppr.run(config, out=out, preset=preset, settings=settings, progress=progress)
    console = plain_console()
    console.print(run_summary(results))
    console.print(f"Results: {out / 'results.json'}\nModel:   {out / 'model'}")
