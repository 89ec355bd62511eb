"""What a site decides for itself, whatever the server says. Other commands read them too."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tppr.config.resolving import Setup, validate
from tppr.core.devices import pick_device
from tppr.data.read_options import read_options
from tppr.data.sources import is_emptied, open_source
from tppr.deployment.protocol.membership import read_document
from tppr.deployment.site.folder import SiteFolder
from tppr.storage.documents import Document
from tppr.storage.files import write_atomically

_FILE = "joined.json"


@dataclass(frozen=True)
class SiteOptions:
    source: str
    held_out: str | None = None
    backbone: str | None = None
    device: str = "auto"
    min_count: int = 1
    read: Mapping[str, Any] = field(default_factory=dict)

    def sources(self) -> list[str]:
        """An emptied folder is no fault: a site may delete what it has taught."""
        return [] if is_emptied(self.source) else [self.source]

    def check(self) -> None:
        """Now, and not when a lesson starts, though only that may forbid several labels."""
        pick_device(validate(Setup, {"device": self.device, "min_count": self.min_count}).device)
        for source in filter(None, [*self.sources(), self.held_out]):
            with open_source(source, maybe_one_class=True, read=read_options(self.read, True)):
                pass

    def keep_in(self, folder: SiteFolder) -> None:
        path = Path(self.source)
        options = replace(self, source=str(path.absolute())) if path.exists() else self
        write_atomically(folder.path / _FILE, _Joined(options=options).to_json())


class _Joined(Document):
    options: SiteOptions


def last_options(folder: SiteFolder) -> SiteOptions | None:
    file = folder.path / _FILE
    return read_document(_Joined, file).options if file.exists() else None
