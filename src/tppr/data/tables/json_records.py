"""JSON of any nesting, and JSON lines, as a table with a row for each image.

The field that names the files shows where the records are. Their values, the keys above them, and
whatever refers to them by id become columns. Numbers get their names from any list of classes.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from tppr.core.errors import TpprError
from tppr.data.read_options import ReadOptions
from tppr.data.split_names import plain_split
from tppr.data.tables import headers
from tppr.data.tables.class_names import names_by_number
from tppr.data.tables.labels import is_no_value
from tppr.data.tables.table import (
    IsImage,
    NoImageTable,
    Table,
    as_cell,
    has_image_suffix,
    open_text,
)
from tppr.data.trees import Tree

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")
_MAX_COLUMNS, _SAMPLE = 10_000, 20
# One vast object, such as COCO's boxes, would take gigabytes only to be passed over.
_LONGEST_RECORD = 2**26
# Left behind by joining and pasting files: byte-order marks, padding, the fence of a code block.
_DEBRIS = re.compile(r"^\ufeff|\0|^```\w*$", re.MULTILINE)
# No string can hold the end of a line, so this is only ever found between two records.
_END_OF_RECORD = re.compile(r"\}(?=[ \t]*\n\s*\{)")
_LAST_COMMA = re.compile(r",(?=\s*\]?\Z)")  # as a script that prints records leaves it
_OF_A_CLASS = re.compile(r"class|label|categor|choice|answer|tag|annot", re.IGNORECASE)
_ON_THE_WORK = re.compile(
    r"_(by|at)$|annotator|^(id|type|\w+_name)$|confidence|score", re.IGNORECASE
)
_NOT_BY_A_PERSON = re.compile(r"predict|draft", re.IGNORECASE)
_IS_VOID = re.compile(r"cancel|delet|skip", re.IGNORECASE)

Keys = tuple[str, ...]
Record = dict[Keys, list[Any]]
"""Values by the keys that lead to them. Lists add no key."""
Slot = tuple[int, str | None, bool]
"""Where a text stands: its depth; its key, "" in a list, or None if it is a key; and whether it
ends as an image's name does."""


def open_table(tree: Tree, file: str, options: ReadOptions, is_image: IsImage) -> Table:
    name = tree.name(file)
    with open_text(tree, file, options.encoding) as stream:
        document = _by_rows(_parsed(name, stream.read()), is_image := cache(is_image))
        slot = _slot_of_files(document, is_image)
        others, level = list[tuple[str, Any]](), slot and _level(document, slot)[1]
        records = list(_records(document, slot, level or 1, {}, others)) if slot else []
    _join(records, others)
    columns = list({keys: None for record in records for keys in record})
    for keys in [keys for keys in columns if keys[0].startswith("level ")]:
        above = {str(record.get(keys, [""])[0]) for record in records}
        if len(above) == 1 and not plain_split(*above):  # it only wraps the records
            columns.remove(keys)
    if not 0 < len(columns) <= _MAX_COLUMNS:
        raise NoImageTable(f"'{name}' needs a record for each image, with its label.")
    for keys in filter(_says_class, columns):
        _name_ids(records, keys, others, name, options.first_label)
    cells = {keys: [_cell(record.get(keys, [])) for record in records] for keys in columns}
    likely, lasts = _likely_labels(cells), Counter(keys[-1] for keys in columns)
    header = [
        keys[-1]
        if lasts[keys[-1]] == 1 and (keys in likely or not _says_class(keys))
        else ".".join(keys)
        for keys in columns
    ]
    rows = [(number, list(row)) for number, row in enumerate(zip(*cells.values(), strict=True), 1)]
    return Table(file, name, header, rows.__iter__, likely_labels=list(map(columns.index, likely)))


def _parsed(name: str, text: str) -> Any:
    text = _LAST_COMMA.sub("", _DEBRIS.sub("", text).rstrip())
    if not text.lstrip().startswith("["):  # lines are an array that lacks its punctuation
        if len(text) > _LONGEST_RECORD and not _END_OF_RECORD.search(text):
            raise NoImageTable(f"'{name}' is one object of over {_LONGEST_RECORD >> 20} MiB.")
        text = f"[{_END_OF_RECORD.sub('},', text)}]"
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise TpprError(
            f"'{name}' is not valid JSON in line {error.lineno}: {error.msg}."
        ) from error


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, dict):
        return list(node.items())
    return [("", item) for item in node] if isinstance(node, list) else []


