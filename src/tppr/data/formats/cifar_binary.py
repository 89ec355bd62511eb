"""The official `cifar-100-binary` archive, packed or unpacked."""

from functools import partial
from pathlib import PurePosixPath

import numpy as np

from tppr.data.catalogue import Catalogue, Entry
from tppr.data.trees import Tree
from tppr.errors import TpprError

MARKER = "fine_label_names.txt"
_RECORD = np.dtype([("coarse", "u1"), ("fine", "u1"), ("planes", "u1", (3, 32, 32))])


def read_cifar_binary(tree: Tree, root: PurePosixPath) -> Catalogue:
    names = tree.read(root / MARKER).decode("utf-8-sig", errors="replace").split()

    def entries(file: PurePosixPath) -> list[Entry]:
        content = tree.read(file)
        records = np.frombuffer(content, _RECORD, count=len(content) // _RECORD.itemsize)
        if len(content) % _RECORD.itemsize or (records["fine"] >= len(names)).any():
            raise TpprError(f"'{tree.path}/{file}' is cut short or is not CIFAR-100 data.")
        images = records["planes"].transpose(0, 2, 3, 1)
        return [
            Entry(f"{file} row {row}", label, partial(images.__getitem__, row))
            for row, label in enumerate(records["fine"].tolist())
        ]

    return Catalogue(names, entries(root / "train.bin"), entries(root / "test.bin"))
