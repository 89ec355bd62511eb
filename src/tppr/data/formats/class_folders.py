"""One folder per class, optionally under `train/` and `test/` (or `val/`)."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from tppr.data.catalogue import Catalogue, Entry
from tppr.data.names import ClassIndex
from tppr.data.trees import Tree
from tppr.errors import TpprError, name_some

logger = logging.getLogger(__name__)

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
# Files that commonly lie beside photos. Any other file is tried as an image, whatever its suffix.
_NOT_IMAGES = re.compile(
    r".*\.(aae|avi|csv|docx?|html?|ini|ipynb|json|log|md|mov|mp4|pdf|py|rtf|toml|tsv|txt|xlsx?|xml"
    r"|xmp|ya?ml|zip)|readme|licen[cs]e",
    re.IGNORECASE,
)


def may_be_image(file: PurePosixPath) -> bool:
    return not _NOT_IMAGES.fullmatch(file.name)


def read_class_folders(tree: Tree, maybe_one_class: bool) -> Catalogue:
    files = [file for file in tree.files if may_be_image(file)]
    if not files:
        raise TpprError(f"'{tree.path}' holds no images.")
    depth = _class_depth(tree.path, files, maybe_one_class)
    train_files, test_files = files, []
    if splits := _splits(files, depth):
        train_files = next(splits[name] for name in TRAIN_NAMES if name in splits)
        depth += 1
        labelled = (name for name in TEST_NAMES if _folders(splits.get(name, []), depth))
        test_files = splits.get(next(labelled, ""), [])

    classes = ClassIndex(_folders(train_files, depth))
    if not classes.names:
        raise TpprError(
            f"'{tree.path}' has no class folders. Put each class's images in a folder of its name."
        )
    if unknown := [name for name in _folders(test_files, depth) if classes.find(name) is None]:
        raise TpprError(
            f"'{tree.path}' has test classes without training images: {name_some(unknown)}"
        )
    if loose := [str(file) for file in train_files + test_files if len(file.parts) == depth + 1]:
        logger.warning("Left out, as they are in no class folder: %s", name_some(loose))

    def entries(split: list[PurePosixPath]) -> list[Entry]:
        return [
            Entry(f"{tree.path}/{file}", classes.add(file.parts[depth]), tree.files[file])
            for file in split
            if len(file.parts) > depth + 1
        ]

    return Catalogue(classes.spellings, entries(train_files), entries(test_files))


def _folders(files: Iterable[PurePosixPath], depth: int) -> list[str]:
    return sorted({file.parts[depth] for file in files if len(file.parts) > depth + 1})


def _class_depth(source: Path, files: list[PurePosixPath], maybe_one_class: bool) -> int:
    """A lone folder of folders may wrap the classes, or be one class sorted into subfolders."""
    depth = _wrapper_depth(files)
    wrappers = max(files, key=lambda file: len(file.parts)).parts[:depth]
    named_alike = wrappers[:1] == (source.resolve().stem,)
    sure = min(depth, int(named_alike or source.is_file()))  # a zip usually wraps its content
    if maybe_one_class and depth > sure and not _splits(files, depth):
        if len(folders := _folders(files, depth)) == 1:
            return sure
        raise TpprError(
            f"'{source}' holds only '{wrappers[sure]}', with the folders {name_some(folders, 3)} "
            f"If those are the classes, give the folder that holds them. If '{wrappers[sure]}' is "
            "the class, move its images directly into it, or list them in a CSV."
        )
    if depth > named_alike:
        logger.info("Reading the classes inside '%s'.", source.joinpath(*wrappers))
    return depth


def _wrapper_depth(files: list[PurePosixPath]) -> int:
    """How many lone folders wrap the classes, as zipping or unzipping a folder leaves them."""
    depth = 0
    while len(folders := _folders(files, depth)) == 1 and folders[0].casefold() not in TRAIN_NAMES:
        inside = [file for file in files if len(file.parts) > depth + 1]
        loose = sum(len(file.parts) == depth + 2 for file in inside)
        # A folder of mostly loose images is a class; a wrapper may still hold a preview picture.
        if loose and (len(_folders(inside, depth + 1)) < 2 or 2 * loose >= len(inside)):
            break
        depth += 1
    return depth


def _splits(files: list[PurePosixPath], depth: int) -> dict[str, list[PurePosixPath]]:
    """The files by split, or nothing if the folders at this depth are classes."""
    by_folder: dict[str, list[PurePosixPath]] = {}
    for file in files:
        if len(file.parts) > depth + 1:
            by_folder.setdefault(file.parts[depth].casefold().strip(), []).append(file)
    # "train" is also a vehicle: it is a split only if it holds folders.
    if not any(_folders(by_folder.get(name, []), depth + 1) for name in TRAIN_NAMES):
        return {}
    if others := [name for name in by_folder if name not in TRAIN_NAMES + TEST_NAMES]:
        logger.warning("Left out, as they are beside train/, not in it: %s", name_some(others))
    return by_folder
