"""A site's part in one lesson, from the survey to the last sum."""

import hashlib
import json
import logging
import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tppr.core.progress import Listener, Meter
from tppr.core.records import Record, Tensors, under
from tppr.data.names import ClassIndex
from tppr.data.streams import ImageStream, views_in
from tppr.deployment.protocol.messages import (
    ClassCounts,
    Count,
    InLesson,
    Round,
    Sum,
    Survey,
    question_of,
    record_type,
    unpack,
)
from tppr.deployment.site.corrections import Queue
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.lesson_images import LessonImages
from tppr.deployment.site.options import SiteOptions
from tppr.deployment.site.problems import Problem
from tppr.deployment.site.rules import SiteRules
from tppr.deployment.site.store import ELSEWHERE, FORGOTTEN, SiteStore
from tppr.federated.cells import UNKNOWN, UNLABELLED, Cells
from tppr.federated.history import History
from tppr.federated.new_images import Split, splits
from tppr.federated.roles import Site
from tppr.federated.task import Shard
from tppr.methods.ingredients.summing import StatisticsModel, hashes_of
from tppr.model.lessons.cell_sums import as_unlabelled, recorded_digests, sum_by_cell
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.contrasts import Contrasts, Contribution
from tppr.statistics.sums import Statistics
from tppr.storage.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


