"""A site's answers to the server's orders. Any order may come again, also after a restart."""

import hmac
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from tppr import hub
from tppr.assembly import Federation
from tppr.config import Config, Setup, defaults_behind, resolve, validate
from tppr.data.names import ClassIndex
from tppr.data.sources import open_source
from tppr.data.streams import ImagesChanged, ImageStream
from tppr.deployment.protocol import messages
from tppr.deployment.protocol.messages import (
    MASKED,
    Calibrate,
    ClassCounts,
    Count,
    DataSummary,
    Deliver,
    Header,
    InLesson,
    Order,
    Reply,
    Round,
    Score,
    ScoreCounts,
    Survey,
    Withdraw,
    pack,
    record_type,
    unpack,
)
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.store import SiteStore
from tppr.devices import pick_device
from tppr.encoders.files import pinned_to
from tppr.errors import TpprError
from tppr.federation.new_images import Split, read_new_images, splits
from tppr.federation.roles import Site
from tppr.federation.task import Shard
from tppr.heads.calibration import CalibrationSums
from tppr.heads.classifier import Classifier
from tppr.heads.sums import Sums
from tppr.privacy.masks import Overflow, mask
from tppr.records import Record, Tensors, under
from tppr.settings_files import flatten
from tppr.storage.model_folder import read_card, save_model, settings_of

logger = logging.getLogger(__name__)

Scorer = Callable[[Path, str, str, Mapping[str, Any]], ScoreCounts]
"""Tries a model folder on a source of images, on a device, under the options for reading."""

_ORDERS = TypeAdapter[Order](Order)


@dataclass(frozen=True)
class SiteOptions:
    """What the site decides for itself, whatever the server says."""

    source: str
    held_out: str | None = None
    backbone: str | None = None
    device: str = "auto"
    min_count: int = 1
    read: Mapping[str, Any] = field(default_factory=dict)

    def sources(self) -> list[str]:
        """An emptied folder is no fault: a site may delete what it has taught."""
        path = Path(self.source)
        emptied = path.is_dir() and not any(own.is_file() for own in path.rglob("[!.]*"))
        return [] if emptied else [self.source]

    def check(self) -> None:
        """Now, and not when the operator starts a task."""
        pick_device(validate(Setup, {"device": self.device, "min_count": self.min_count}).device)
        for source in filter(None, [*self.sources(), self.held_out]):
            with open_source(source, maybe_one_class=True, read=self.read):
                pass


class _Problem(Exception):
    """Its argument is a key of `PROBLEMS`. Its cause stays at the site."""


