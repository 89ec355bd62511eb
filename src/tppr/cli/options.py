"""Arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, is_typeddict

import typer

from tppr.core.errors import TpprError


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help)


def flag(metavar: str, help: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **limits)


FORMAT = typer.Option("--format", case_sensitive=False, help="How to print the result.")

Style = Annotated[Literal["table", "json"], FORMAT]
Model = Annotated[Path, argument("MODEL", "The model folder.")]
Weights = Annotated[
    str | None, flag("NAME_OR_FOLDER", "Where the model's encoder is now, if it has moved.")
]
Inexact = Annotated[
    bool, typer.Option("--inexact", help="Take images out even if a trace of them would stay.")
]
Device = Annotated[str, flag("NAME", "auto, cpu, cuda or mps.")]
Threshold = Annotated[float | None, flag("X", "The least familiarity that counts as known: 0.5.")]
Window = Annotated[
    str | None, flag("BLACK:WHITE", "The range of pictures of more than 8 bits, such as 0:4095.")
]
MultiLabel = Annotated[
    bool, typer.Option("--multi-label", help="An image may have several labels, or none.")
]
MissAtMost = Annotated[float, flag("PERCENT", "The share of defects that may pass, on average.")]
Epsilon = Annotated[float | None, flag("X", "A privacy budget for the model's whole life.")]
Delta = Annotated[float | None, flag("X", "The budget's δ: 1e-5.")]
ClassNames = Annotated[
    Path | None, flag("FILE", "Under a budget: this lesson's classes, one name a line.")
]
Masked = Annotated[
    bool | None,
    typer.Option(
        "--masked/--no-masks",
        help="Insist on masks, or do without. A lesson has them wherever it can.",
    ),
]
Read = Annotated[
    list[str] | None,
    flag("KEY=VALUE", "Settles an ambiguous source, as in label_column=grade; may be repeated."),
]


class AnySettings(TypedDict, total=False):
    """For `given_settings`, as are its heirs: each flag sets the key of its name."""

    backbone: Annotated[str, flag("NAME_OR_FOLDER", "A pretrained image encoder.")]
    device: Device
    assignments: Annotated[
        list[str], flag("KEY=VALUE", "Any setting that has no flag; may be repeated.", "--set")
    ]


class MethodSettings(AnySettings, total=False):
    method: Annotated[str, flag("NAME", "The learning method, such as totals or tppr.")]
    image_size: Annotated[int, flag("N", "Input side in pixels; a multiple of the patch size.")]
    rounds: Annotated[int, flag("N", "Training rounds in each task.")]
    seed: Annotated[int, flag("N", "Seed of all random choices.")]
    window: Window


class LessonSettings(MethodSettings, total=False):
    preset: Annotated[str, flag("NAME", "For a new model: fast, default or best.")]
    multi_label: MultiLabel
    good: Annotated[str, flag("CLASS", "For a new model: the class that is free of defects.")]
    tiles: Annotated[
        int, flag("N", "For a new model: tiles along the longer side, beside the whole picture.")
    ]


class Loading(TypedDict, total=False):
    backbone: Weights
    device: Device


class Answering(Loading, total=False):
    threshold: Threshold


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a group of flags, declared as a `TypedDict`, as one parameter.

    A flag that is not given is left out of its group, so that the library's default holds.
    """
    parameters, groups = [], {}
    for name, parameter in inspect.signature(command).parameters.items():
        parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
        if is_typeddict(parameter.annotation):
            groups[name] = parameter.annotation.__annotations__
            for key, annotation in groups[name].items():
                parameters.append(parameter.replace(name=key, annotation=annotation, default=None))
        else:
            parameters.append(parameter)

    @wraps(command)
    def flat(**given: Any) -> None:
        for name, keys in groups.items():
            given[name] = {key: value for key in keys if (value := given.pop(key)) is not None}
        command(**given)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat


def given_settings(
    assignments: list[str] | None = None, read: list[str] | None = None, **flags: object
) -> dict[str, object]:
    """Values from --set stay text here; each setting converts its own."""
    settings = _pairs(assignments, "--set takes KEY=VALUE, such as train.batch=32")
    return settings | flags | ({"read": given_read(read)} if read else {})


def given_read(assignments: list[str] | None) -> dict[str, object]:
    return _pairs(assignments, "--read takes KEY=VALUE, such as label_column=grade")


def _pairs(assignments: list[str] | None, usage: str) -> dict[str, object]:
    pairs: dict[str, object] = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise TpprError(f"{usage}; got '{assignment}'.")
        pairs[key.strip()] = value.strip().strip("'\"")
    return pairs
