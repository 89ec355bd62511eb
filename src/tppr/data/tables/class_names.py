"""A file of class names, for a table that gives its labels as numbers."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from tppr.core.errors import TpprError, name_some
from tppr.data.read_options import Source
from tppr.data.tables.headers import IMAGE, header_key
from tppr.data.tables.table import Table, has_image_suffix, open_text

_FILE = re.compile(
    r"(_?(class(es)?|labels?|categor(y|ies)|synsets?)"
    r"[_ -]?(names?|list|map(ping)?|words|index|ids)?"
    r"|names|id2label|label2id|class_to_idx|label_num_to_\w+)\.(txt|csv|json)|.*\.(names|labels)",
    re.IGNORECASE,
)
_NUMBER_FIRST = re.compile(r'"?(?P<number>\d{1,9})"?\s*[\s,;:=]\s*"?(?P<name>.+?)"?,?')
_NUMBER_LAST = re.compile(r'"?(?P<name>.+?)"?\s*[\t,;:=]\s*"?(?P<number>\d{1,9})"?,?')
_NUMBER_AFTER_SPACE = re.compile(r"(?P<name>.+?)\s+(?P<number>\d{1,9})")


def may_hold_class_names(file: str) -> bool:
    return _FILE.fullmatch(file.rpartition("/")[2]) is not None


def find_class_names(
    source: Source, tables: list[Table], used: Collection[int]
) -> tuple[str, dict[int, str]] | None:
    """The file beside the first table or above it that names all of `used`, and its names."""
    home, taken = tables[0].folder, {table.file for table in tables}
    for folder in dict.fromkeys([home, home[: home[:-1].rfind("/") + 1], ""]):
        files = [f for f in source.tree.beside(folder, may_hold_class_names) if f not in taken]
        readings = {file: names for file in files if (names := _read(source, file, used))}
        if any(names != next(iter(readings.values())) for names in readings.values()):
            raise TpprError(
                f"Keep only one of these files of class names: {name_some([*readings])}"
            )
        if readings:
            return next(iter(readings.items()))
    return None


def _read(source: Source, file: str, used: Collection[int]) -> dict[int, str] | None:
    name, first = source.tree.name(file), source.options.first_label
    with open_text(source.tree, file, source.options.encoding) as text:
        words = re.split(r"[\s,;|\"]+", top := text.read(4096))
        if any(map(has_image_suffix, words)) or any(header_key(w) in IMAGE for w in words[:5]):
            return None  # `labels.txt` is as usual a name for a list of images
        content = top + text.read()
    listed = _from_json(name, content) if file.lower().endswith(".json") else _from_lines(content)
    return names_by_number(name, listed, used, first)


def names_by_number(
    name: str, listed: dict[int, str] | list[str], used: Collection[int], first: int | None
) -> dict[int, str]:
    if isinstance(listed, list):
        if first is None and 0 not in used and max(used) < len(listed):
            raise TpprError(
                f"The labels run from {min(used)} to {max(used)}, and '{name}' has {len(listed)} "
                "names, so its first may be number 0 or 1. Pass --read first_label=0 or "
                "--read first_label=1."
            )
        listed = dict(enumerate(listed, int(0 not in used) if first is None else first))
    if missing := [number for number in sorted(used) if not listed.get(number)]:
        raise TpprError(f"'{name}' has no name for the label {missing[0]}.")
    return listed


def _from_lines(content: str) -> dict[int, str] | list[str]:
    """A name a line, or a number and a name, perhaps under a header."""
    lines = [line for raw in content.replace("\0", "").splitlines() if (line := raw.strip())]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST, _NUMBER_AFTER_SPACE):
        found = [pattern.fullmatch(line) for line in lines]
        has_header = len(lines) > 1 and not found[0] and re.search("[,;\t]", lines[0])
        pairs = [(int(match["number"]), match["name"]) for match in found if match]
        if len(pairs) == len(lines) - bool(has_header) and _is_numbering(pairs, pattern):
            return dict(pairs)
    return lines


def _is_numbering(pairs: list[tuple[int, str]], pattern: re.Pattern[str]) -> bool:
    """`Grade 1`, `Grade 2` and `10 mm`, `20 mm` are names."""
    numbers, names = {number for number, _ in pairs}, {name for _, name in pairs}
    if not pairs or len(numbers) < len(pairs) or len(names) < min(2, len(pairs)):
        return False
    return pattern is not _NUMBER_AFTER_SPACE or min(numbers) <= 1


def _from_json(name: str, content: str) -> dict[int, str] | list[str]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        value = json.loads(content)
        items = value if isinstance(value, list) else value.values()
        if not any(isinstance(item, dict | list) for item in items):
            if isinstance(value, list):
                return list(map(str, value))
            if all(key.isdecimal() for key in value):
                return {int(number): str(item) for number, item in value.items()}
            return {int(number): key for key, number in value.items()}
    raise TpprError(f"'{name}' is neither a list of class names nor a mapping of numbers to them.")
