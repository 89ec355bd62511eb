"""The images that a user has dropped in, with all that is not applied yet. It outlasts the app."""

import hashlib
import json
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tppr.core.errors import TpprError
from tppr.model.inference.verdicts import Labels

MOST_IMAGES = 100_000

_SCHEMA = """
CREATE TABLE IF NOT EXISTS images (
    id INTEGER PRIMARY KEY AUTOINCREMENT, sha256 TEXT UNIQUE, name TEXT, site TEXT, held_out INT,
    label TEXT, edit TEXT DEFAULT 'null', verdict TEXT DEFAULT '{}', judged_by TEXT DEFAULT ''
);
CREATE TABLE IF NOT EXISTS thumbnails (
    id INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE, jpeg BLOB
);
CREATE TABLE IF NOT EXISTS features (
    id INTEGER PRIMARY KEY REFERENCES images ON DELETE CASCADE,
    encoding TEXT, digest INTEGER, strangeness REAL, value BLOB
);
CREATE INDEX IF NOT EXISTS by_encoding ON features (encoding);
CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value TEXT);
"""
_NEW = "images (sha256, name, site, held_out, label)"


class Item(NamedTuple):
    id: int
    sha256: str
    name: str
    site: str
    held_out: bool
    label: Labels
    edit: Labels
    """A correction that waits to be applied."""
    verdict: dict[str, Any]
    judged_by: str
    """The model's version, once the verdict is final."""

    @property
    def labels(self) -> Labels:
        return self.label if self.edit is None else self.edit


class Incoming(NamedTuple):
    name: str
    content: bytes
    thumbnail: bytes
    labels: Labels
    site: str
    held_out: bool


class Encoded(NamedTuple):
    id: int
    digest: int
    strangeness: float | None
    value: bytes


