"""A lesson's sites on other hosts, and the transport that reaches them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tppr.core.errors import TpprError
from tppr.core.records import Record, Summable, prefixed
from tppr.deployment.operator.coordinator import Coordinator, Step
from tppr.deployment.operator.summing import MOST_IMAGES, Adding
from tppr.deployment.protocol import messages
from tppr.deployment.protocol.messages import Calibrate, ClassCounts, Count, DataSummary, Sum, pack
from tppr.federated.cells import rows_of
from tppr.federated.history import History
from tppr.federated.new_images import Split
from tppr.federated.phases import IfMissing, Round
from tppr.federated.transport import Transport
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.model.lessons.lesson import Lesson
from tppr.nn.heads.classifier import Classifier
from tppr.privacy.masks import FEWEST_SITES, Masking
from tppr.statistics.calibration import CalibrationSums
from tppr.statistics.contrasts import Contrasts, Contribution
from tppr.statistics.sums import Statistics, counts_fault

logger = logging.getLogger(__name__)


class RemoteSites:
    def __init__(
        self, lesson: Lesson, coordinator: Coordinator, summaries: dict[str, DataSummary]
    ) -> None:
        """`summaries` are also those of sites that have nothing to give."""
        self.coordinator, self._lesson = coordinator, lesson
        self._givers = givers = {site: told for site, told in summaries.items() if told.gives}
        self._sites = [site for site, told in summaries.items() if not told.withdraws]
        self._is_masked = coordinator.rules.masked is not False
        classes = lesson.class_index()
        self._offered = {site: set(map(classes.add, givers[site].classes)) for site in givers}
        self.task = lesson.task(classes.names, set().union(*self._offered.values()))
        losing = {label for summary in givers.values() for label in summary.corrects}
        self.labels = [*self.task.current, *sorted(losing.difference(self.task.current))]
        self.correcting: Sequence[str] = [site for site in givers if givers[site].corrects]
        self.passes = 0
        self.keeps_unlabelled = any(summary.unlabelled for summary in givers.values())
        names = self.task.class_names
        self.classes_by_site = {
            site: [names[label] for label in self._offered.get(site, ())]
            for site in ([] if lesson.privacy else self._sites)
        }
        self.emptied = {
            site: [names[label] for label in summary.empties if label >= 0]
            for site, summary in givers.items()
        }
        fingerprints = [summary.fingerprint for summary in givers.values()]
        self.numbers = [coordinator.roster.numbers[site] for site in givers]
        holds_out = self._enough_hold_out()
        unusual = [] if holds_out else ["nothing held out"]
        self.job = lesson.job(self.task, fingerprints, self.numbers, *unusual)
        self.header: dict[str, Any] = {
            "job": self.job,
            "task": self.task,
            "summaries": fingerprints,
            "aliases": lesson.aliases,
            "holds_out": holds_out,
        }
        # Each site keeps its own: a digest lets anyone who has an image check that it was taught.
        self.taught = History()
        self._sizes: dict[str | None, dict[Split, int]] = {}
        """By site, or under masks for None: all of them together."""
        self.images: dict[int, int] = {}
        self.held = 0
        if len(givers) == 1 and not lesson.privacy:
            logger.warning(
                "Only '%s' gives to this lesson, so the total is its part, which no mask hides.",
                *givers,
            )
        self._teachers = [site for site in givers if self._offered[site]]
        """The others only bring unlabelled images, or corrections."""
        model = lesson.federation.statistics_model
        if self._teachers and (model is None or model.trains):  # statistics have their own counts
            reported = self._count()
            self.images = {label: int(reported.counts[label]) for label in self.task.current}
            self.held = int(reported.held)

    def _enough_hold_out(self) -> bool:
        holders = [site.fewest_sites for site in self._givers.values() if site.holds_out]
        if holders and len(holders) < max(min(FEWEST_SITES, len(self._givers)), *holders):
            logger.warning(
                "Only %d of the sites can hold images out, too few for a masked sum. "
                "All images are taught, and the model is not calibrated or checked in this lesson.",
                len(holders),
            )
            return False
        return True

    def _count(self) -> ClassCounts:
        def check(site: str | None, reported: ClassCounts) -> str | None:
            if fault := reported.fault(MOST_IMAGES):
                return fault
            offered = self._offered[site] if site else set(self.task.current)
            if set(reported.counts.nonzero()[:, 0].tolist()) != offered:
                return "its counts are not of the classes that it named"
            images, held = int(reported.counts.sum()), int(reported.held)
            self._sizes[site] = {"all": images, "train": images - held, "held_out": held}
            return None if held < images else "it holds out all of its images"

        def order(_: str, masking: Masking | None) -> bytes:
            return pack(Count(**self.header, masking=masking))

        blank = ClassCounts(torch.zeros(self.task.classes), torch.zeros(()))
        coordinator, givers = self.coordinator, self._teachers
        return self._total(
            Adding(coordinator, "Counting", givers, order, blank, check, coordinator.spare, True)
        )

    def _total(self, adding: Adding[Summable]) -> Summable:
        if self._is_masked and adding.blank.kept_apart():
            cause = "This method's server needs each site's own reply, so it cannot be masked."
            if self.coordinator.rules.masked:
                raise TpprError(f"{cause} The model is as it was.")
            logger.warning("%s", cause)
            self._is_masked = False
        if not self._is_masked:
            return adding.in_the_open()
        return adding.masked([site for site in self._sites if site not in adding.givers])

    def add_up(
        self,
        step: str,
        split: Split,
        order: Callable[[str, Masking | None], bytes],
        blank: Summable,
        spare: int,
        needs_all: bool,
    ) -> tuple[Summable, set[str]]:
        """Over the sites with images in the split. Also those of them that answered."""

        def size(site: str | None) -> int:
            return (self._sizes.get(site) or self._sizes.get(None) or {}).get(split, MOST_IMAGES)

        def has_images(site: str) -> bool:
            if site in self._sizes:
                return bool(size(site))
            return split != "held_out" or self._givers[site].holds_out

        def check(site: str | None, reply: Record) -> str | None:
            return reply.fault(size(site))

        givers = list(filter(has_images, self._teachers))
        adding = Adding(self.coordinator, step, givers, order, blank, check, spare, needs_all)
        return self._total(adding), set(givers) - adding.absences.keys()

    def statistics(self, model: StatisticsModel, known: Statistics) -> Contribution:
        """All sites pass their images at once, and then take turns at sending."""

        rows = known.classes * model.corrects_for_sites
        header: dict[str, Any] = self.header | {"labels": self.labels, "contrast_rows": rows}

        def order(site: str, masking: Masking | None = None, send: bool = True) -> bytes:
            return pack(Sum(**header, masking=masking, send=send), model.queries)

        def check(site: str | None, given: Contribution) -> str | None:
            if (new := given.statistics).is_noisy:
                return new.fault(MOST_IMAGES)
            counts = known.counts[rows_of(torch.tensor(self.labels).long(), self.task.classes)]
            for label, count, held in zip(self.labels, new.counts, counts, strict=True):
                tellers = [site] if site else self._givers
                if count > 0 and not any(label in self._offered[each] for each in tellers):
                    return "its counts are not of the classes that it named"
                may_lose = any(label in self._givers[each].corrects for each in tellers)
                if count < (-held if may_lose else 0):
                    return "its class counts are not possible"
            return counts_fault(new.counts.abs(), MOST_IMAGES)

        coordinator, givers = self.coordinator, self._givers
        statistics = model.empty(len(self.labels), known.is_noisy)
        blank = Contribution(statistics, Contrasts.empty(rows, known.width))
        adding = Adding(
            coordinator, "Summing", givers, order, blank, check, coordinator.spare, True
        )
        adding.ask(Step("Passing the images", lambda site: order(site, send=False)))
        return self._total(adding)

    def transport(self, split: Split) -> Transport:
        self._lesson.federation.memories.clear()  # of sites played in one process, not of these
        return _RemoteTransport(self, split)

    def calibrate(self, classifier: Classifier) -> CalibrationSums:
        def order(site: str, masking: Masking | None) -> bytes:
            return pack(Calibrate(**self.header, masking=masking), classifier.to_tensors())

        blank, spare = CalibrationSums.empty(), self.coordinator.spare
        return self.add_up("Calibrating", "held_out", order, blank, spare, needs_all=False)[0]


class _RemoteTransport:
    def __init__(self, sites: RemoteSites, split: Split) -> None:
        self._sites, self._split = sites, split
        self._briefed: set[str] = set()

    def exchange(
        self, briefing: Record, round: Round, request: Record, blank_reply: Callable[[], Record]
    ) -> Record:
        def order(site: str, masking: Masking | None) -> bytes:
            header = messages.Round(
                **self._sites.header,
                masking=masking,
                split=self._split,
                phase=round.phase.name,
                index=round.index,
                number=round.number,
                request_type=request.wire_name,
            )
            tensors = prefixed("request", request.to_tensors())
            if site not in self._briefed:
                header.briefing_type = briefing.wire_name
                tensors |= prefixed("briefing", briefing.to_tensors())
            return pack(header, tensors)

        held_out = self._split == "held_out"
        step = "Adding the held-out images" if held_out else str(round)
        # A site that misses a lesson's opening might never give anything for its classes.
        opening = round.number == 0 and not held_out
        may_go_on = round.phase.if_missing is IfMissing.GO_ON
        # Beginning again costs little at first. Later, a site is worth the whole time-out.
        spare = self._sites.coordinator.spare if opening or may_go_on else 0
        total, answered = self._sites.add_up(
            step, self._split, order, blank_reply(), spare, needs_all=opening or not may_go_on
        )
        self._briefed |= answered
        return total
