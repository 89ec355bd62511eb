"""What a site brings to a lesson: its images, cut down by its own rules."""

import hmac
import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from tppr.config.resolving import Config, Setup, as_resolved
from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener
from tppr.data.checking import Unfixed
from tppr.data.decoding.windows import FIT, fitted, ranges_in
from tppr.data.names import ClassIndex
from tppr.data.sites import SiteSource
from tppr.data.streams import ImageStream
from tppr.deployment.protocol.messages import DataSummary, Survey
from tppr.deployment.site.corrections import Corrections, Queue
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.options import SiteOptions
from tppr.deployment.site.problems import Problem, reported_as
from tppr.deployment.site.rules import SiteRules
from tppr.deployment.site.store import FORGOTTEN, SiteStore
from tppr.federated.cells import UNLABELLED, Cells
from tppr.federated.new_images import SiteImages, hold_out, new_images, read_sites, without_refiled
from tppr.model.assembly import Federation
from tppr.model.lessons.private_site import PrivateSite, marks_of
from tppr.nn.encoders.files import pinned_to
from tppr.privacy.noise import images_needed, require_extra
from tppr.privacy.spending import Spending
from tppr.privacy.terms import Terms

logger = logging.getLogger(__name__)

# Fewer new ones wait, since the operator may see their sum.
_FEWEST_UNLABELLED = 10


def site_config(
    settings: Mapping[str, Any], options: SiteOptions, rules: SiteRules
) -> Config[Setup]:
    """The operator's settings as they are, but for the three that a site has a say in."""
    least = max(options.min_count, rules.written.fewest_images, settings["min_count"])
    here = {"device": options.device, "min_count": least}
    here |= {"backbone": options.backbone} if options.backbone else {}
    with reported_as("settings"):
        config = as_resolved({**settings, **here})
    rules.check_model(config)
    return config


def assemble(config: Config[Setup], sha256: str, private: bool = False) -> Federation:
    with reported_as("encoder"):
        pinned = pinned_to(config.general.backbone, sha256)
        federation = Federation(config, serves=False, pinned=pinned, private=private)
        if federation.encoder.sha256 != sha256:
            name = federation.encoder.name
            raise TpprError(f"The encoder '{name}' has other weights than the server's.")
    return federation


