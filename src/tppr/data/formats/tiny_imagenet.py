"""The original Tiny-ImageNet layout. Its labelled `val/` split serves as the test set."""

from pathlib import PurePosixPath

from tppr.data.catalogue import Catalogue, Entry
from tppr.data.formats.class_folders import may_be_image
from tppr.data.trees import Tree
from tppr.errors import TpprError

MARKER = "wnids.txt"


def read_tiny_imagenet(tree: Tree, root: PurePosixPath) -> Catalogue:
    """Labels follow the order of wnids.txt."""
    wnids = [row[0] for row in _table(tree, root / MARKER, columns=1)]
    labels = {wnid: label for label, wnid in enumerate(wnids)}
    words = {row[0]: row[1].split(",")[0] for row in _table(tree, root / "words.txt", columns=2)}
    names = [words.get(wnid, wnid) for wnid in wnids]
    annotations = {row[0]: row[1] for row in _table(tree, root / "val/val_annotations.txt", 2)}

    splits: dict[str, list[Entry]] = {"train": [], "val": []}
    for file, read in tree.files.items():
        parts = file.parts[len(root.parts) :]
        if len(parts) > 2 and parts[0] in splits and may_be_image(file):
            wnid = parts[1] if parts[0] == "train" else annotations.get(file.name)
            if wnid in labels:
                splits[parts[0]].append(Entry(f"{tree.path}/{file}", labels[wnid], read))
    # WordNet has distinct classes of one name, such as the bird and the machine called "crane".
    unique = [
        name if names.count(name) == 1 else f"{name} ({wnid})"
        for name, wnid in zip(names, wnids, strict=True)
    ]
    return Catalogue(unique, splits["train"], splits["val"])


def _table(tree: Tree, file: PurePosixPath, columns: int) -> list[list[str]]:
    lines = tree.read(file).decode("utf-8-sig", errors="replace").splitlines()
    rows = [line.strip().split("\t") for line in lines if line.strip()]
    if any(len(row) < columns for row in rows):
        raise TpprError(f"'{tree.path}/{file}' needs {columns} tab-separated columns in each line.")
    return rows
