"""One folder for each class, perhaps inside wrapping folders and split folders."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

from tppr.core.errors import TpprError, name_some
from tppr.data.archives import is_archive
from tppr.data.catalogue import NO_LABEL, Catalogue, Notes, catalogue_of
from tppr.data.formats.folders import Folder, find_splits, names_of, splits_inside_classes
from tppr.data.names import ClassIndex
from tppr.data.read_options import Source
from tppr.data.split_names import TRAINING, plain_split, same_split, says_images

LAYOUT = "class folders"
PORTION = re.compile(r"(.*[\W_])?(k?fold|part|batch|chunk|shard)[\W_]*\d+", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_IN_NO_CLASS = "in no class folder"


def read(source: Source) -> Catalogue:
    """The last resort, so it always applies."""
    tree, options = source.tree, source.options
    if not tree.images:
        packed = [file for file in tree.files if is_archive(Path(file))]
        advice = f" Give an archive itself, or unpack it: {name_some(packed, 3)}" if packed else ""
        raise TpprError(f"'{tree.path}' holds no images.{advice}")
    survey, root = _Survey(source), Folder(tree, range(len(tree.images)))
    if options.class_level:
        survey.go_down_to(options.class_level, root, TRAINING)
    else:
        survey.explore(root, TRAINING)
    if survey.home is None and not (survey.unlabelled and source.maybe_one_class):
        raise TpprError(
            f"'{tree.path}' has no class folders. Put each class's images in a folder of its name, "
            "or list them with their labels in a table."
        )
    layout = f"{LAYOUT} in '{survey.home}'" if survey.home else LAYOUT
    store, notes = tree.store(tree.images), survey.notes
    classes, wanted = ClassIndex(warn=notes.warn), options.test_split
    found = catalogue_of(store, survey.names, survey.splits, classes, layout, wanted, notes)
    return replace(found, unlabelled_keys=survey.unlabelled)


class _Survey:
    """Finds the class folders from the top down, and gives their images a class and a split."""

    def __init__(self, source: Source) -> None:
        self._source, self._path, self.notes = source, source.tree.path, Notes()
        self.names: list[str | None] = [None] * len(source.tree.images)
        self.splits = [TRAINING] * len(self.names)
        self.home: str | None = None
        """The prefix of the folder in which the first class was found."""
        self.unlabelled: list[int] = []
        self._taught: set[str] = set()

    def go_down_to(self, level: int, parent: Folder, split: str) -> None:
        self.notes.leave_out(_IN_NO_CLASS, parent.loose_files())
        for folder in parent.folders:
            if folder.level < level:
                self.go_down_to(level, folder, self._held_out(folder) or split)
            else:
                self._place(folder, split, has_splits=True)

    def explore(self, parent: Folder, split: str) -> None:
        parent = self._unwrap(parent, split)
        self._leave_out_annotations(parent)
        self.notes.leave_out(NO_LABEL if split else _IN_NO_CLASS, parent.loose_files())
        splits = (not split and find_splits(parent)) or {parent: split}
        rest = [folder for folder in parent.content if folder not in splits]
        if splits.pop(parent, None) is not None:
            self._place_classes(parent, rest, split)
        else:
            for folder in rest:
                reason = NO_LABEL if _is_unlabelled(folder) else "beside the training split"
                self.notes.leave_out(reason, folder.files())
                self.unlabelled += folder.rows if reason == NO_LABEL else []
        for folder, name in splits.items():
            self.explore(folder, name)

    def _unwrap(self, top: Folder, split: str) -> Folder:
        """Go through the lone folders that zipping, unzipping and tools put around the classes."""
        chain, sure = [top], 1
        while len(inner := chain[-1].content) == 1 and inner[0].sorts_its_images:
            if inner[0].key in self._taught or _only_unlabelled(inner[0]):
                break
            chain += inner
            sure = len(chain) if self._surely_wraps(*chain[-2:]) else sure
        last = chain[-1]
        if sure < len(chain) and not split and not find_splits(last):
            if len(last.content) == 1:
                del chain[sure:]
            elif self._source.maybe_one_class:
                name, level, inside = chain[sure].name, chain[sure].level, names_of(last.folders, 3)
                raise TpprError(
                    f"'{self._path}' holds only '{name}', with the folders {inside} If those are "
                    f"the classes, pass --read class_level={last.level + 1}. If '{name}' is the "
                    f"class, pass --read class_level={level}."
                )
        for folder in chain[:-1]:
            self._leave_out_annotations(folder)
            self.notes.leave_out(_IN_NO_CLASS, folder.loose_files())
        return chain[-1]

    def _surely_wraps(self, parent: Folder, folder: Folder) -> bool:
        if folder.level == 1 and (self._path.is_file() or folder.name == self._path.resolve().stem):
            return True
        is_split = folder.split and (not folder.split.other_words or len(folder.folders) > 1)
        return is_split or says_images(folder.name) or folder.name == parent.name

    def _leave_out_annotations(self, parent: Folder) -> None:
        content = set(parent.content)
        for folder in parent.folders:
            if folder not in content:
                self.notes.leave_out("an annotation", folder.files())
                self._mark(folder, None, TRAINING)

    def _place_classes(self, parent: Folder, folders: list[Folder], split: str) -> None:
        classes = []
        for folder in folders:
            stands_in = split and len(folders) == 1 and _names_no_class(folder, parent)
            if folder.key in self._taught or not (
                stands_in or self._is_apart(folder, folders, split)
            ):
                classes.append(folder)
            else:
                self.notes.leave_out(NO_LABEL, folder.files())
                self.unlabelled += folder.rows if _is_unlabelled(folder) and not split else []
        _refuse_repeats(classes)
        has_splits = not split and splits_inside_classes(parent, classes)
        if classes and not split:
            self._doubt(parent, classes, has_splits)
        for folder in classes:
            self._place(folder, split, has_splits)

    def _is_apart(self, folder: Folder, folders: list[Folder], split: str) -> bool:
        """Whether it is named as unlabelled or held out, and not as the classes beside it are:
        `no label` beside `torn label`, `valid` beside `invalid`, or `test` beside `train`."""
        if not (named := plain_split(folder.name)) or named.role == "train":
            return False
        if re.search("unlabel|to.?label|pred|infer", folder.key):
            return True
        others, word = (
            [f for f in folders if f is not folder],
            re.sub(r"^un|.*[\W_]", "", folder.key),
        )
        is_kin = any(word in f.key or (f.split and f.split.role == "train") for f in others)
        if is_kin or not others or (split and named.held_out):
            return False
        if len(others) == 1:
            raise _class_or_not(folder, f"beside only '{others[0].name}', and may be no class")
        self.notes.warn(f"If '{folder.name}' is a class, pass --read class_level={folder.level}.")
        return True

    def _doubt(self, parent: Folder, classes: list[Folder], has_splits: bool) -> None:
        """Speak up where the folders' names are unlikely to be those of classes."""
        first, level, names = classes[0], classes[0].level, names_of(classes, 3)
        if len(classes) == 1 and says_images(first.name):
            raise TpprError(
                f"'{parent}' has only the folder '{first.name}', and no class folders or table "
                f"give its labels. If it is the class, pass --read class_level={level}."
            )
        if len(classes) == 1 and plain_split(first.name):
            self.notes.warn(f"'{first.name}' holds no class folders, so it is read as a class.")
        if len(classes) < 2 or has_splits or any(folder.loose for folder in classes[:20]):
            return
        advice = f"If the classes are the folders inside them, pass --read class_level={level + 1}."
        if all(PORTION.fullmatch(folder.name) for folder in classes):
            raise TpprError(
                f"'{parent}' has the folders {names} {advice} "
                f"If they are the classes, pass --read class_level={level}."
            )
        inside = {tuple(inner.key for inner in folder.folders) for folder in classes[:20]}
        if len(inside) == 1 and len(first.content) > 1:
            self.notes.warn(f"These classes hold the same folders: {names} {advice}")

    def _place(self, folder: Folder, split: str, has_splits: bool) -> None:
        if _UNDECODED.search(folder.name) and self._path.is_file():
            guess = folder.name.encode(errors="surrogateescape").decode("cp850")
            raise TpprError(
                f"The class names in '{self._path}' are in an old code page, and the archive does "
                f"not say which. Pass --read encoding=cp850 if '{guess}' is right (Western "
                "Europe), or another such as cp437, cp866, cp932 or gbk."
            )
        if self.home is None:
            self.home = folder.prefix.removesuffix(f"{folder.name}/")
        if not split:
            self._taught.add(folder.key)
        self._mark(folder, folder.name, split)
        self._leave_out_annotations(folder)
        for inner in folder.content if has_splits else []:
            if plain_split(inner.name) and (held := self._held_out(inner)):
                self._mark(inner, folder.name, held)

    def _mark(self, folder: Folder, name: str | None, split: str) -> None:
        for row in folder.rows:
            self.names[row], self.splits[row] = name, split

    def _held_out(self, folder: Folder) -> str | None:
        split, wanted = folder.split, self._source.options.test_split
        held = (split and split.held_out) or (wanted and same_split(folder.name, wanted))
        return folder.name if held else None


