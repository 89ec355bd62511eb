"""Which of a tree's pictures are no photos of any class: those in bins and caches, and masks."""

import io
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from tppr.core.errors import TpprError
from tppr.data.catalogue import Notes
from tppr.data.names import name_key
from tppr.data.read_options import ReadOptions
from tppr.data.split_names import says_annotations, says_leftovers
from tppr.data.trees import Tree

_SAMPLES, _MOST_PARTNERS = 3, 4
# Of a mask's pixels: the share in its commonest 16 values, and that equal to the next pixel.
_IN_FEW_VALUES, _LIKE_THE_NEXT = 0.97, 0.8
# Compression flattens water and sky too, but leaves them without contrast.
_LEAST_CONTRAST_IN_JPEG = 100
_BETWEEN_WORDS = re.compile(r"(?=[\W_])|(?<=[\W_])|(?<=[a-z\d])(?=[A-Z])")


class _Look(NamedTuple):
    size: tuple[int, int]
    is_flat: bool
    is_blank: bool


def sift(tree: Tree, options: ReadOptions, notes: Notes) -> None:
    """Takes them out of the tree's `images`."""
    named = set(map(name_key, (options.leave_out or "").split(",")))

    @cache
    def reason(folder: str) -> str | None:
        names = folder.split("/")
        if options.leave_out and named.intersection(map(name_key, names)):
            return "as asked"
        deeper = names[options.class_level or 0 :]
        return "in a bin or among thumbnails" if any(map(says_leftovers, deeper)) else None

    reasons = {file: why for file in tree.images if (why := reason(posixpath.dirname(file)))}
    if len(reasons) == len(tree.images) and not options.leave_out:
        reasons = {}
    if options.masks != "keep":
        kept = [file for file in tree.images if file not in reasons]
        reasons |= dict.fromkeys(
            _masks(tree, kept, options.masks == "skip"), "a mask or an outline"
        )
    for file, why in reasons.items():
        notes.leave_out(why, [file])
    tree.images = [file for file in tree.images if file not in reasons]


def _masks(tree: Tree, files: list[str], is_told: bool) -> Iterator[str]:
    """A mask is flat, and has the size of a photo whose name it shares or extends. A few of each
    group of files are looked at first."""
    look = cache(partial(_look, tree))

    def photo_of(file: str, partners: list[str]) -> str | None:
        if not ((mask := look(file)) and mask.is_flat):
            return None
        near = sorted(partners, key=lambda other: _nearness(other, file), reverse=True)
        looks = ((other, look(other)) for other in near[:_MOST_PARTNERS])
        return next((f for f, it in looks if it and not it.is_flat and it.size == mask.size), None)

    for (kind, _), members in _by_relation(files).items():
        sample = members[:: -(-len(members) // _SAMPLES)]
        if not (
            pairs := [(file, photo) for file, others in sample if (photo := photo_of(file, others))]
        ):
            continue
        names = [kind, *posixpath.dirname(pairs[0][0]).split("/")]
        is_near = any(_nearness(*pair) for pair in pairs)
        if not (is_near or is_told or any(map(says_annotations, names))):
            if len(pairs) < len(sample) or all((it := look(f)) and it.is_blank for f, _ in pairs):
                continue
            raise TpprError(
                f"'{tree.name(pairs[0][0])}' may be a mask of '{pairs[0][1]}'. If such pictures "
                "are masks, pass --read masks=skip. If they are a class, pass --read masks=keep."
            )
        yield from (file for file, _ in members if (it := look(file)) and it.is_flat)


def _by_relation(files: list[str]) -> dict[tuple[str, str], list[tuple[str, list[str]]]]:
    """The files whose names relate to others', each with those. A group has one suffix, and one
    addition to the name or else one folder."""
    namesakes, in_folder = Counter(map(_stem, files)), Counter(map(posixpath.dirname, files))
    related, groups = defaultdict[str, list[str]](list), defaultdict(list)
    for file in files:
        stem, folder, suffix = _stem(file), posixpath.dirname(file), posixpath.splitext(file)[1]
        if shorter := {name: added for name, added in _cuts(stem) if name in namesakes}:
            name = max(shorter, key=len)
            groups[re.sub(r"\d", "", shorter[name]), suffix].append((file, related[name]))
        elif in_folder[folder] <= _MOST_PARTNERS and says_annotations(stem):
            groups[stem, suffix].append((file, related[f"{folder}/"]))
        elif namesakes[stem] > 1:
            groups[f"{folder}/", suffix].append((file, related[stem]))
    for file in files:
        for key in related.keys() & {_stem(file), f"{posixpath.dirname(file)}/"}:
            related[key].append(file)
    return groups


def _cuts(stem: str) -> Iterator[tuple[str, str]]:
    """Into a shorter name, and words that were added before or after it."""
    for cut in (found.start() for found in _BETWEEN_WORDS.finditer(stem)):
        for name, added in (stem[:cut], stem[cut:]), (stem[cut:], stem[:cut]):
            if any(map(str.isalpha, added)):
                yield name, added


def _stem(file: str) -> str:
    return file.rpartition("/")[2].rsplit(".", 1)[0]


def _nearness(one: str, other: str) -> int:
    """Whether they lie in one folder, in folders of one name, or one just below the other."""
    outer, inner = sorted(map(posixpath.dirname, (one, other)), key=len)
    is_within = outer in (inner, posixpath.dirname(inner))
    return is_within + (posixpath.basename(outer) == posixpath.basename(inner))


def _look(tree: Tree, file: str) -> _Look | None:
    try:
        image = Image.open(
            io.BytesIO(tree.read(file)), formats=("JPEG", "PNG", "BMP", "TIFF", "GIF", "WEBP")
        )
        size, is_jpeg = image.size, image.format == "JPEG"
        values = np.asarray(
            image.convert("I").resize(np.minimum(size, 256).tolist(), Image.Resampling.NEAREST)
        )
    except Exception:  # the first reading will say what is wrong with it
        return None
    counts, contrast = np.unique(values, return_counts=True)[1], np.ptp(values)
    is_flat = np.sort(counts)[-16:].sum() >= _IN_FEW_VALUES * values.size
    is_flat &= np.sum(values[:, 1:] == values[:, :-1]) >= _LIKE_THE_NEXT * values[:, 1:].size
    return _Look(
        size,
        is_flat and not (is_jpeg and values.any() and contrast < _LEAST_CONTRAST_IN_JPEG),
        not contrast,
    )
