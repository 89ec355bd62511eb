"""What the name of a folder, a file or a cell says about the images under it."""

import re
import unicodedata
from functools import lru_cache
from typing import Literal, NamedTuple

from tppr.data.names import name_key

Role = Literal["train", "test", "validation", "unlabelled"]

TRAINING = ""
"""Stands for the training split where splits go by their names."""

_IMAGES = r"(?:jpe?g|png|all|raw)?(?:images?|imgs?|photos?|pictures?|pics|data(?:set)?)"
_FILLER = rf"{_IMAGES}|sets?|splits?|files|folder|samples|labels?|list|final|public|private|yet"
_NOT = "un|no[nt]?|without|needs?|to(?:be)?|ohne|nicht|sin|sans|sem|senza"
_SORTED = "label|class(?:if|[ée]|$)|sort|categor|annot|tag|assign|review|[eé]ti[qck]|klass"
_PREDICT = "(?:to)?pred(?:ict(?:ions?)?)?|inference"
# A name with words of two roles has the earlier one: train_val is for training.
_ROLES: dict[Role, str] = {
    "unlabelled": rf"(?:{_NOT})(?:{_SORTED})\w*|{_PREDICT}|[未无][标分]\w+",
    "train": "train(?:ing|val)?|entra[iî]nement|entrenamiento|treino|训练集?",
    "test": "test(?:ing|e)?|h[oe]ldout|prueba|测试集?",
    "validation": "val(?:id(?:ation|ate|ierung)?)?|dev(?:el(?:opment)?)?|eval(?:uation)?|验证集?",
}
_ANNOTATIONS = r"annotations?|annots?|labels?|masks?|seg(?:mentations?)?|groundtruths?|gt"
_LEFTOVERS = r"thumbs|thumbnails?|previews|recyclebin|recycler|papierkorb|corbeille|lostfound"
# These are fair names for classes, unless a sign marks them as the system's.
_MARKED_LEFTOVERS = r"[#@$~_].*(?:recycl|trash|thumb|snapshot|cache|delet|backup|te?mp).*"


class SplitName(NamedTuple):
    role: Role
    other_words: tuple[str, ...]
    """None in `Training Set`. With some, it may be no split: `seg_train`, but `freight train`."""

    @property
    def held_out(self) -> bool:
        return self.role in ("test", "validation")


@lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName | None:
    roles, others = set(), []
    for word in _words(name):
        if role := next((r for r, stems in _ROLES.items() if _is_word(stems, word)), None):
            roles.add(role)
        elif not re.fullmatch(_FILLER, word):
            others.append(word)
    if not roles or {"train", "test"} <= roles:
        return None
    return SplitName(next(role for role in _ROLES if role in roles), tuple(others))


def plain_split(name: str) -> SplitName | None:
    """The split, if `name` says nothing else."""
    split = split_name(name)
    return split if split and not split.other_words else None


def says_images(name: str) -> bool:
    return re.fullmatch(_IMAGES, "".join(_words(name))) is not None


def says_annotations(name: str) -> bool:
    return re.fullmatch(_ANNOTATIONS, "".join(_words(name))) is not None


def says_leftovers(name: str) -> bool:
    is_plain = re.fullmatch(_LEFTOVERS, "".join(_words(name)))
    return bool(is_plain or re.fullmatch(_MARKED_LEFTOVERS, name, re.IGNORECASE))


def same_split(one: str, other: str) -> bool:
    return name_key(one) == name_key(other)


def split_above(file: str) -> str:
    """The innermost of a file's folders that is plainly a split, if one is."""
    return next(filter(plain_split, reversed(file.split("/")[:-1])), "")


def _is_word(stems: str, word: str) -> bool:
    return re.fullmatch(f"(?:{stems})(?:{_FILLER})?", word) is not None


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).casefold()
    joined = re.sub(
        rf"(?<![^\W_])(h[oe]ld|{_NOT})[\s_-](?:be[\s_-]|yet[\s_-])?(?=out|predict|{_SORTED})",
        r"\1",
        spaced,
    )
    return re.findall(r"[^\W\d_]+", joined)