def _by_rows(document: list[Any], is_image: IsImage) -> Any:
    """An object of columns, as pandas writes it, has the files in one and as many values in all."""
    whole = document[0] if len(document) == 1 and isinstance(document[0], dict) else {}
    if {"columns", "data"} <= whole.keys():
        return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]
    columns = [[value for _, value in _children(column)] for column in whole.values()]
    firsts = [column[0] for column in columns if column and not _children(column[0])]
    shapes = {tuple(key for key, _ in _children(column)) for column in whole.values()}
    of_files = sum(has_image_suffix(text) or is_image(text) for text in map(str, firsts))
    if len(firsts) == len(whole) > 1 and len(shapes) == of_files == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    plain = {key: str(value) for key, value in whole.items() if not _children(value)}
    if not any(has_image_suffix(text) or is_image(text) for text in [*plain, *plain.values()]):
        for key in plain:  # a title is no label
            del whole[key]
    return document


def _texts(node: Any, depth: int) -> Iterator[tuple[Slot, str]]:
    """Directly in the node."""
    for key, value in _children(node):
        if key:
            yield (depth, None, has_image_suffix(key)), key
        if isinstance(value, str) or (type(value) is int and key):
            yield (depth, key, has_image_suffix(str(value))), str(value)


def _slot_of_files(document: Any, is_image: IsImage) -> Slot | None:
    """That with the most distinct files, by a sample; or else with the most names of files."""
    texts, nodes, depth = defaultdict[Slot, dict[str, None]](dict), [document], 0
    while nodes:
        for slot, text in (pair for node in nodes for pair in _texts(node, depth)):
            texts[slot][text] = None
        nodes, depth = [child for node in nodes for _, child in _children(node) if child], depth + 1

    def merit(slot: Slot) -> tuple[bool, bool, float]:
        sample = list(texts[slot])[:: 1 + len(texts[slot]) // _SAMPLE]
        found = sum(map(is_image, sample)) / len(sample)
        is_named = headers.header_key(slot[1] or "") in headers.IMAGE
        return (
            found > 0 and (slot[2] or found > 0.5),
            slot[2] or is_named,
            (found or 1) * len(texts[slot]),
        )

    most = sorted(texts, key=lambda slot: -len(texts[slot]))[: 5 * _SAMPLE]
    best = max(most, key=merit, default=None)
    return best if best and any(merit(best)[:2]) else None


def _level(node: Any, slot: Slot, depth: int = 0) -> tuple[int, int]:
    """How many files the node names, and the least depth at which no node names several."""
    if depth == slot[0]:
        count = sum(found == slot for found, _ in _texts(node, depth))
        return count, depth + 1 if count > 1 or (count and not slot[1] and len(node) == 1) else 0
    inner = [_level(child, slot, depth + 1) for _, child in _children(node)]
    count = sum(files for files, _ in inner)
    return count, max(
        [(depth + 1) * (sum(files > 0 for files, _ in inner) > 1), *(level for _, level in inner)]
    )


def _records(
    node: Any, slot: Slot, level: int, above: Record, others: list[tuple[str, Any]], depth: int = 0
) -> Iterator[Record]:
    """A record inherits the keys and the plain values above it. The rest goes to the `others`."""
    is_inner = depth == slot[0]
    plain = _values({k: v for k, v in _children(node) if k and not _children(v)})
    for key, child in _children(node):
        if is_inner and (depth, None, has_image_suffix(key)) == slot:
            own = _values(child, () if isinstance(child, dict) else ("label",))
            yield above | {("path",): [key]} | own
        elif is_inner and isinstance(child, str) and (depth, key, has_image_suffix(child)) == slot:
            yield above | {("path",): [child]}
        elif not is_inner and _level(child, slot, depth + 1)[0]:
            inherited = above | plain | ({(f"level {depth}",): [key]} if key else {})
            if depth + 1 < level:
                yield from _records(child, slot, level, inherited, others, depth + 1)
            else:
                keyed = dict(enumerate(child, 1)) if isinstance(child, list) else child
                yield inherited | _values(keyed)
        elif _children(child):
            others.append((key, child))


def _values(node: Any, keys: Keys = (), found: Record | None = None) -> Record:
    found = {} if found is None else found
    if isinstance(node, dict):
        if not any(value is True and _IS_VOID.search(str(key)) for key, value in node.items()):
            for key, value in node.items():
                if not _NOT_BY_A_PERSON.search(str(key)):
                    # Label Studio tells the answers to its questions apart by a value.
                    named = node.get("from_name", key) if key == "value" else key
                    _values(value, (*keys, str(named)), found)
    elif isinstance(node, list):
        found.setdefault(keys, [])
        for item in node:
            _values(item, keys, found)
    elif node is not None:
        found.setdefault(keys, []).append(node)
    return found


def _join(records: list[Record], others: list[tuple[str, Any]]) -> None:
    """Add to each record the others that give its id as their image's."""
    by_id = {record[("id",)][0]: record for record in records if record.get(("id",))}
    for name, items in others:
        for item in (item for _, item in _children(items) if isinstance(item, dict)):
            ids = [item[key] for key in item if headers.header_key(key) in headers.IMAGE_ID[:4]]
            if ids and not _children(ids[0]) and ids[0] in by_id:
                _values(
                    {k: v for k, v in item.items() if _OF_A_CLASS.search(k)}, (name,), by_id[ids[0]]
                )


def _name_ids(
    records: list[Record], keys: Keys, others: list[tuple[str, Any]], file: str, first: int | None
) -> None:
    cells = {as_cell(value) for record in records for value in record.get(keys, ())}
    used = {cell for cell in cells if not is_no_value(cell)}
    for names in _lists_of_classes(others) if used else ():
        if isinstance(names, list) and all(map(str.isdecimal, used)) and used.isdisjoint(names):
            numbered = names_by_number(file, names, set(map(int, used)), first)
            names = {str(number): name for number, name in numbered.items()}
        if isinstance(names, dict) and used <= names.keys():
            for record in (record for record in records if keys in record):
                record[keys] = [names[c] for c in map(as_cell, record[keys]) if c in used]
            return


def _lists_of_classes(nodes: list[tuple[str, Any]]) -> Iterator[list[str] | dict[str, str]]:
    for key, node in nodes:
        items = [item for _, item in _children(node)]
        if items and (_OF_A_CLASS.search(key) or key == "names"):
            if all(isinstance(item, dict) and "name" in item for item in items):
                ids = [item.get("id") for item in items]
                names = [str(item["name"]) for item in items]
                yield names if None in ids else dict(zip(map(str, ids), names, strict=True))
            elif all(isinstance(item, str) for item in items):
                yield node
            elif isinstance(node, dict) and all(isinstance(item, int) for item in items):
                yield {str(number): name for name, number in node.items()}
        yield from _lists_of_classes([pair for pair in _children(node) if isinstance(node, dict)])


def _says_class(keys: Keys) -> bool:
    return any(map(_OF_A_CLASS.search, keys)) or all(
        key.isdecimal() or key.startswith("level ") for key in keys
    )


def _cell(values: list[Any]) -> str:
    return as_cell(values[0]) if len(values) == 1 else json.dumps(values) if values else ""


def _likely_labels(cells: dict[Keys, list[str]]) -> list[Keys]:
    """Where the keys are nested, or no names: by what the columns hold. Each test narrows the
    choice, unless it would leave none, and columns that sort the images alike count once."""
    kinds = {keys: set(column) - {""} for keys, column in cells.items()}
    found = [
        keys
        for keys, values in kinds.items()
        if (len(keys) > 1 or not re.search("[a-z]", keys[0].removeprefix("level")))
        and _says_class(keys)
        if values and not any(map(has_image_suffix, values)) and not all(map(plain_split, values))
        if not _ON_THE_WORK.search(keys[-1]) or _OF_A_CLASS.search(keys[-1])
    ]
    for is_likely in (
        lambda keys: len(kinds[keys]) > 1,
        lambda keys: (
            not all(re.fullmatch(r"[-\d.\[\], ]+|True|False|\d{4}-\d\d-.*", v) for v in kinds[keys])
        ),
        lambda keys: len(kinds[keys]) < len(cells[keys]),
        lambda keys: "annot" in keys[0].lower(),  # what was uploaded may hold an older label
        lambda keys: any(map(_OF_A_CLASS.search, keys[-2:])),
    ):
        found = list(filter(is_likely, found)) or found
    sortings = {
        keys: tuple(map({v: n for n, v in enumerate(cells[keys])}.get, cells[keys]))
        for keys in found
    }
    return list({sorting: keys for keys, sorting in reversed(sortings.items())}.values())[::-1]
