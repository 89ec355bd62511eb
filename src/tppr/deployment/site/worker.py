"""A site's answers to the server's orders. Any step may be asked again, also after a restart."""

import logging
from contextlib import suppress
from functools import partial
from typing import cast

import torch
from pydantic import TypeAdapter, ValidationError

from tppr.core import hub
from tppr.core.errors import TpprError
from tppr.core.records import Record, Tensors
from tppr.data.streams import ImagesChanged
from tppr.deployment.protocol import messages
from tppr.deployment.protocol.messages import (
    AtWork,
    Deliver,
    InLesson,
    Offer,
    Order,
    Reply,
    Score,
    Sum,
    Survey,
    Unseal,
    Wait,
    Withdraw,
    Zeros,
    pack,
    question_of,
    unpack,
    version_of,
)
from tppr.deployment.protocol.seals import Forged, opened
from tppr.deployment.site import sent_log
from tppr.deployment.site.corrections import Queue
from tppr.deployment.site.errand import Errand
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.lesson_images import assemble, site_config
from tppr.deployment.site.lesson_work import LessonWork
from tppr.deployment.site.options import SiteOptions
from tppr.deployment.site.problems import Problem, reported_as
from tppr.deployment.site.rules import SiteRules
from tppr.deployment.site.scoring import score
from tppr.deployment.site.seen import Seen
from tppr.deployment.site.sent_log import shapes_of
from tppr.deployment.site.store import SiteStore
from tppr.privacy.masks import SEEDS, Masker, Masking, Overflow
from tppr.statistics.contrasts import Contrasts, Contribution
from tppr.storage.model_folder import read_card, save_model, verify, without_previous

logger = logging.getLogger(__name__)

_ORDERS = TypeAdapter[Order](Order)


