"""Find a checkpoint in the Hugging Face layout, and name its weights by their hash."""

import hashlib
from pathlib import Path

from tppr import hub
from tppr.errors import TpprError

_FILES = ["config.json", "preprocessor_config.json", "model*.safetensors", "model*.index.json"]


def files_missing(name: str) -> TpprError:
    return TpprError(
        f"The backbone '{name}' needs config.json and model.safetensors. "
        "Pickled weights (.bin, .pth) are never loaded."
    )


def locate_checkpoint(name: str) -> tuple[Path, list[Path]]:
    """The folder of `name`, a hub name or a folder, and the files of its weights."""
    folder = hub.locate(name, _FILES)
    files = sorted(folder.glob("model*.safetensors"))
    if not files or not (folder / "config.json").is_file():
        raise files_missing(name)
    return folder, files


def hash_files(files: list[Path]) -> str:
    """The SHA-256 of the files joined; for one file, what `sha256sum` prints."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