class LessonWork:
    def __init__(
        self, folder: SiteFolder, options: SiteOptions, store: SiteStore, listener: Listener
    ) -> None:
        self._listener = listener
        self._folder, self._options, self._store = folder, options, store
        self._sources, self.is_plain = ExitStack(), False
        """Under a budget, the steps of its progress would show the number of images."""
        self.rest()

    def rest(self) -> None:
        """All of these follow from the store, the rules and the images."""
        self._sources.close()
        self._images: LessonImages | None = None
        self._splits: tuple[tuple[str, bool], dict[Split, Shard]] | None = None
        self._site: tuple[str, Site] | None = None
        self._answered: tuple[str, str, Record] | None = None

    @property
    def encoder(self) -> Encoder | None:
        """If one is loaded."""
        return self._images.federation.encoder if self._images else None

    def begin(self, payload: bytes, survey: Survey, rules: SiteRules) -> LessonImages:
        self.rest()
        self._store.drop_orders()
        self._store.keep_order("survey", payload)
        self._store.enrol(ELSEWHERE, unpack(payload)[1]["digests"])
        Queue(self._store).settle(survey.standing)
        return self._read(rules)

    def answer(
        self, order: InLesson, tensors: Tensors, payload: bytes, rules: SiteRules
    ) -> tuple[str, Record]:
        """The step's name for the log, and the reply. A sum that is repeated is not made anew."""
        images, question = self._read(rules), question_of(payload)
        if not images.summary.gives or images.summary.fingerprint not in order.summaries:
            raise Problem("changed")
        if isinstance(order, Round) and order.briefing_type:
            self._store.keep_order(order.split, payload)
        if self._answered is None or self._answered[0] != question:
            stream = images.private.stream if images.private else images.stream
            passes = sum(map(views_in, filter(None, [stream, images.unlabelled])))
            meter = Meter(passes if isinstance(order, Sum) else math.inf, self._listener)
            with images.federation.encoder.register_forward_hook(meter.count_passes):
                self._answered = question, *self._answer(order, tensors, images)
        return self._answered[1:]

    def _answer(
        self, order: InLesson, tensors: Tensors, images: LessonImages
    ) -> tuple[str, Record]:
        lesson, federation = f"Lesson {order.job[:8]}", images.federation
        model = federation.statistics_model
        if terms := images.survey.terms:
            if not (isinstance(order, Sum) and images.private and model):
                raise Problem("unpaid")
            checkpoints = partial(self._checkpoint, images)
            noisy = images.private.reply(model, order.task, order.job, checkpoints)
            self._store.keep_given(order.job, noisy)
            self._store.drop_passes()
            logger.info("Answered with noisy sums.")
            return f"{lesson}, with noise for {terms.budget}", Contribution(noisy)
        if isinstance(order, Sum) != bool(model) and not (model and model.trains):
            raise Problem("settings", "The order is not one of this lesson's method.")
        index = ClassIndex(order.task.class_names, aliases=order.aliases)
        self._enrol(order.job, images)
        if model and isinstance(order, Sum):
            return f"{lesson}, summing", self._summed(order, images, model.under(tensors), index)
        assert images.stream is not None  # it named classes
        labels = torch.tensor(index.labels(images.summary.classes))[images.stream.labels]
        stream = replace(images.stream, labels=labels)
        if isinstance(order, Count):
            counts = stream.labels.bincount(minlength=order.task.classes)
            held = len(self._splits_of(stream, order, images)["held_out"].data)
            named = zip(order.task.class_names, counts.tolist(), strict=True)
            step = f"{lesson}, counting {', '.join(f'{name} ({n})' for name, n in named if n)}"
            return step, ClassCounts(counts, torch.tensor(held))
        split = order.split if isinstance(order, Round) else "held_out"
        # Zeros would pass for a site's part, and let a sum have fewer real ones than it claims.
        if not len((shard := self._splits_of(stream, order, images)[split]).data):
            raise Problem("empty")
        if isinstance(order, Round):
            step = f"{lesson}, round {order.number + 1} ({order.phase}, {split} images)"
            return step, self._respond(order, tensors, shard, images)
        classifier = Classifier.from_tensors(tensors).to(federation.encoder.device)
        return f"{lesson}, calibrating", federation.calibrated(classifier, [shard.data])

    def _read(self, rules: SiteRules) -> LessonImages:
        if self._images is None or self._images.rules != rules:
            self.rest()
            survey = Survey.model_validate_json(unpack(self._store.order("survey"))[0])
            self.is_plain = survey.terms is None
            self._images = LessonImages(
                survey, self._folder, self._options, rules, self._sources, self._listener
            )
        return self._images

    def _enrol(self, job: str, images: LessonImages) -> None:
        """`site forget` first bars an image and then looks for it here, so one sees the other."""
        new = images.stream.digests if images.stream else torch.zeros(0).long()
        unlabelled = images.unlabelled.digests if images.unlabelled else new[:0]
        self._store.enrol(job, torch.cat([new, ~unlabelled, images.corrections.digests]))
        if torch.isin(torch.cat([new, unlabelled]), self._store.enrolled([FORGOTTEN])).any():
            raise Problem("changed", "An image of this lesson was to be forgotten meanwhile.")

    def _checkpoint(
        self, images: LessonImages, *streams: ImageStream, version: str = ""
    ) -> Checkpoint:
        """Named by the work and not by the job, so that it outlasts a change of company."""
        federation, classes = images.federation, images.summary.classes
        work = [federation.encoder.sha256, federation.config.as_table(), len(classes)]
        for stream in streams:
            work += [stream.digests.tolist(), stream.labels.tolist(), bool(images.private)]
        return self._store.checkpoint(
            hashlib.sha256(json.dumps(work).encode()).hexdigest() + version
        )

    def _summed(
        self, order: Sum, images: LessonImages, model: StatisticsModel, index: ClassIndex
    ) -> Contribution:
        """A corrected image leaves its old class, and joins any new one as if it were new."""
        labels = [*order.labels, UNLABELLED]
        row_of, count = {label: row for row, label in enumerate(labels)}, len(labels)

        def rows(labels: Iterable[int]) -> Tensor:
            return torch.tensor([row_of[label] for label in labels], dtype=torch.int64)

        given, added, queued = model.empty(count), History(), images.corrections
        queue, good = Queue(self._store), model.good_labels(index.names)
        good_rows = torch.isin(torch.tensor(labels), good).nonzero()[:, 0]

        def of_queued(which: Tensor, its_rows: Tensor) -> Statistics:
            patches = queue.patches(
                queued.entries, queued.digests[which][torch.isin(its_rows, good_rows)]
            )
            return Statistics.of(queued.features[which], its_rows, count, 1).with_patches(patches)

        streams = [images.stream] if images.stream else []
        streams += [as_unlabelled(images.unlabelled)] if images.unlabelled else []
        if streams:
            here = [torch.zeros_like(stream.labels) for stream in streams]
            label_of = dict(enumerate(index.labels(images.summary.classes)))
            names = [index.names[label] for label in label_of.values()]
            checkpoint = self._checkpoint(images, *streams, version=model.version)
            summed = sum_by_cell(model, streams, here, names, checkpoint)
            label_of[UNLABELLED] = UNLABELLED

            def places(own_labels: Tensor) -> Tensor:
                return rows(map(label_of.__getitem__, own_labels.tolist()))

            given = summed.statistics.spread(places(summed.labels), count)
            added += History(
                torch.cat(list(map(recorded_digests, streams))),
                labels=places(torch.cat([stream.labels for stream in streams])),
                feature_hashes=summed.feature_hashes,
            )
        if names := list(filter(None, queued.classes)):
            stays = torch.tensor(list(map(bool, queued.classes)))
            features, moved = queued.features[stays], rows(index.labels(names))
            given += of_queued(stays, moved)
            added += History(
                queued.digests[stays], labels=moved, feature_hashes=hashes_of(features)
            )
        shares = bool(order.contrast_rows) and images.rules.written.site_offsets
        kept = given if images.summary.unlabelled else given.rows(slice(-1))
        self._store.keep_given(order.job, kept, added, shares, good_rows)
        queue.note_carried(queued, order.job)
        logger.info("Summed the statistics of %d images.", len(added.digests))
        if (leaves := images.old_labels != UNKNOWN).any():
            given -= of_queued(leaves, rows(images.old_labels[leaves].tolist()))

        before = images.cells if images.was_contrasted else Cells()
        after = images.cells.plus(0, torch.tensor(labels), given) if shares else Cells()
        change = after.contrasts_beside(before, order.task.classes, order.contrast_rows)
        blank = Contrasts.empty(order.contrast_rows, model.width)
        return Contribution(given.rows(slice(-1)), blank + change)

    def _splits_of(
        self, stream: ImageStream, order: InLesson, images: LessonImages
    ) -> dict[Split, Shard]:
        # A lesson begun again without a site has other labels, and so another hold-out.
        if self._splits is None or self._splits[0] != (order.job, order.holds_out):
            setup, method = images.federation.config.general, images.federation.method
            holds_out = order.holds_out and method.holds_out
            shards = splits(images.survey.number, stream, setup, self._folder.path, holds_out)
            self._splits, self._site = ((order.job, order.holds_out), shards), None
        return self._splits[1]

    def _respond(
        self, order: Round, tensors: Tensors, shard: Shard, images: LessonImages
    ) -> Record:
        device = images.federation.encoder.device
        if self._site is None or self._site[0] != order.split or order.briefing_type:
            header, stored = unpack(self._store.order(order.split))
            kind = record_type(Round.model_validate_json(header).briefing_type or "")
            briefing = kind.from_tensors(under("briefing", stored)).to(device)
            self._site = order.split, images.federation.make_site(order.task, briefing)
        request = record_type(order.request_type).from_tensors(under("request", tensors))
        trains = order.split != "held_out"
        stored = (
            self._store.memory(images.survey.standing.jobs, order.job, order.number)
            if trains
            else {}
        )
        memory = {name: tensor.to(device) for name, tensor in stored.items()}
        shard = Shard(shard.site, shard.data.to(device), memory)
        (reply,) = self._site[1].answers()[order.phase](order.index, request.to(device), [shard])
        if trains and (memory or stored):
            self._store.remember(order.job, order.number, memory)
        step = f"Answered round {order.number + 1}" if trains else "Added the held-out part"
        logger.info("%s: %d images.", step, len(shard.data))
        return reply
