"""All that the app's routes share: one folder, its model as it is now, and the work on it."""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from tppr.apps.serving import Newest
from tppr.apps.studio.collection import Collection
from tppr.apps.studio.intake import Uploads
from tppr.apps.studio.judge import Judge, version_of
from tppr.apps.studio.worker import Worker
from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.model.inference.loaded import Model
from tppr.model.inference.predictor import Predictor
from tppr.storage.model_folder import ModelCard, find_card

Kind = Literal["model", "site", "federation"]


def kind_of(folder: Path) -> Kind:
    if (folder / "request.json").is_file():
        return "site"
    return "federation" if (folder / "invitation.json").is_file() else "model"


def workspace_of(folder: Path) -> Path:
    """Not in a model's folder, which is meant to be handed on."""
    return folder.with_name(f".{folder.name}.app") if kind_of(folder) == "model" else folder / "app"


class Home:
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.kind, self.work, self.device = (
            folder,
            kind_of(folder),
            workspace_of(folder),
            device,
        )
        self.model = folder if self.kind == "model" else folder / "model"
        self.scratch = self.work / "scratch"
        self.collection, self.uploads = Collection(self.work), Uploads(self.scratch)
        self.worker = Worker(self._catch_up, self.reword)
        self._loading = threading.Lock()
        self._newest: Newest | None = None
        self._judge: Judge | None = None

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """No upload or export outlasts it, nor one that a crash has left."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        try:
            with self.worker:
                yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    @property
    def card(self) -> ModelCard | None:
        return find_card(self.model)

    @property
    def version(self) -> str | None:
        return version_of(card) if (card := self.card) else None

    def check_is_at(self, version: str | None) -> None:
        if version != self.version:
            raise TpprError(
                "The model has changed meanwhile, so nothing was done. Look at it again."
            )

    def newest(self) -> Newest:
        with self._loading:
            if self.card is None:
                self._newest = None
                raise TpprError("There is no model yet.")
            if self._newest is None:
                self._newest = Newest(
                    self.model, lambda last: Predictor(self.model, None, self.device, earlier=last)
                )
            self._newest.refresh()
            return self._newest

    def answering(self) -> Model:
        return self.newest().model

    def reword(self, message: str) -> str:
        """Files go by the names that their owner knows."""
        copies = r"[/\\](scratch[/\\]([0-9a-f]{16}[/\\]?)?|images[/\\][0-9a-f]{16}-)"
        return re.sub(re.escape(str(self.work)) + copies, "", message).replace("''", "This drop")

    def _catch_up(self, listener: Listener) -> bool:
        if (version := self.version) is None or not self.collection.unjudged(version):
            return False
        predictor = self.newest().predictor
        if self._judge is None or self._judge.predictor is not predictor:
            self._judge = Judge(self.collection, predictor)
        return self._judge.catch_up(listener)
