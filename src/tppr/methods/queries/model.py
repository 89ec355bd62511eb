"""The default model with further columns, which its head may read or leave."""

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
    def _candidates(self) -> list[slice]:
        """Held-out images choose between the two, as the prompts have seen the summed ones."""
        return [slice(None)] if self._reads_them else super()._candidates

    @cached_property
    def sight(self) -> Sight:
        return super().sight.with_queries(self.queries)
