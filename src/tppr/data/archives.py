"""Zip and tar archives as trees. A member's name never becomes a path on disk."""

import copy
import errno
import io
import lzma
import posixpath
import shutil
import tarfile
import tempfile
import threading
import zipfile
import zlib
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import inflate64

from tppr.core.errors import TpprError, first_line
from tppr.core.progress import Listener, Meter
from tppr.data.trees import MAX_FILE_BYTES, Tree, check_size, is_litter

MAX_ARCHIVE_BYTES = 2**39
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)
_FAULTS = (*_DAMAGE, OSError, ValueError, RuntimeError)
_ENCRYPTED, _UTF8_NAME, _DEFLATE64 = 0x1, 0x800, 9


def is_archive(path: Path) -> bool:
    """By name: a workbook is a zip too, and some images pass for a tar."""
    return path.name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz"))


def open_archive(
    path: Path, resources: ExitStack, encoding: str | None = None, listener: Listener | None = None
) -> Tree:
    """List `path`, which stays open until `resources` closes.

    Bytes of a name that do not fit `encoding` become lone surrogates, as they do in a folder.
    """
    try:
        if tarfile.is_tarfile(path):  # first, as a tar that ends with a zip passes for one
            return _Tar(path, resources, encoding or "utf-8", listener)
        return _Zip(path, resources, encoding or "utf-8")
    except TpprError:
        raise
    except _FAULTS as error:
        raise TpprError(
            f"'{path}' is not a readable archive (a zip or a tar file): {first_line(error)}"
        ) from error


class _Member(NamedTuple):
    size: int
    place: int
    """Its number in a zip, or where its content starts in a tar."""


class _Archive(Tree):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._members: dict[str, _Member | None] = {}
        """A link that leads nowhere is listed, but has no member."""
        self._total = 0

    @cached_property
    def files(self) -> list[str]:
        return sorted(self._members, key=lambda file: file.replace("/", "\0"))

    def has(self, file: str) -> bool:
        return self._members.get(file) is not None

    def size(self, file: str) -> int:
        return self._member(file).size

    def read(self, file: str) -> bytes:
        check_size(self.name(file), self.size(file))  # nor is a missing file any damage
        try:
            with self.open(file) as stream:
                return stream.read()
        except NotImplementedError as error:
            raise TpprError(
                f"'{self.path}' has a kind of compression that tppr cannot read. "
                "Unpack it and give the folder."
            ) from error
        except _FAULTS as error:
            raise TpprError(
                f"The archive is damaged at '{self.name(file)}': {first_line(error)}"
            ) from error

    def _member(self, file: str) -> _Member:
        if (member := self._members.get(file)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file in the archive")
        return member

    def _add(self, name: str, member: _Member) -> str | None:
        """Return its path in the tree, if it is worth keeping. Of two alike, the later counts."""
        self._total += member.size
        check_size(str(self.path), self._total, MAX_ARCHIVE_BYTES)
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts or name.endswith(("/", "\\")) or any(map(is_litter, parts)):
            return None
        self._members[file := "/".join(parts)] = member
        return file


class _Zip(_Archive):
    def __init__(self, path: Path, resources: ExitStack, encoding: str) -> None:
        super().__init__(path)
        self._zip = resources.enter_context(zipfile.ZipFile(path))
        for number, info in enumerate(self._zip.infolist()):
            if info.flag_bits & _ENCRYPTED:
                raise TpprError(
                    f"'{path}' is protected by a password. Unpack it and give the folder."
                )
            name = info.orig_filename
            if not info.flag_bits & _UTF8_NAME and not name.isascii():
                # zipfile took the bytes for cp437. macOS means UTF-8, and Windows its code page.
                name = name.encode("cp437").decode(encoding, "surrogateescape")
            self._add(name, _Member(info.file_size, number))

    def open(self, file: str) -> IO[bytes]:
        check_size(self.name(file), self.size(file))
        if (info := self._zip.infolist()[self._member(file).place]).compress_type != _DEFLATE64:
            return self._zip.open(info)
        raw, inflater, content = copy.copy(info), inflate64.Inflater(), io.BytesIO()
        raw.compress_type, raw.file_size = zipfile.ZIP_STORED, info.compress_size
        del raw.CRC  # which is of the unpacked bytes
        with self._zip.open(raw) as packed:
            while content.tell() <= info.file_size and (piece := packed.read(2**12)):
                content.write(inflater.inflate(piece))
        if zlib.crc32(content.getbuffer()) != info.CRC:
            raise zipfile.BadZipFile("Bad CRC-32")
        return io.BytesIO(content.getvalue())


class _Tar(_Archive):
    """A compressed tar has no index, so its content is copied to one nameless temporary file."""

    def __init__(
        self, path: Path, resources: ExitStack, encoding: str, listener: Listener | None
    ) -> None:
        super().__init__(path)
        self._links: dict[str, str] = {}
        self._lock = threading.Lock()
        packed = resources.enter_context(path.open("rb"))
        self._content: IO[bytes] = packed
        meter = Meter(path.stat().st_size, listener)
        with tarfile.open(fileobj=packed, encoding=encoding) as archive:
            if archive.fileobj is not packed:
                self._content = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                self._take(archive, info, in_place=self._content is packed)
                meter.begin(f"Listing {path}", packed.tell())
        # A link leads to a file of the archive, or nowhere.
        for file, target in self._links.items():
            self._members[file] = None if target in self._links else self._members.get(target)

    def _take(self, archive: tarfile.TarFile, info: tarfile.TarInfo, in_place: bool) -> None:
        member = _Member(info.size, info.offset_data if in_place else self._content.tell())
        is_link = info.islnk() or info.issym()
        if not (info.isfile() or is_link) or not (file := self._add(info.name, member)):
            return
        if info.issparse():
            raise TpprError(f"'{self.path}' holds sparse files. Unpack it and give the folder.")
        self._links.pop(file, None)
        if is_link:
            start = posixpath.dirname(info.name) if info.issym() else ""
            self._links[file] = posixpath.normpath(posixpath.join(start, info.linkname))
        elif not in_place and info.size <= MAX_FILE_BYTES and (stream := archive.extractfile(info)):
            if shutil.disk_usage(folder := tempfile.gettempdir()).free < info.size + 2**26:
                raise TpprError(
                    f"'{folder}' has no room for the content of '{self.path}'. "
                    "Set TMPDIR to a larger disk, or unpack the archive and give the folder."
                )
            shutil.copyfileobj(stream, self._content)

    def open(self, file: str) -> IO[bytes]:
        size, start = self._member(file)
        with self._lock:
            self._content.seek(start)
            return io.BytesIO(self._content.read(size))
