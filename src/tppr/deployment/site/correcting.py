"""`site forget` and `site relabel`: queue corrections for the federation's next lesson."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from tppr.config.lessons import lesson_config
from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.data.names import ClassIndex
from tppr.data.read_options import Read
from tppr.data.sites import SiteSource
from tppr.data.sources import list_every_image
from tppr.data.streams import ImageStream, KeptPictures, pixels_of, read_stream, views_in
from tppr.deployment.protocol.messages import Standing
from tppr.deployment.site.corrections import Features, Queue
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.options import last_options
from tppr.deployment.site.rules import SiteRules
from tppr.deployment.site.store import ELSEWHERE, FORGOTTEN, SiteStore
from tppr.federated.cells import UNKNOWN
from tppr.federated.new_images import read_sites
from tppr.methods.ingredients.summing import StatisticsModel, hashes_of
from tppr.model.assembly import Federation
from tppr.model.lessons.cell_sums import recorded_digests
from tppr.model.lessons.ledger import check_is_correctable
from tppr.model.lessons.taking_out import check_features, recorded_among, warn_of_untaught
from tppr.nn.encoders.files import name_for
from tppr.statistics.sums import on_grid
from tppr.storage.files import exclusive
from tppr.storage.model_folder import find_card

logger = logging.getLogger(__name__)


class Corrector:
    """Both commands return how many images they have queued."""

    def __init__(self, folder: SiteFolder, inexact: bool, listener: Listener | None) -> None:
        if (card := find_card(folder.model)) is None:
            raise TpprError("This site has no model yet. Until then, change the files themselves.")
        check_is_correctable(card, "take images out", by_image=True, here=False)
        if folder.withdraws:
            raise TpprError("This site withdraws, which takes out all of its images.")
        self._folder, self._card, self._inexact, self._listener = folder, card, inexact, listener
        joined = last_options(folder)
        self._config, _ = lesson_config(card, {"device": joined.device if joined else "auto"})
        self._store, standing = SiteStore(folder.path / "lessons"), Standing.of(card)
        self._held, self._queue = self._store.held(standing), Queue(self._store)
        self._waiting = self._queue.waiting(standing).digests

    def forget(self, sources: Sequence[str]) -> int:
        setup, store = self._config.general, self._store
        with exclusive(store.folder, known_as=self._folder.path), ExitStack() as resources:
            listed = [(name, list_every_image(name, resources)) for name in sources]
            reading = setup.framing, KeptPictures(), self._listener
            streams = [read_stream(name, entries, *reading) for name, entries in listed]
            digests, barred = torch.cat([s.digests for s in streams]), store.enrolled([FORGOTTEN])
            self._check_can_come_out(digests)
            # Barred first: a lesson that is beginning then either stops, or is among the enrolled.
            store.enrol(FORGOTTEN, torch.cat([barred, digests]).unique())
            try:
                begun = store.enrolled()
                begun = begun[~torch.isin(begun, barred)]
                known = torch.cat([begun, self._held.digests, self._waiting])
                streams = recorded_among(streams, known, "are not in the model, and never will be")
                return self._add(streams, [None] * sum(map(len, streams)))
            except BaseException:
                store.enrol(FORGOTTEN, barred)
                raise

    def relabel(self, source: str, read: Read) -> int:
        """A forgotten image comes back."""
        card, store = self._card, self._store
        with exclusive(store.folder, known_as=self._folder.path), ExitStack() as resources:
            sources, setup = [SiteSource(source, self._folder.request.name)], self._config.general
            (site,) = read_sites(sources, [], setup, resources, self._listener, read)
            stream, index = site.stream, ClassIndex(card.class_names, aliases=card.aliases)
            given = torch.tensor(index.labels(site.class_names, len(index.names)))[stream.labels]
            self._check_can_come_out(stream.digests)
            known = torch.cat([store.enrolled(), store.enrolled([FORGOTTEN])])
            warn_of_untaught([stream], known, "were never taught, and change nothing")
            moves = self._held.labels_of(stream.digests) != given
            moves |= torch.isin(stream.digests, self._waiting)
            stream = stream[moves & torch.isin(stream.digests, known)]
            names = [site.class_names[label] for label in stream.labels.tolist()]
            shared = SiteRules.read(self._folder.rules).shared(names)
            if withheld := {name for name, ok in zip(names, shared, strict=True) if not ok}:
                raise TpprError(f"The rule 'classes' withholds: {name_some(sorted(withheld))}")
            return self._add([stream], names)

    def _check_can_come_out(self, digests: Tensor) -> None:
        known = torch.cat([self._held.digests, self._store.enrolled([FORGOTTEN])])
        is_taught = torch.isin(digests, self._store.enrolled([*self._card.jobs, ELSEWHERE]))
        if lasting := int((is_taught & ~torch.isin(digests, known)).sum()):
            raise TpprError(
                f"This site has no record of the labels of {lasting} of these images: they were "
                "withdrawn, or taught before tppr 0.3 or on the operator's machine. Nothing is "
                "queued. To take out all that this site gave, see: tppr site withdraw"
            )

    def _add(self, streams: list[ImageStream], classes: Sequence[str | None]) -> int:
        if not classes:
            return 0
        pinned = name_for(self._card.backbone, self._config.general.backbone)
        model = Federation(self._config, serves=False, pinned=pinned).statistics_model
        assert model is not None
        model.encoder.check_is_that_of(self._card)
        meter = Meter(sum(map(views_in, streams)), self._listener, activity="Passing the images")
        digests = torch.cat(list(map(recorded_digests, streams)))
        with self._queue.new_entry() as entry:
            with model.encoder.register_forward_hook(meter.count_passes):
                features = torch.cat([f for s in streams for f in self._read(model, s, entry)])
            is_held = self._held.labels_of(digests) != UNKNOWN
            taught = self._held.of(digests[is_held])
            check_features(hashes_of(features[is_held]), taught, self._inexact)
            images = Features(digests, on_grid(features).float())
            self._queue.add(entry, self._card.jobs[0], images, list(classes))
        return len(classes)

    def _read(self, model: StatisticsModel, stream: ImageStream, entry: str) -> Iterator[Tensor]:
        """The features. Any image may enter or leave a good class, so its patches are kept too."""
        if not model.purpose.good:
            yield from (model.read(views)[0] for views in pixels_of(stream))
            return
        for row, digest in enumerate(recorded_digests(stream).tolist()):
            features, patches = model.read(stream[row : row + 1].images, torch.tensor([True]))
            assert patches is not None
            self._queue.keep_patches(entry, digest, patches)
            yield features
