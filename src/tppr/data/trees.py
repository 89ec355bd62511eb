"""A folder, a zip and a tar archive behind one interface. Archives are read in place."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from tppr.errors import TpprError, first_line

MAX_FILE_BYTES = 2**30
MAX_ARCHIVE_BYTES = 2**39
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
_ARCHIVE_FAULTS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,  # zipfile: a password, or a compression that it lacks
)


@dataclass(frozen=True)
class Tree:
    path: Path
    files: dict[PurePosixPath, Callable[[], bytes]]
    """Each file's reader by its relative path, sorted, without system litter."""

    def find(self, name: str) -> PurePosixPath | None:
        """The first file of this name, at any depth."""
        return next((file for file in self.files if file.name == name), None)

    def read(self, file: PurePosixPath) -> bytes:
        if file not in self.files:
            raise TpprError(f"'{self.path}' lacks {file}.")
        return self.files[file]()


_Listing = Iterator[tuple[str, Callable[[], bytes]]]


def open_tree(path: Path, resources: ExitStack) -> Tree:
    """List `path`. An archive stays open until `resources` closes."""
    try:
        if path.is_dir():
            listing = _list_folder(path)
        elif is_tar(path):
            listing = _list_tar(path, resources.enter_context(tarfile.open(path)))  # noqa: SIM115
        else:
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
            listing = _list_zip(path, resources.enter_context(archive))
        files = {PurePosixPath(name): read for name, read in listing}
    except UnicodeDecodeError as error:
        raise TpprError(
            f"The file names in '{path}' are not UTF-8. Unpack it and give the folder."
        ) from error
    except _ARCHIVE_FAULTS as error:
        kind = "folder" if path.is_dir() else "archive (a zip or a tar file)"
        raise TpprError(f"'{path}' is not a readable {kind}: {first_line(error)}") from error
    kept = sorted(file for file in files if not any(map(_is_litter, file.parts)))
    return Tree(path, {file: files[file] for file in kept})


def is_tar(path: Path) -> bool:
    return path.is_file() and not zipfile.is_zipfile(path) and tarfile.is_tarfile(path)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _LITTER


def _list_folder(root: Path, inner: str = "", above: tuple[Path, ...] = ()) -> _Listing:
    folder = root / inner
    if folder.resolve() in above:  # a link back to a folder above it
        return
    with os.scandir(folder) as children:
        for child in children:
            if child.is_dir():
                if not _is_litter(child.name):
                    yield from _list_folder(
                        root, f"{inner}{child.name}/", (*above, folder.resolve())
                    )
            elif child.is_file() or child.is_symlink():
                yield inner + child.name, partial(read_file, Path(child.path))


def read_file(path: Path) -> bytes:
    _check_size(str(path), path.stat().st_size)
    return path.read_bytes()


def _list_zip(path: Path, archive: zipfile.ZipFile) -> _Listing:
    _check_size(str(path), sum(member.file_size for member in archive.filelist), MAX_ARCHIVE_BYTES)
    for member in archive.filelist:
        name = member.filename.replace("\\", "/").lstrip("/")
        if member.flag_bits & 1:
            raise TpprError(f"'{path}' is protected by a password. Unpack it and give the folder.")
        if name and not name.endswith("/"):
            read = partial(archive.read, member)
            yield name, partial(_read_member, f"{path}/{name}", member.file_size, read)


def _list_tar(path: Path, archive: tarfile.TarFile) -> _Listing:
    def read(member: tarfile.TarInfo) -> bytes:
        stream = archive.extractfile(member)
        assert stream is not None
        return stream.read()

    for member in archive:
        name = f"{path}/{member.name}"
        _check_size(name, member.size)  # at once: listing on would unpack it
        if member.isfile():
            yield member.name, partial(_read_member, name, member.size, partial(read, member))


def _read_member(name: str, size: int, read: Callable[[], bytes]) -> bytes:
    _check_size(name, size)
    try:
        return read()
    except _ARCHIVE_FAULTS as error:
        raise TpprError(f"The archive is damaged at '{name}': {first_line(error)}") from error


def _check_size(name: str, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise TpprError(f"'{name}' holds {size / 2**30:.1f} GiB; the limit is {limit >> 30} GiB.")