class SiteWorker:
    def __init__(self, folder: SiteFolder, options: SiteOptions) -> None:
        self._folder, self._options, self._key = folder, options, folder.mask_key()
        self._order_key, self._seen = folder.order_key(), Seen(folder.path / "seen")
        self._store, self._errand = SiteStore(folder.path / "lessons"), Errand[tuple[str, bytes]]()
        self._lesson = LessonWork(folder, options, self._store, self._errand.listen)
        options.keep_in(folder)
        stated = SiteRules.read(folder.rules).lines()
        logger.info("This site's rules: %s", "; ".join(stated) or f"none in '{folder.rules}'")

    def handle(self, payload: bytes) -> bytes:
        try:
            what, reply = self._answer(payload)
            sent_log.note(self._folder.sent_log, what, reply)
        except Exception as error:  # whatever it is, its text must not reach the server
            problem = error.key if isinstance(error, Problem) else "failed"
            is_readable = isinstance(error, Problem | TpprError | OSError)
            logger.warning("Cannot answer the server: %s", error if is_readable else repr(error))
            reply = pack(Reply(problem=problem))
            with suppress(OSError):
                what = f"Refusal: sent only that {messages.PROBLEMS[problem]}"
                sent_log.note(self._folder.sent_log, what, reply)
        return reply

    def stop(self) -> None:
        self._errand.stop()

    def _answer(self, payload: bytes) -> tuple[str, bytes]:
        """A line for the log, and the reply. Nothing is parsed before the signature holds."""
        with reported_as("signature", ValidationError):
            _check_protocol(payload)
        with reported_as("signature", Forged):
            seal, payload = opened(payload, self._order_key, self._folder.request.mask_key)
        self._seen.take_serial(self._order_key, seal.serial)
        _check_protocol(payload)
        header, tensors = unpack(payload)
        with reported_as("settings", ValidationError):
            order = _ORDERS.validate_json(header)
        if not isinstance(order, Wait):
            self._errand.start(partial(self._obey, order, tensors, payload))
        elif not self._errand.is_open:
            raise Problem("restarted")
        if answer := self._errand.result(seal.patience):
            return answer
        has_advanced, fraction = self._errand.progress()
        work = AtWork(
            has_advanced=has_advanced, percent=int(100 * fraction) * self._lesson.is_plain
        )
        return f"Still at work: sent {work.model_dump_json()}", pack(Reply(at_work=work))

    def _obey(self, order: Order, tensors: Tensors, payload: bytes) -> tuple[str, bytes]:
        with reported_as("rules"):
            rules = SiteRules.read(self._folder.rules)
        match order:
            case Survey():
                summary = self._lesson.begin(payload, order, rules).summary
                what = f"Survey for {order.settings['method']}: sent {summary.model_dump_json()}"
                return what, pack(Reply(summary=summary))
            case Offer():
                reply = self._consider(order)
                said = reply.model_dump_json(include={"wants_model", "can_score"})
                return f"Model offered: sent {said}", pack(reply)
            case Deliver():
                self._keep_model(order, tensors, rules)
                return "Model received: sent a receipt", pack(Reply())
            case Withdraw():
                with reported_as("withdrawal"):
                    if not self._folder.withdraws:
                        raise TpprError("It asks for all that this site gave, but has no leave to.")
                    given = self._whole_part(order).to_tensors()
                return f"Withdrawal: sent {shapes_of(given)}; unmasked", pack(Reply(), given)
            case Zeros():
                if self._folder.request.mask_key in order.masking.givers:
                    raise Problem("empty")
                zeros = {"zeros": torch.zeros(order.length, dtype=torch.int64)}
                return self._masked("Nothing to give", zeros, order.masking, order.question)
            case Unseal():
                self._seen.check_is_last(order.masking.nonce)
                seeds = {SEEDS: Masker(order.masking, self._key).open(tensors[SEEDS])}
                return f"Unmasking the total of {order.masking.nonce[:16]}", pack(Reply(), seeds)
        assert not isinstance(order, Wait)
        return self._give(order, tensors, payload, rules)

    def _give(
        self, order: InLesson | Score, tensors: Tensors, payload: bytes, rules: SiteRules
    ) -> tuple[str, bytes]:
        if sends := not isinstance(order, Sum) or order.send:
            rules.check_masking(order.masking, self._folder.request.mask_key)
        with reported_as("changed", ImagesChanged):
            if isinstance(order, Score):
                scored = score(self._folder, self._options, rules, order, self._errand.listen)
                step, record = "Evaluation", cast(Record, scored)
            else:
                step, record = self._lesson.answer(order, tensors, payload, rules)
        if not sends:
            return f"{step}: sent that it is ready", pack(Reply())
        reply = record.addends() if order.masking else record.to_tensors()
        if not all(tensor.isfinite().all() for tensor in reply.values()):
            raise Problem("non-finite")
        if order.masking is None:
            return f"{step}: sent {shapes_of(reply)}; unmasked", pack(Reply(), reply)
        return self._masked(step, reply, order.masking, question_of(payload))

    def _masked(
        self, step: str, reply: Tensors, masking: Masking, question: str
    ) -> tuple[str, bytes]:
        self._seen.take_nonce(masking.nonce)
        with reported_as("overflow", Overflow):
            masked = Masker(masking, self._key).mask(reply, question)
        how = f"masked among {len(masking.keys)} sites, of which {len(masking.givers)} give"
        what = f"{step}: sent {shapes_of(reply)}; {how}, nonce {masking.nonce[:16]}"
        return what, pack(Reply(), masked)

    def _whole_part(self, order: Withdraw) -> Contribution:
        given = self._store.given(order.standing, order.row_count)
        rows, classes = order.row_count * order.with_contrasts, len(order.standing.class_names)
        cells, was_contrasted = self._store.cells(order.standing)
        contrasts = cells.contrasts(classes, rows * was_contrasted)
        return Contribution(given, Contrasts.empty(rows, given.width) + contrasts)

    def _consider(self, offer: Offer) -> Reply:
        Queue(self._store).settle(offer.standing)
        self._store.drop_withdrawn(offer.standing)
        has_it, takes_part = False, not self._folder.withdraws
        with suppress(TpprError):  # a missing or damaged copy is replaced
            verify(self._folder.model, card := read_card(self._folder.model))
            has_it = version_of(card) == offer.model
        if has_it or not takes_part:
            self._lesson.rest()
        can_score = offer.to_score and self._options.held_out is not None
        return Reply(wants_model=takes_part and not has_it, can_score=takes_part and can_score)

    def _keep_model(self, order: Deliver, tensors: Tensors, rules: SiteRules) -> None:
        """The card names this host's copy of the encoder, so that `predict` needs no network."""
        if self._folder.withdraws:
            raise Problem("left")
        card, encoder = order.card, self._lesson.encoder
        self._lesson.rest()
        pinned = {"backbone": hub.at_revision(card.backbone.name, card.backbone.revision)}
        config = site_config(order.settings | pinned, self._options, rules)
        if encoder is None or encoder.sha256 != card.backbone.sha256:
            encoder = assemble(config, card.backbone.sha256).encoder
        card.backbone.name, card.backbone.revision = encoder.card.name, encoder.card.revision
        save_model(self._folder.model, without_previous(card), {"classifier": tensors})
        self._store.drop_orders()
        logger.info("The model in '%s' knows %d classes.", self._folder.model, len(card.labels))


def _check_protocol(payload: bytes) -> None:
    if mismatch := messages.protocol_mismatch(payload):
        raise Problem("protocol", f"The server {mismatch}.")
