"""Find a model or a data set: a local folder as it is, else a Hugging Face repository."""

import re
from pathlib import Path
from typing import Literal

from tppr.errors import TpprError, first_line

_REPOSITORY_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_repository_name(name: str) -> bool:
    return _REPOSITORY_NAME.fullmatch(name) is not None and not Path(name).exists()


def locate(name: str, patterns: list[str], kind: Literal["model", "dataset"] = "model") -> Path:
    """Return the folder that holds `name`, downloading the files that match `patterns`."""
    if Path(name).is_dir():
        return Path(name)
    noun = "model" if kind == "model" else "data set"
    if not is_repository_name(name):
        raise TpprError(f"The {noun} '{name}' is neither a folder nor a hub name (owner/name).")

    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    try:
        return Path(snapshot_download(name, repo_type=kind, allow_patterns=patterns))
    except Exception as error:  # the hub client passes on its HTTP library's own exceptions
        raise TpprError(
            f"'{name}' is not a local path, and no {noun} of that name could be downloaded from "
            f"huggingface.co ({first_line(error)}). Check the name and the connection, or give "
            "a local folder."
        ) from error
