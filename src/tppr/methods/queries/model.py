"""The default model with further columns, which its head may read or leave."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field

from tppr.core.errors import TpprError
from tppr.core.records import Tensors
from tppr.core.settings import AnyCase, Section
from tppr.federated.roles import Common
from tppr.methods.totals import TotalsModel, TotalsSettings, quarter
from tppr.nn.encoders.queries import new_queries
from tppr.nn.encoders.readout import Tap
from tppr.nn.encoders.sight import Sight
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.contrasts import Contrasts
from tppr.statistics.sums import Statistics


class QueryOptions(Section):
    lr: float = Field(default=1.5, ge=0)
    """Of the prompts under Adam, times the encoder's width."""
    head_lr: float = Field(default=0.75, ge=0)
    """Likewise, of the head that they are trained with."""
    softness: float = Field(default=0.3, gt=0)
    """A step is halved along a direction in which earlier standardised patches vary by this."""
    site_images: int = Field(default=500, ge=1)
    """Most images that a site trains on. It holds their patches in memory, and sums all."""


class QuerySettings(TotalsSettings):
    recipe: Annotated[Literal["queries"], AnyCase] = "queries"
    rounds: int = Field(default=6, ge=0)
    queries: QueryOptions = QueryOptions()


class QueriedModel(TotalsModel):
    settings: QuerySettings
    trains = True

    def __init__(
        self,
        settings: QuerySettings,
        common: Common,
        queries: Tensors | None = None,
        reads_them: bool = False,
    ) -> None:
        super().__init__(settings, common)
        if common.purpose.tiles:
            raise TpprError("The method 'tppr' has no --tiles. These have: totals.")
        encoder, self._common, self._reads_them = common.encoder, common, reads_them
        depths = (quarter(encoder, quarters) or 1 for quarters in (3, 4))
        self.queries = queries or {
            str(depth): new_queries(encoder.taps[Tap("mean", depth)]).to(encoder.device)
            for depth in depths
        }

    def under(self, queries: Tensors, reads_them: bool = False) -> Self:
        return type(self)(self.settings, self._common, queries, reads_them)

    @cached_property
    def sight(self) -> Sight:
        return super().sight.with_queries(self.queries)

    def solve(
        self, statistics: Statistics, classes: int, contrasts: Contrasts | None = None
    ) -> Classifier:
        plain = super().solve(statistics, classes, contrasts)
        return self._joined(plain, lambda wide: wide.solve(statistics, classes, contrasts))

    def head(
        self, statistics: Statistics, names: Sequence[str], contrasts: Contrasts | None = None
    ) -> Classifier:
        plain = super().head(statistics, names, contrasts)
        return self._joined(plain, lambda wide: wide.head(statistics, names, contrasts))

    def classifier(
        self, statistics: Statistics, names: Sequence[str], contrasts: Contrasts | None = None
    ) -> Classifier:
        plain = super().classifier(statistics, names, contrasts)
        return self._joined(plain, lambda wide: wide.head(statistics, names, contrasts))

    def _joined(self, plain: Classifier, solve: Callable[[TotalsModel], Classifier]) -> Classifier:
        """Halfway from the default's logits to those of a head on all columns. The prompts have
        seen the summed images, so that head alone trusts them too far."""
        if not self._reads_them:
            return plain
        wide, familiarity = solve(_OnAllColumns(self.settings, self._common)), plain.familiarity
        if familiarity:
            familiarity = familiarity | {
                "lead": (familiarity["lead"] + wide.familiarity["lead"]) / 2
            }
        weight, bias = (plain.weight + wide.weight) / 2, (plain.bias + wide.bias) / 2
        return replace(plain, weight=weight, bias=bias, familiarity=familiarity)


class _OnAllColumns(TotalsModel):
    @cached_property
    def _candidates(self) -> list[slice]:
        return [slice(None)]