class LessonImages:
    """Reading them sends nothing, and spends no budget."""

    def __init__(
        self,
        survey: Survey,
        folder: SiteFolder,
        options: SiteOptions,
        rules: SiteRules,
        resources: ExitStack,
        listener: Listener | None = None,
    ) -> None:
        self.survey, self.rules, terms = survey, rules, survey.terms
        self._folder, self._options, self._resources = folder, options, resources
        self._listener = listener
        config = site_config(survey.settings, options, rules)
        rules.check_lesson(config.general.method, terms.budget if terms else None, survey.masked)
        if terms:
            with reported_as("extra"):
                require_extra()
        self.federation = assemble(config, survey.encoder_sha256, private=bool(terms))
        self.stream: ImageStream | None = None
        """The new images of a plain lesson. Their labels are places in the summary's classes."""
        self.unlabelled: ImageStream | None = None
        self.cells, self.was_contrasted = Cells(), False
        """What the model has of this site, before the lesson."""
        self.private: PrivateSite | None = None
        self._store, self.corrections = SiteStore(folder.path / "lessons"), Corrections.none()
        self.old_labels = torch.zeros(0).long()
        """Of the corrected images: `UNKNOWN` where the model lacks one."""
        self._withdraws, spending = folder.withdraws, Spending(folder.path / "budget")
        try:
            self.summary = self._under_budget(terms, spending) if terms else self._plain(spending)
        except Problem as problem:
            if terms or not isinstance(unfixed := problem.__cause__, Unfixed):
                raise
            ranges = {"ranges": ranges_in(fitted(FIT, unfixed.extents))}
            self.summary = DataSummary.model_validate(dict(self._summary([], None)) | ranges)

    def _plain(self, spending: Spending) -> DataSummary:
        setup, method = self.federation.config.general, self.federation.method
        standing, model = self.survey.standing, self.federation.statistics_model
        corrects = model is not None and model.corrects_for_sites
        found = self._read(with_unlabelled=corrects and self.rules.shares_unlabelled)
        with reported_as("record"):
            self.cells, self.was_contrasted = self._store.cells(standing)
        held, index = (
            self._store.held(standing),
            ClassIndex(standing.class_names, aliases=standing.aliases),
        )
        if not self._withdraws:
            self.corrections = Queue(self._store).waiting(standing)
        queued, self.old_labels = self.corrections, held.labels_of(self.corrections.digests)
        remedy = "Run 'tppr site relabel'"
        found = [
            without_refiled(site, held.without(queued.digests), index, remedy) for site in found
        ]
        taught = torch.cat([self._store.taught(standing.jobs), queued.digests])
        found = [_without_spent(site, spending) for site in found]
        self.stream, names = self._new(found, taught.tolist(), setup.min_count)
        self.unlabelled = self._new_unlabelled(found, taught, setup.min_count)
        digests = self.stream.digests.tolist() if self.stream else []
        logger.info("Bringing %d new images of %d classes.", len(digests), len(names))
        content = [names, digests, self.stream and self.stream.labels.tolist()]
        if self.unlabelled:
            logger.info("Bringing %d unlabelled images.", len(self.unlabelled))
            content.append(self.unlabelled.digests.tolist())
        if queued.entries:
            logger.info("Bringing the corrections of %d images.", len(queued.digests))
            content.append([queued.entries, self.old_labels.tolist()])
        summary = self._summary(
            list(dict.fromkeys([*names, *filter(None, queued.classes)])), content
        )
        labels, leaving = self.old_labels[self.old_labels > UNLABELLED].unique(return_counts=True)
        summary.corrects = labels.tolist()
        held_here = dict(zip(self.cells.labels.tolist(), self.cells.counts.tolist(), strict=True))
        losses = zip(summary.corrects, leaving.tolist(), strict=True)
        summary.empties = [label for label, count in losses if count == held_here.get(label)]
        summary.unlabelled = bool(self.unlabelled) or UNLABELLED in self.old_labels
        if self.survey.masked and self.stream and method.holds_out:
            _, kept = hold_out(self.stream.labels, setup.min_count, setup.seed, self.survey.number)
            summary.holds_out = kept < len(self.stream)
            summary.fewest_sites = self.rules.fewest_sites
        return summary

    def _under_budget(self, terms: Terms, spending: Spending) -> DataSummary:
        """The summary repeats what the server said: it tells nothing of the images."""
        if self._withdraws or not terms.classes:
            return self._summary([], None)
        source, rules, jobs = self._options.source, self.rules, self.survey.standing.jobs
        with reported_as("budget"):
            self.private = site = PrivateSite(
                source, terms, self.federation, spending, jobs, rules.groups, rules.written.classes
            )
            site.choose(*self._new(self._read(), [], min_count=1))
        if not site.repeats:
            logger.info(
                "Bringing %d new images under %s. Over k sites, a class needs about %d times √k.",
                *(sum(site.counts), terms.budget),
                images_needed(terms.budget, 1, site.images_per_unit),
            )
        return self._summary(terms.classes, site.question)

    def _read(self, with_unlabelled: bool = False) -> list[SiteImages]:
        options, setup = self._options, self.federation.config.general
        with reported_as("images"):
            name, paths = self._folder.request.name, [] if self._withdraws else options.sources()
            sources, reading = [SiteSource(path, name) for path in paths], options.read
            return read_sites(
                sources, [], setup, self._resources, self._listener, reading, with_unlabelled
            )

    def _new(
        self, found: list[SiteImages], taught: list[int], min_count: int
    ) -> tuple[ImageStream | None, list[str]]:
        new = new_images(found, ClassIndex(), taught, min_count)
        shared = dict(zip(new.class_names, self.rules.shared(new.class_names), strict=True))
        if withheld := [name for name, is_shared in shared.items() if not is_shared]:
            logger.warning("The rule 'classes' withholds: %s", name_some(withheld))
        if (stream := new.sites.get(0)) is None or len(withheld) == len(shared):
            return None, []
        kept = torch.tensor(list(shared.values()))
        stream = replace(stream, labels=(kept.cumsum(0) - 1)[stream.labels])[kept[stream.labels]]
        return stream, [name for name, is_shared in shared.items() if is_shared]

    def _new_unlabelled(
        self, found: list[SiteImages], taught: Tensor, min_count: int
    ) -> ImageStream | None:
        barred = self._store.enrolled([FORGOTTEN])
        for stream in (site.unlabelled for site in found):
            stream = stream[
                ~torch.isin(~stream.digests, taught) & ~torch.isin(stream.digests, barred)
            ]
            if len(stream) >= max(min_count, _FEWEST_UNLABELLED):
                return stream
        return None

    def _summary(self, classes: list[str], content: object) -> DataSummary:
        secret = self._folder.mask_key().private_bytes_raw()
        key = hmac.digest(secret, b"tppr fingerprint", "sha256")
        fingerprint = hmac.digest(key, json.dumps(content).encode(), "sha256").hex()
        try:
            return DataSummary(classes=classes, fingerprint=fingerprint, withdraws=self._withdraws)
        except ValidationError as error:
            raise Problem("classes") from error


def _without_spent(site: SiteImages, spending: Spending) -> SiteImages:
    """By their files too, since their pixels depend on the lesson's image size and window."""
    if not len(spent := spending.marks()):
        return site
    logger.warning("A lesson without noise gets no image that has spent a privacy budget.")
    stream, unlabelled = (
        stream[~torch.isin(marks_of(stream), spent).any(1)] if len(stream) else stream
        for stream in (site.stream, site.unlabelled)
    )
    return replace(site, stream=stream, unlabelled=unlabelled)
