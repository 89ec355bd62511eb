"""Keep the model's verdict on every image of the collection, a little at a time."""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from tppr.apps.studio.collection import Collection, Encoded, Item
from tppr.core.progress import Listener
from tppr.data.catalogue import Entry
from tppr.data.images import Skipped, digest_of
from tppr.data.trees import read_file
from tppr.model.inference.assessing import Assessment
from tppr.model.inference.predictor import Predictor
from tppr.model.inference.second_opinion import with_second_opinions
from tppr.model.inference.verdicts import Verdicts
from tppr.storage.model_folder import ModelCard

_VIEWS_AT_ONCE = 32


def version_of(card: ModelCard) -> str:
    return hashlib.sha256(card.to_json()).hexdigest()[:16]


class Judge:
    """For one version of the model. Features outlast it, unless it reads images in another way."""

    def __init__(self, collection: Collection, predictor: Predictor) -> None:
        self._collection, self.predictor = collection, predictor
        self._verdicts = Verdicts(predictor.folder, predictor.card)
        self._encoding, self._version = predictor.encoding, version_of(predictor.card)

    def catch_up(self, listener: Listener) -> bool:
        """Returns whether there was anything to do."""
        collection, predictor = self._collection, self.predictor
        if ids := collection.unencoded(self._encoding):
            at_once = max(1, _VIEWS_AT_ONCE // (1 + predictor.card.preprocessing.tiles**2))
            self._encode(collection.items(ids[:at_once]))
        elif collection.unjudged(self._version):
            encoded = collection.features()
            values = torch.from_numpy(np.stack([np.frombuffer(e.value, "<f4") for e in encoded]))
            plain = predictor.assess_again(values, [image.strangeness for image in encoded])
            digests = torch.tensor([image.digest for image in encoded])
            self._keep(
                encoded, with_second_opinions(predictor, plain, digests, listener), self._version
            )
        else:
            return False
        return True

    def _encode(self, items: list[Item]) -> None:
        """Their first verdicts side with the labels that they were taught under."""
        paths = map(self._collection.file_of, items)
        entries = [
            Entry(i.name, 0, partial(read_file, p), i.id) for i, p in zip(items, paths, strict=True)
        ]
        encoded, assessments = [], []
        for entry, picture, found in self.predictor.score(entries, list[Skipped](), None):
            value = (
                (found.logits if found.features is None else found.features).numpy().astype("<f4")
            )
            encoded.append(
                Encoded(entry.key, digest_of(picture.pixels), found.strangeness, value.tobytes())
            )
            assessments.append(found)
        # Their files were readable when they came, so something else has deleted them.
        self._collection.remove({item.id for item in items} - {image.id for image in encoded})
        self._collection.keep_features(self._encoding, encoded)
        self._keep(encoded, assessments, "")

    def _keep(self, encoded: Sequence[Encoded], found: Sequence[Assessment], by: str) -> None:
        items, verdicts, judged = self._collection.items(e.id for e in encoded), self._verdicts, []
        by_id = {image.id: (image.digest, each) for image, each in zip(encoded, found, strict=True)}
        for item in items:
            digest, assessed = by_id[item.id]
            taught = verdicts.was_taught(digest)
            label = verdicts.labels(digest, item.label) if taught else verdicts.as_known(item.label)
            verdict = verdicts.of(assessed, label)._asdict() | {"taught": taught}
            edit = verdicts.as_known(item.edit)
            judged.append(
                (item, item._replace(label=label, edit=edit, verdict=verdict, judged_by=by))
            )
        self._collection.keep_verdicts(judged)