@contextmanager
def _reported_as(problem: str, kind: type[Exception] = TpprError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise _Problem(problem) from error


@dataclass(frozen=True)
class _Material:
    """The site's new images. Their labels are places in the summary's classes."""

    survey: Survey
    federation: Federation
    summary: DataSummary
    stream: ImageStream | None


class SiteWorker:
    def __init__(self, folder: SiteFolder, options: SiteOptions, score: Scorer) -> None:
        self._score_model = score
        self._folder, self._options, self._key = folder, options, folder.mask_key()
        self._store, self._sources = SiteStore(folder.path / "lessons"), ExitStack()
        self._rest()

    def _rest(self) -> None:
        """All of these follow from the store and the images."""
        self._sources.close()
        self._material: _Material | None = None
        self._splits: tuple[str, dict[Split, Shard]] | None = None
        self._site: tuple[str, Site] | None = None

    def handle(self, payload: bytes) -> bytes:
        try:
            return self._obey(payload)
        except Exception as error:  # whatever it is, its text must not reach the server
            known = isinstance(error, _Problem)
            cause = error.__cause__ if known else error
            problem = str(error) if known else "failed"
            detail = cause or messages.PROBLEMS[problem]
            if cause and not isinstance(cause, TpprError | OSError):
                detail = repr(cause)
            logger.warning("Cannot answer the server: %s", detail)
            return pack(Reply(problem=problem))

    def _obey(self, payload: bytes) -> bytes:
        theirs = Header.model_validate_json(payload.partition(b"\n")[0]).version
        if theirs != messages.VERSION:
            raise TpprError(f"It runs tppr {theirs}, and this site {messages.VERSION}.")
        header, tensors = unpack(payload)
        order = _ORDERS.validate_json(header)
        if isinstance(order, Survey):
            self._rest()
            self._store.drop_orders()
            self._store.keep_order("survey", payload)
            return pack(Reply(summary=self._read_images().summary))
        if isinstance(order, Deliver):
            self._keep_model(order, tensors)
            return pack(Reply())
        if isinstance(order, Withdraw):
            with _reported_as("withdrawal"):
                if not self._folder.withdraws:
                    raise TpprError("It asks for all that this site gave, but has no leave to.")
                return pack(Reply(), self._store.given(order.rows, order.row_count).to_tensors())
        with _reported_as("changed", ImagesChanged):
            record = (
                self._score() if isinstance(order, Score) else self._work(order, tensors, payload)
            )
        reply = record.to_tensors()
        if not all(tensor.isfinite().all() for tensor in reply.values()):
            raise _Problem("non-finite")
        if order.masking:
            with _reported_as("overflow", Overflow):
                reply = {MASKED: mask(reply, order.masking, self._key)}
        return pack(Reply(), reply)

    def _config(self, settings: dict[str, Any]) -> Config[Setup]:
        options = self._options
        own = {"device": options.device, "min_count": max(options.min_count, settings["min_count"])}
        own |= {"backbone": options.backbone} if options.backbone else {}
        stated = flatten(settings)  # an order that was kept on disk may be of an older format
        return resolve(Setup, defaults_behind(stated), stated | own, flags={})

    def _assemble(self, settings: dict[str, Any], sha256: str) -> Federation:
        with _reported_as("backbone"):
            config = self._config(settings)
            pinned = pinned_to(config.general.backbone, sha256)
            federation = Federation(config, serves=False, pinned=pinned)
            if federation.backbone.sha256 != sha256:
                name = federation.backbone.name
                raise TpprError(f"The backbone '{name}' has other weights than the server's.")
        return federation

    def _read_images(self) -> _Material:
        if self._material is not None:
            return self._material
        header, tensors = unpack(self._store.order("survey"))
        survey = Survey.model_validate_json(header)
        federation = self._assemble(survey.settings, survey.backbone_sha256)
        taught = self._store.taught(survey.jobs).union(tensors["digests"].tolist())
        with _reported_as("images"):
            withdraws = self._folder.withdraws
            sources = [] if withdraws else self._options.sources()
            new = read_new_images(
                sources,
                ClassIndex(),
                taught,
                federation.config.general,
                self._sources,
                None,
                self._options.read,
            )
        stream = new.sites.get(0)
        content = [new.class_names, new.digests, stream and stream.labels.tolist()]
        key = hmac.digest(self._key.private_bytes_raw(), b"tppr fingerprint", "sha256")
        fingerprint = hmac.digest(key, json.dumps(content).encode(), "sha256").hex()
        with _reported_as("classes", ValidationError):
            summary = DataSummary(
                classes=new.class_names, fingerprint=fingerprint, withdraws=withdraws
            )
        logger.info("Bringing %d new images of %d classes.", len(new.digests), len(summary.classes))
        self._material = _Material(survey, federation, summary, stream)
        return self._material

    def _splits_for(self, order: InLesson) -> dict[Split, Shard]:
        material = self._read_images()
        if material.stream is None or material.summary.fingerprint not in order.summaries:
            raise _Problem("changed")
        if self._splits is None or self._splits[0] != order.job:
            # A lesson begun again without a site has other labels, and so another hold-out.
            stream, federation = material.stream, material.federation
            self._store.enrol(order.job, stream.digests.tolist())
            index = ClassIndex(order.task.class_names, aliases=order.aliases)
            labels = torch.tensor([index.find(name) for name in material.summary.classes])
            stream = replace(stream, labels=labels[stream.labels])
            setup, method = federation.config.general, federation.method
            own = splits(material.survey.number, stream, setup, method, self._folder.path)
            self._splits, self._site = (order.job, own), None
        return self._splits[1]

    def _work(self, order: Count | Round | Calibrate, tensors: Tensors, payload: bytes) -> Record:
        shards = self._splits_for(order)
        federation, held = self._read_images().federation, shards["held_out"].data
        if isinstance(order, Count):
            counts = shards["all"].data.labels.bincount(minlength=order.task.classes)
            return ClassCounts(counts, torch.tensor(len(held)))
        if isinstance(order, Round):
            if order.briefing_type:
                self._store.keep_order(order.split, payload)
            shard = shards[order.split]
            return self._respond(order, tensors, shard) if len(shard.data) else Record()
        classifier = Classifier.from_tensors(tensors).to(federation.backbone.device)
        return federation.calibrated(classifier, held, CalibrationSums.empty())

    def _respond(self, order: Round, tensors: Tensors, shard: Shard) -> Record:
        material = self._read_images()
        backbone = material.federation.backbone
        if self._site is None or self._site[0] != order.split or order.briefing_type:
            header, stored = unpack(self._store.order(order.split))
            kind = record_type(Round.model_validate_json(header).briefing_type or "")
            briefing = kind.from_tensors(under("briefing", stored)).to(backbone.device)
            federation = Federation(self._config(order.settings), backbone, serves=False)
            self._site = order.split, federation.make_site(order.task, briefing)
        request = record_type(order.request_type).from_tensors(under("request", tensors))
        trains = order.split != "held_out"
        stored = self._store.memory(material.survey.jobs, order.job, order.number) if trains else {}
        memory = {name: tensor.to(backbone.device) for name, tensor in stored.items()}
        shard = Shard(shard.site, shard.data.to(backbone.device), memory)
        answer = self._site[1].answers()[order.phase]
        (reply,) = answer(order.index, request.to(backbone.device), [shard])
        if trains and (memory or stored):
            self._store.remember(order.job, order.number, memory)
        if order.settings["method"] == "totals" and isinstance(reply, Sums):
            self._store.keep_given(order.job, reply)
        step = f"Answered round {order.number + 1}" if trains else "Added the held-out part"
        logger.info("%s: %d images.", step, len(shard.data))
        return reply

    def _keep_model(self, order: Deliver, tensors: Tensors) -> None:
        """The card names this host's copy of the backbone, so that `predict` needs no network."""
        card, material = order.card, self._material
        self._rest()
        if material and material.survey.backbone_sha256 == card.backbone.sha256:
            federation = material.federation
        else:
            pinned = {"backbone": hub.at_revision(card.backbone.name, card.backbone.revision)}
            federation = self._assemble(settings_of(card) | pinned, card.backbone.sha256)
        own = federation.backbone.card
        card.backbone.name, card.backbone.revision = own.name, own.revision
        save_model(self._folder.model, card, {part: under(part, tensors) for part in card.sha256})
        self._store.drop_orders()
        logger.info(
            "The model in '%s' knows %d classes.", self._folder.model, len(card.class_names)
        )

    def _score(self) -> ScoreCounts:
        options = self._options
        if options.held_out is None:
            logger.warning("Nothing to evaluate on: this site was started without --held-out.")
            return ScoreCounts.zeros(len(read_card(self._folder.model).class_names))
        with _reported_as("images"):
            return self._score_model(
                self._folder.model, options.held_out, options.device, options.read
            )
