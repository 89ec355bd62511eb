"""From the files that a browser sends to images in the collection."""

import io
import logging
import re
import shutil
from collections.abc import AsyncIterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

from PIL import Image

from tppr.apps.pages import as_jpeg
from tppr.apps.studio.collection import Collection, Incoming
from tppr.core.errors import TpprError
from tppr.core.label_sets import labels_of
from tppr.core.progress import Listener, Meter
from tppr.core.text import count_of, storable
from tppr.data.archives import is_archive
from tppr.data.catalogue import NO_LABEL, Catalogue
from tppr.data.decoding import Framing, Remarks
from tppr.data.images import Skipped, decode_each, digest_of, warn_of_skipped
from tppr.data.names import tidy
from tppr.data.read_options import ReadOptions
from tppr.data.sources import list_every_image, open_source
from tppr.data.tables.files import is_table
from tppr.model.inference.verdicts import Verdicts

logger = logging.getLogger(__name__)

MOST_BYTES = 2**36
"""Of one file, which may be an archive."""
_DEEPEST, _LONGEST_NAME = 32, 255
_THUMBNAIL_SIDE, _AT_ONCE = 360, 32


class Uploads:
    """A drop's files lie as they were dropped, until they have been read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def drop(self, name: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{16}", name):
            raise TpprError("That is not the name of a drop.")
        return self.folder / name

    async def keep(self, drop: str, path: str, content: AsyncIterable[bytes]) -> None:
        parts = [part for part in re.split(r"[/\\]", path) if part]
        is_odd = any(re.fullmatch(r"\.\.?|\w:.*|.*\0.*", p, re.DOTALL) for p in parts)
        is_long = any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in parts)
        if is_odd or is_long or not 0 < len(parts) <= _DEEPEST:
            raise TpprError(f"The name '{storable(path)[:200]}' cannot be used. Rename that file.")
        file = self.drop(drop).joinpath(*parts)
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            async for chunk in content:
                stream.write(chunk)
                if stream.tell() > MOST_BYTES:
                    raise TpprError(f"A file may have {MOST_BYTES >> 30} GiB.")

    def sources(self, drop: str) -> list[Path]:
        """Each archive, and all the rest together. A lone folder of folders is only a wrapping."""
        if not (folder := self.drop(drop)).is_dir():
            raise TpprError("These files are no longer here. Drop them in again.")
        inside = [path for path in folder.iterdir() if not path.name.startswith(".")]
        archives = sorted(path for path in inside if path.is_file() and is_archive(path))
        if len(rest := [path for path in inside if path not in archives]) == 1 and _wraps(*rest):
            return [*archives, *rest]
        return archives + [folder] * bool(rest)

    def discard(self, drop: str) -> None:
        shutil.rmtree(self.drop(drop), ignore_errors=True)


def _wraps(path: Path) -> bool:
    inside = (
        [child for child in path.iterdir() if not child.name.startswith(".")]
        if path.is_dir()
        else []
    )
    return any(
        child.is_dir() or (child.suffix != ".txt" and is_table(child.name)) for child in inside
    )


def take_in(
    source: Path,
    options: ReadOptions | None,
    collection: Collection,
    framing: Framing,
    verdicts: Verdicts | None,
    listener: Listener,
) -> None:
    """Without `options`, no label is read. An image that the model has shows the model's label."""
    is_loose = source.is_dir() and not any(c.is_dir() or is_table(c.name) for c in source.iterdir())
    with ExitStack() as resources:
        if options is None or is_loose:
            entries = list_every_image(str(source), resources, files_only=True)
            catalogue = Catalogue([], entries[:0], entries[:0], unlabelled_keys=range(len(entries)))
        else:
            reading = open_source(str(source), True, options, listener=listener, quiet=True)
            catalogue = resources.enter_context(reading)
        notes, remarks = catalogue.notes, Remarks(framing.window, any_blank=True)
        if len(notes.left_out.get(NO_LABEL, ())) == len(catalogue.unlabelled):
            notes.left_out.pop(NO_LABEL, None)
        total = len(catalogue.train) + len(catalogue.test) + len(catalogue.unlabelled)
        meter, skipped, new = Meter(total, listener, activity="Reading"), list[Skipped](), 0
        framing, fellows = framing._replace(shown=_THUMBNAIL_SIDE), set[str]()
        images = _incoming(catalogue, source, framing, remarks, verdicts, skipped)
        while some := list(islice(images, _AT_ONCE)):
            new += collection.add(some, fellows)
            meter.advance(len(some))
    for warning in [*notes.warnings, *notes.omissions(), *remarks.warnings()]:
        logger.warning("%s", warning)
    warn_of_skipped(skipped)
    if copies := total - len(skipped) - new:
        logger.warning("Copies of images that are here already: %d.", copies)
    logger.info("Added %s.", count_of(new, "image"))


def _incoming(
    catalogue: Catalogue,
    source: Path,
    framing: Framing,
    remarks: Remarks,
    verdicts: Verdicts | None,
    skipped: list[Skipped],
) -> Iterator[Incoming]:
    for part in (catalogue.train, catalogue.test, unlabelled := catalogue.unlabelled):
        entries = (replace(entry, read=cache(entry.read)) for entry in part)
        for entry, picture in decode_each(entries, framing, remarks):
            if isinstance(picture, Skipped):
                skipped.append(picture)
                continue
            labels = (
                None if part is unlabelled else labels_of(tidy(catalogue.class_names[entry.label]))
            )
            if verdicts:
                labels = verdicts.labels(digest_of(picture.pixels), labels)
            if not isinstance(content := entry.read(), bytes):
                Image.fromarray(content).save(file := io.BytesIO(), "PNG")
                content = file.getvalue()
            assert picture.shown is not None
            name = storable(entry.name.removeprefix(str(source)).lstrip("/\\"))
            site = catalogue.sites[entry.key] if catalogue.sites else ""
            yield Incoming(
                name, content, as_jpeg(picture.shown), labels, site, part is catalogue.test
            )
