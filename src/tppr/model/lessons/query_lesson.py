"""A lesson of statistics whose sites first train the query prompts, and try them."""

import logging
from dataclasses import replace

from tppr.core.progress import Listener, Meter
from tppr.federated.loop import learn_task
from tppr.federated.phases import rounds_of
from tppr.methods.ingredients.summing import StatisticsState
from tppr.methods.queries.records import QueryState
from tppr.model.lessons.sites import Sites
from tppr.model.lessons.statistics_lesson import StatisticsLesson
from tppr.statistics.sums import Statistics
from tppr.storage.checkpoint import Position

logger = logging.getLogger(__name__)


class QueryLesson(StatisticsLesson):
    _state: QueryState

    def _take_up(self, state: StatisticsState) -> None:
        super()._take_up(state.to(self.federation.encoder.device))
        self.model = self.model.under(self._state.queries, reads_them=bool(self._state.lead >= 0))

    def _prepare(self, sites: Sites, known: Statistics, listener: Listener | None) -> None:
        """The rounds are quick and seeded, so an interrupted lesson repeats them."""
        if not (task := sites.task).current:
            return
        logger.info(
            "Sites send sums of their features by class, their patches' correlations, and changes "
            "to the prompts. They get the known classes' mean features. No image travels."
        )
        server, images = self.federation.server, sum(sites.images.values())
        rounds = len(rounds_of(server.phases(task)))
        meter = Meter(images + sites.held, listener, activity="Preparing")
        with self.federation.encoder.register_forward_hook(meter.count_passes):
            start = Position(replace(self._state, statistics=known))
            for position in learn_task(server, sites.transport("train"), task, start):
                meter.begin(f"Round {min(position.rounds_done + 1, rounds)}/{rounds}")
            state = position.state
            assert isinstance(state, QueryState)
            meter.begin("Checking", images - sites.held)
            if sites.held and task.classes > 1:
                state = replace(state, lead=state.lead + self._lead(state, sites))
        self._take_up(replace(state, statistics=self.statistics, contrasts=self.contrasts))
        if state.lead < 0:
            logger.info("So far the default model is ahead, and this one answers as that would.")

    def _lead(self, state: QueryState, sites: Sites) -> int:
        """Neither the prompts nor the heads have seen the held-out images."""
        models = (self.model.under(state.queries, reads_them) for reads_them in (True, False))
        heads = (model.solve(state.statistics, sites.task.classes) for model in models)
        ours, plain = map(sites.calibrate, heads)
        if ours.images != plain.images:  # a site has dropped out in between
            return 0
        logger.info(
            "Of %d held-out images, %d are right with the prompts, and %d without.",
            *(ours.images, ours.correct, plain.correct),
        )
        return int(ours.correct - plain.correct)
