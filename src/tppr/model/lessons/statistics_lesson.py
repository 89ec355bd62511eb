"""A lesson of a model that is solved from statistics. It adds some, and may first take some out."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import torch

from tppr.core.errors import TpprError, name_some
from tppr.core.label_sets import MOST_COMBINATIONS, all_labels
from tppr.core.progress import Listener, Meter
from tppr.federated.cells import UNLABELLED, rows_of
from tppr.federated.task import Task
from tppr.methods.ingredients.summing import StatisticsModel, StatisticsState
from tppr.model.lessons.diagnostics import on_new_classes, on_new_labels
from tppr.model.lessons.ledger import Ledger, with_fewer_images
from tppr.model.lessons.lesson import Approval, Lesson, task_card
from tppr.model.lessons.sites import Sites
from tppr.statistics.sums import Statistics
from tppr.storage.files import backdate
from tppr.storage.model_folder import TaskCard, corrected, read_part

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class StatisticsLesson(Lesson):
    model: StatisticsModel

    def __post_init__(self) -> None:
        super().__post_init__()
        self._began = datetime.now(UTC)
        """Dates a lesson under a budget, whose end would show how many images it had."""
        server = self.federation.server
        if self.stored:
            state = server.state_type.from_tensors(read_part(self.folder, self.stored, "state"))
        else:
            empty = self.model.empty(noisy=bool(self.privacy))
            state = replace(server.initial_state(), statistics=empty)
        self._take_up(state)

    def _take_up(self, state: StatisticsState) -> None:
        self._state, self.contrasts = state, state.contrasts
        self.statistics = state.statistics
        """The model's classes, then the dropped ones."""

    def _prepare(self, sites: Sites, known: Statistics, listener: Listener | None) -> None:
        """Whatever must precede the sum."""

    @property
    def ledger(self) -> Ledger:
        assert self.card is not None
        return Ledger(self.card, self.statistics, self.contrasts, self.history)

    def correct(self, ledger: Ledger, what: str, erases: bool = False) -> None:
        """The lesson goes on from this. Nothing is saved yet."""
        self.erases |= erases
        self.card = corrected(ledger.card, what)
        self.statistics, self.history = ledger.statistics, ledger.history
        self.contrasts, self.classes_by_site = ledger.contrasts, ledger.card.sites

    def teach_nothing(self) -> None:
        """But save any corrections."""
        if self.card is self.stored:
            return super().teach_nothing()
        return self._solve_and_save(self.tasks)

    def teach(self, sites: Sites, listener: Listener | None, approve: Approval | None) -> None:
        self._check_purpose(sites.task)
        self._announce(sites)
        task, images = sites.task, sites.passes
        rows = self.statistics.classes + task.classes - task.known
        # Before any budget is spent, since it refuses a model that has no room for more noise.
        places = [*range(task.known), *range(task.classes, rows)]
        known = self.statistics.spread(places, rows)
        self._prepare(sites, known, listener)
        meter = Meter(images, listener, activity="Summing")
        with self.federation.encoder.register_forward_hook(meter.count_passes):
            given = sites.statistics(self.model, known)
        new = given.statistics
        self.contrasts = self.contrasts.spread(places, rows) + given.contrasts
        self._record(sites)
        meter.begin("Finishing", images)
        total = known + new.spread(rows_of(torch.tensor(sites.labels).long(), task.classes), rows)
        self.statistics, self.history = total, self.history + sites.taught
        counts = dict(zip(sites.labels, new.counts.round().long().tolist(), strict=True))
        card = task_card(sites, {label: max(0, counts[label]) for label in task.current})
        if sites.numbers:
            card.sites = sites.numbers
            card.labels = sites.labels + [UNLABELLED] * sites.keeps_unlabelled
        if self.privacy:
            card.learned_at = self._began.replace(microsecond=0)
        tasks = [*self.tasks, card]
        if sites.correcting:
            tasks = self._take_in_corrections(tasks, counts, sites.correcting)
        self._solve_and_save(tasks, approve)
        if self.privacy:
            backdate(self.folder, self._began.timestamp())
        elif self.setup.multi_label:
            for warning in on_new_labels(task):
                logger.warning("%s", warning)
        else:
            for warning in on_new_classes(total.rows(slice(task.classes)), task):
                logger.warning("%s", warning)

    def _check_purpose(self, task: Task) -> None:
        names, good = task.class_names, self.setup.good
        if good and not self.card and not len(self.model.good_labels(names)):
            raise TpprError(
                f"--good names '{good}', but the first lesson has no image of that class. "
                f"It has: {name_some(all_labels(names), 20)}"
            )
        if self.setup.multi_label and len(names) > MOST_COMBINATIONS:
            raise TpprError(
                f"These labels come in {len(names):,} combinations, and a model keeps the sums of "
                f"{MOST_COMBINATIONS:,}. Teach groups of labels to separate models."
            )

    def _take_in_corrections(
        self, tasks: list[TaskCard], counts: dict[int, int], sites: Sequence[str]
    ) -> list[TaskCard]:
        """The statistics have them already, but a class may have lost images, or all of them."""
        lost = Counter({name: -counts.get(label, 0) for label, name in enumerate(self.known)})
        changes = {"tasks": with_fewer_images(tasks, +lost), "sites": self.classes_by_site}
        card = self.ledger.card.model_copy(update=changes)
        what = f"Forgot or moved images for {', '.join(map(repr, sites))}"
        self.correct(replace(self.ledger, card=card).regrouped({}), what, erases=True)
        return self.tasks

    def _solve_and_save(self, tasks: list[TaskCard], approve: Approval | None = None) -> None:
        names = [name for task in tasks for name in task.classes]
        if not (all_labels(names) if self.setup.multi_label else names):
            raise TpprError("That would leave the model with no class. Delete its folder instead.")
        classifier = self.model.classifier(self.statistics, names, self.contrasts)
        state = replace(self._state, statistics=self.statistics, contrasts=self.contrasts)
        self._save(state, classifier, tasks, self.history, approve)
