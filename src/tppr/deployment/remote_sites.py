"""A lesson's sites on other hosts, and the transport that reaches them."""

from collections.abc import Callable
from typing import Any

import torch

from tppr.data.names import ClassIndex
from tppr.deployment.masks import Masking
from tppr.deployment.messages import Calibrate, Census, Count, Offer, Round, pack, type_name
from tppr.deployment.panel import Absences, Panel
from tppr.federation.averaging import Update
from tppr.federation.roles import Task
from tppr.federation.transport import Transport
from tppr.models.calibration import CalibrationSums
from tppr.models.classifier import Classifier
from tppr.records import Record, Total, prefixed
from tppr.workflows.assembly import Federation
from tppr.workflows.lesson import Portion
from tppr.workflows.teaching import Course

MOST_IMAGES = 10**9


class BeginAgain(Exception):
    """The lesson cannot go on without these sites, but may begin again without them."""

    def __init__(self, step: str, absences: Absences) -> None:
        self.step, self.absences = step, absences


class RemoteSites:
    def __init__(self, course: Course, panel: Panel, offers: dict[str, Offer]) -> None:
        self.panel, self._offers = panel, offers
        classes = ClassIndex(course.known)
        self._labels = {site: set(map(classes.add, own.classes)) for site, own in offers.items()}
        self.task = course.task(classes.names, set().union(*self._labels.values()))
        fingerprints = [offer.fingerprint for offer in offers.values()]
        self.job = course.job(self.task, fingerprints, list(map(panel.roster.numbers.get, offers)))
        self.lesson: dict[str, Any] = {"job": self.job, "task": self.task, "offers": fingerprints}
        # Each site keeps its own: a digest lets anyone who has an image check that it was taught.
        self.digests: list[int] = []
        self.sizes: dict[str | None, dict[Portion, int]] = {}
        """By site, or under masks for None: all of them together."""
        census = self._count()
        self.images = {label: int(census.counts[label]) for label in self.task.current}
        self.held = int(census.held)

    def _count(self) -> Census:
        def check(site: str | None, census: Any) -> str | None:
            if fault := census.fault(MOST_IMAGES):
                return fault
            offered = self._labels[site] if site else set(self.task.current)
            if set(census.counts.nonzero()[:, 0].tolist()) != offered:
                return "its counts are not of the classes that it named"
            images, held = int(census.counts.sum()), int(census.held)
            self.sizes[site] = {"all": images, "kept": images - held, "held": held}
            return None if held < images else "it holds out all of its images"

        total, absences = self.panel.add_up(
            "Counting",
            self._offers,
            lambda _, masking: pack(Count(**self.lesson, masking=masking)),
            Census(torch.zeros(self.task.classes), torch.zeros(())),
            check,
            self.panel.spare,
        )
        if absences:
            raise BeginAgain("Counting", absences)
        assert isinstance(total, Census)
        return total

    def add_up(
        self,
        step: str,
        portion: Portion,
        order: Callable[[str, Masking | None], bytes],
        blank: Record,
        spare: int,
    ) -> tuple[Record, Absences]:
        """Over the sites with images in the portion. Under masks the others send zeros."""
        sites = [own for own in self._offers if self.panel.rules.masked or self.sizes[own][portion]]
        return self.panel.add_up(
            step, sites, order, blank, lambda site, own: own.fault(self.sizes[site][portion]), spare
        )

    def transport(
        self, federation: Federation, task: Task, portion: Portion, blank: Callable[[int], Record]
    ) -> Transport:
        federation.memories.clear()  # of sites that were played in one process, not of these
        return _RemoteTransport(self, federation, task, portion, blank)

    def calibrate(self, classifier: Classifier, sums: CalibrationSums) -> CalibrationSums:
        def order(site: str, masking: Masking | None) -> bytes:
            return pack(Calibrate(**self.lesson, masking=masking), classifier.to_tensors())

        blank, total = CalibrationSums.empty(), Total()
        total.add(sums)
        total.add(self.add_up("Calibrating", "held", order, blank, self.panel.spare)[0])
        return CalibrationSums.from_tensors(total.result().to_tensors())


class _RemoteTransport:
    def __init__(
        self,
        sites: RemoteSites,
        federation: Federation,
        task: Task,
        portion: Portion,
        blank: Callable[[int], Record],
    ) -> None:
        self._sites, self._portion, self._blank = sites, portion, blank
        self._rounds = federation.server.rounds(task)
        self._lesson: dict[str, Any] = sites.lesson | {"task": task}
        self._settings = federation.config.as_table()
        self._briefed: set[str] = set()

    def exchange(self, briefing: Record, round_index: int, request: Record) -> Record:
        asked = set()

        def order(site: str, masking: Masking | None) -> bytes:
            header = Round(
                **self._lesson,
                settings=self._settings,
                masking=masking,
                portion=self._portion,
                index=round_index,
                request_type=type_name(type(request)),
            )
            tensors = prefixed("request", request.to_tensors())
            if site not in self._briefed:
                header.briefing_type = type_name(type(briefing))
                tensors |= prefixed("briefing", briefing.to_tensors())
            asked.add(site)
            return pack(header, tensors)

        blank, held = self._blank(round_index), self._portion == "held"
        step = "Adding the held-out images" if held else f"Round {round_index + 1}/{self._rounds}"
        # An average is whole over any sites. Statistics must be of the same images each time, and
        # a site that misses the first round might never give anything for its classes.
        first = round_index == 0 and not held
        averaged = isinstance(blank, Update)
        # Beginning again costs little at first. Later, a site is worth the whole time-out.
        spare = self._sites.panel.spare if first or averaged else 0
        total, absences = self._sites.add_up(step, self._portion, order, blank, spare)
        if absences and (first or not averaged):
            raise BeginAgain(step, absences)
        self._briefed |= asked - absences.keys()
        return total