def _refuse_repeats(classes: list[Folder]) -> None:
    """A folder that holds the other classes again is a copy, a batch or a bin."""
    keys = {folder.key for folder in classes}
    for folder in classes:
        again = [inner for inner in folder.folders if inner.key in keys and inner.key != folder.key]
        if again and 2 * len(again) >= len(folder.folders) and folder.sorts_its_images:
            raise _class_or_not(
                folder, f"with the classes inside it again: {names_of(again, 3)}"[:-1]
            )


def _class_or_not(folder: Folder, doubt: str) -> TpprError:
    return TpprError(
        f"'{folder.tree.path}' has '{folder.name}' {doubt}. To leave it out, pass --read "
        f"leave_out={shlex.quote(folder.name)}. If it is a class, pass "
        f"--read class_level={folder.level}."
    )


def _is_unlabelled(folder: Folder) -> bool:
    return folder.split is not None and folder.split.role == "unlabelled"


def _only_unlabelled(folder: Folder) -> bool:
    """Its name says nothing else, as `unlabelled cells` would."""
    return plain_split(folder.name) is not None and _is_unlabelled(folder)


def _names_no_class(folder: Folder, parent: Folder) -> bool:
    """Loaders that insist on class folders make people put unlabelled images into a dummy."""
    is_dummy = folder.key in ("unknown", "all", parent.key)
    return is_dummy or says_images(folder.name) or plain_split(folder.name) is not None
