"""Find a model or a data set: a local folder as it is, else a Hugging Face repository.

A model's name may pin a commit, as `owner/name@commit`. A model that is in the cache loads with no
request, since behind a firewall even asking is slow or forbidden.
"""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

from rich.filesize import decimal

from tppr.core.errors import TpprError, first_line

logger = logging.getLogger(__name__)

Kind = Literal["model", "dataset"]

COMMIT = "[0-9a-f]{40}"
_BYTES_WORTH_TELLING = 10**6
_USUAL_FILES = [
    *("preprocessor_config.json", "modules.json", "1_Pooling/config.json", "tokenizer.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "vocab.txt", "model.safetensors"),
]
_REPOSITORY_NAME = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?:@({COMMIT}))?")


def is_repository_name(name: str) -> bool:
    return _REPOSITORY_NAME.fullmatch(name) is not None and not Path(name).exists()


def split_revision(name: str) -> tuple[str, str | None]:
    match = _REPOSITORY_NAME.fullmatch(name)
    return (match[1], match[2]) if match and is_repository_name(name) else (name, None)


def at_revision(name: str, revision: str | None) -> str:
    """A folder, or a name that has its own pin, stays as it is."""
    can_pin = is_repository_name(name) and split_revision(name)[1] is None
    return f"{name}@{revision}" if revision and can_pin else name


def revision_of(name: str) -> str | None:
    """The commit that the model `name` has been loaded from. None for a folder."""
    if not is_repository_name(name):
        return None
    folder = _cached(name, ["config.json"])
    return folder.name if folder else None


def locate(name: str, patterns: list[str]) -> Path:
    """Return the folder that holds the model `name`, downloading the files that match."""
    if Path(name).is_dir():
        return Path(name)
    if not is_repository_name(name):
        raise TpprError(f"The model '{name}' is neither a folder nor a hub name (owner/name).")
    if not (folder := _cached(name, patterns)):
        return _download(name, patterns, "model")
    # Another program may have cached only some files. A pin says that tppr has used this copy.
    lacks_a_file = any("*" not in file and not (folder / file).exists() for file in patterns)
    # If the client kept the commit's list of files, it has found the copy whole by that.
    is_listed = (folder.parents[1] / "trees" / f"{folder.name}.json").exists()
    if lacks_a_file and not is_listed and split_revision(name)[1] is None:
        with suppress(TpprError):
            return _download(name, patterns, "model")
    return folder


def locate_data_set(name: str, patterns: list[str], download: bool) -> Path:
    """As it is on the hub today, or without `download` as it is in the cache."""
    if download:
        return _download(name, patterns, "dataset")
    if folder := _cached(name, patterns, "dataset"):
        return folder
    raise TpprError(
        f"The data source '{name}' does not exist. If it is a data set on the hub, fetch it "
        f"first: hf download {name} --repo-type dataset"
    )


def find_revision(name: str, patterns: list[str], is_wanted: Callable[[Path], bool]) -> str | None:
    """The commit of a wanted copy of the model: one in the cache, or else the hub's `name`."""
    from huggingface_hub import constants, file_download

    repository = split_revision(name)[0]
    folder = file_download.repo_folder_name(repo_id=repository, repo_type="model")
    for snapshot in sorted(Path(constants.HF_HUB_CACHE, folder).glob("snapshots/*")):
        if _cached(at_revision(repository, snapshot.name), patterns) and is_wanted(snapshot):
            return snapshot.name
    fetched = _download(name, patterns, "model")
    return fetched.name if is_wanted(fetched) else None


def _cached(name: str, patterns: list[str], kind: Kind = "model") -> Path | None:
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    repository, revision = split_revision(name)
    wanted: dict[str, Any] = {"repo_type": kind, "revision": revision, "allow_patterns": patterns}
    with suppress(OSError, ValueError):  # not there, or not whole
        folder = Path(snapshot_download(repository, local_files_only=True, **wanted))
        # The client cannot always tell that a download was cut off; the weights come last.
        needed = (p for p in patterns if p == "config.json" or p.endswith(".safetensors"))
        if all(any(file.exists() for file in folder.rglob(pattern)) for pattern in needed):
            return folder
    return None


def _download(name: str, patterns: list[str], kind: Kind) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    constants.HF_HUB_DISABLE_TELEMETRY = True  # it read the environment on import
    repository, revision = split_revision(name)
    wanted: dict[str, Any] = {"repo_type": kind, "revision": revision, "allow_patterns": patterns}
    try:
        with disable_progress_bars():
            files = snapshot_download(repository, dry_run=True, **wanted)
        size = sum(file.file_size for file in files if file.will_download)
        if size >= _BYTES_WORTH_TELLING:
            logger.info("Downloading '%s', %s. It is kept for later.", repository, decimal(size))
        return Path(snapshot_download(repository, **wanted))
    except Exception as error:  # the hub client passes on its HTTP library's own exceptions
        if kind == "model" and (folder := _by_names(repository, revision, patterns)):
            return folder
        noun = "model" if kind == "model" else "data set"
        raise TpprError(
            f"'{name}' is not a local path, and no {noun} of that name could be downloaded from "
            f"huggingface.co ({first_line(error)}). Check the name and the connection, or give "
            "a local folder. docs/offline.md shows how to carry one here."
        ) from error


def _by_names(repository: str, revision: str | None, patterns: list[str]) -> Path | None:
    """A mirror may serve files, but no list of them. The usual names are then asked for."""
    from huggingface_hub import errors, hf_hub_download

    with suppress(Exception):  # the caller has the first fault to tell of
        folder = Path(hf_hub_download(repository, "config.json", revision=revision)).parent
        for file in (f for f in _USUAL_FILES if any(fnmatch(f, pattern) for pattern in patterns)):
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(repository, file, revision=folder.name)
        return _cached(f"{repository}@{folder.name}", patterns)
    return None
