"""A source as the user gave it, with their word on a layout that could be read in two ways."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, ValidationError, field_validator

from tppr.core.errors import TpprError
from tppr.core.settings import Section
from tppr.data.trees import Tree

NONE = "none"


class ReadOptions(Section):
    """The keys of `--read KEY=VALUE`. A layout ignores those that do not concern it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    multi_label: ClassVar[bool] = False

    class_level: int | None = Field(default=None, ge=1)
    """The level of folders that names the classes; 1 is directly inside the source."""
    leave_out: str | None = None
    """Folders that hold no class, by name, with commas between."""
    masks: Literal["skip", "keep"] | None = None
    """Whether flat pictures with a photo's name and size are left out, or are taught."""
    table: str | None = None
    """The file or sheet that holds the labels, or "none" to go by the folders."""
    image_column: str | None = None
    """By name, or by number from 1."""
    label_column: str | None = None
    """Or several, with commas between, where each class has a column."""
    split_column: str | None = None
    """Or "none" to ignore it."""
    site_column: str | None = None
    """Or "none" to ignore it."""
    test_split: str | None = None
    """The split or fold to hold out."""
    image_folder: str | None = None
    """Where the table's images are, from the table's folder."""
    several_labels: Literal["skip", "join"] | None = None
    """Leave out an image with several labels, or make each combination a class."""
    first_label: int | None = Field(default=None, ge=0, le=1)
    """The number of the first line in a file of class names."""
    encoding: str | None = None
    """Of a table's text and of the names in an archive, where it is not UTF-8."""

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("should be the name of an encoding, such as cp1252") from None
        return encoding


class MultiLabelOptions(ReadOptions):
    """For a model that lets an image have several labels, or none."""

    multi_label: ClassVar[bool] = True


Read = ReadOptions | Mapping[str, Any] | None


@dataclass(frozen=True)
class Source:
    """What a layout's reader is given."""

    tree: Tree
    table: str | None
    """The file of the tree that the user named, if the source is one table."""
    options: ReadOptions
    maybe_one_class: bool
    """A lesson may bring a single class. An experiment cannot, which settles some layouts."""


def read_options(given: Read, multi_label: bool = False) -> ReadOptions:
    multi_label |= isinstance(given, MultiLabelOptions)
    values = {key.replace("-", "_"): value for key, value in dict(given or {}).items()}
    if unknown := [key for key in values if key not in ReadOptions.model_fields]:
        raise TpprError(
            f"--read has no key '{unknown[0]}'. It takes {', '.join(ReadOptions.model_fields)}."
        )
    try:
        return (MultiLabelOptions if multi_label else ReadOptions)(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise TpprError(f"--read {fault['loc'][0]} {reason}; got {fault['input']!r}.") from error