class Collection:
    """Each change is of single images, so two tabs cannot overwrite each other's."""

    def __init__(self, folder: Path) -> None:
        self._file, self.files = folder / "images.sqlite", folder / "images"
        self.files.mkdir(parents=True, exist_ok=True)
        self.revision = time.time_ns() // 1000
        with self._open() as database:
            database.executescript(_SCHEMA)
        self._remove_strays()

    @contextmanager
    def _open(self, changes: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._file, timeout=60)) as database, database:
                database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
                yield database
        except sqlite3.Error as error:
            raise TpprError(
                f"Cannot use the app's list of images, '{self._file}': {error}."
            ) from error
        self.revision += changes

    def _change(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self._open(changes=True) as database:
            database.executemany(statement, rows)

    def items(self, ids: Iterable[int] | None = None) -> list[Item]:
        which = "" if ids is None else "WHERE id IN (SELECT value FROM json_each(?))"
        with self._open() as database:
            given = () if ids is None else [json.dumps(list(ids))]
            rows = database.execute(f"SELECT * FROM images {which} ORDER BY id", given).fetchall()
        return [Item._make([*row[:5], *map(json.loads, row[5:8]), row[8]]) for row in rows]

    def file_of(self, item: Item) -> Path:
        return self._path(item.sha256, item.name)

    def _path(self, sha256: str, name: str) -> Path:
        """The library's messages name this file, so it keeps what is safe of the image's name."""
        plain = re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", name)[-1])[-50:]
        return self.files / f"{sha256[:16]}-{plain}"

    def add(self, images: Sequence[Incoming], fellows: set[str]) -> int:
        """Returns how many were new. A copy adds its labels if the first is among the `fellows`,
        which these join, or has none."""
        new = 0
        with self._open(changes=True) as database:
            if database.execute("SELECT count(*) FROM images").fetchone()[0] >= MOST_IMAGES:
                raise TpprError(
                    f"The app holds up to {MOST_IMAGES:,} images. Teach or remove some."
                )
            for name, content, thumbnail, labels, site, held_out in images:
                sha256 = hashlib.sha256(content).hexdigest()
                known = database.execute("SELECT label FROM images WHERE sha256 = ?", [sha256])
                if not (first := known.fetchone()):
                    self._path(sha256, name).write_bytes(content)
                    values = [sha256, name, site, held_out, json.dumps(labels)]
                    row = database.execute(
                        f"INSERT INTO {_NEW} VALUES (?, ?, ?, ?, ?)", values
                    ).lastrowid
                    database.execute("INSERT INTO thumbnails VALUES (?, ?)", [row, thumbnail])
                    fellows.add(sha256)
                    new += 1
                elif labels and ((had := json.loads(first[0])) is None or sha256 in fellows):
                    both = json.dumps(list(dict.fromkeys([*(had or []), *labels])))
                    change = "UPDATE images SET label = ?, judged_by = '' WHERE sha256 = ?"
                    database.execute(change, [both, sha256])
        return new

    def thumbnail(self, id: int) -> bytes | None:
        with self._open() as database:
            row = database.execute("SELECT jpeg FROM thumbnails WHERE id = ?", [id]).fetchone()
        return row[0] if row else None

    def edit(self, edits: Mapping[int, Labels]) -> None:
        """None, or the labels that an image has, takes its correction back."""
        rows = ((json.dumps(labels), id) for id, labels in edits.items())
        self._change("UPDATE images SET edit = iif(label = ?1, 'null', ?1) WHERE id = ?2", rows)

    def hold_out(self, ids: Iterable[int], held_out: bool) -> None:
        self._change("UPDATE images SET held_out = ? WHERE id = ?", ((held_out, id) for id in ids))

    def settle(self, items: Iterable[Item]) -> None:
        """Their corrections are applied. One that has changed meanwhile still waits."""
        statement = (
            "UPDATE images SET label = ?1, edit = iif(edit = ?1, 'null', edit), judged_by = '' "
            "WHERE id = ?2"
        )
        self._change(statement, ((json.dumps(item.labels), item.id) for item in items))

    def note_taught(self, ids: Iterable[int]) -> None:
        """The model's verdicts say so too, but they may be minutes away."""
        statement = "UPDATE images SET verdict = json_set(verdict, '$.taught', json('true'))"
        self._change(f"{statement} WHERE id = ?", ([id] for id in ids))

    def unsettle(self, changes: Iterable[tuple[int, Labels, Labels]]) -> None:
        """By id, the label and the correction that each had."""
        statement = (
            "UPDATE images SET label = ?2, edit = iif(edit = 'null', ?3, edit), judged_by = '' "
            "WHERE id = ?1"
        )
        self._change(statement, ((id, *map(json.dumps, pair)) for id, *pair in changes))

    def remove(self, ids: Iterable[int], unless_edited: bool = False) -> None:
        statement = "DELETE FROM images WHERE id = ?" + " AND edit = 'null'" * unless_edited
        items = self.items(ids)
        self._change(statement, ([item.id] for item in items))
        left = {item.id for item in self.items(item.id for item in items)}
        for item in (item for item in items if item.id not in left):
            self.file_of(item).unlink(missing_ok=True)

    def _remove_strays(self) -> None:
        """Of a change that was cut short."""
        for file in set(self.files.iterdir()).difference(map(self.file_of, self.items())):
            file.unlink()

    def unencoded(self, encoding: str) -> list[int]:
        query = "SELECT id FROM images EXCEPT SELECT id FROM features WHERE encoding = ?"
        with self._open() as database:
            return [id for (id,) in database.execute(query, [encoding])]

    def keep_features(self, encoding: str, images: Iterable[Encoded]) -> None:
        statement = "INSERT OR REPLACE INTO features SELECT id, ?, ?, ?, ? FROM images WHERE id = ?"
        self._change(statement, ([encoding, *image[1:], image.id] for image in images))

    def features(self) -> list[Encoded]:
        with self._open() as database:
            rows = database.execute("SELECT id, digest, strangeness, value FROM features")
            return list(map(Encoded._make, rows))

    def unjudged(self, version: str) -> int:
        with self._open() as database:
            query = "SELECT count(*) FROM images WHERE judged_by != ?"
            return int(database.execute(query, [version]).fetchone()[0])

    def keep_verdicts(self, judged: Iterable[tuple[Item, Item]]) -> None:
        """Each image as it was read, and as it is judged."""
        statement = (
            "UPDATE images SET label = ?, verdict = ?, judged_by = ?, "
            "edit = iif(edit = ?, ?, edit) WHERE id = ?"
        )
        rows = (
            [
                *map(json.dumps, (new.label, new.verdict)),
                new.judged_by,
                *map(json.dumps, (old.edit, None if new.edit == new.label else new.edit)),
                new.id,
            ]
            for old, new in judged
        )
        self._change(statement, rows)

    def settings(self) -> dict[str, Any]:
        with self._open() as database:
            return {
                key: json.loads(value) for key, value in database.execute("SELECT * FROM settings")
            }

    def set(self, **settings: object) -> None:
        rows = [(key, json.dumps(value)) for key, value in settings.items()]
        with self._open() as database:
            database.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", rows)
