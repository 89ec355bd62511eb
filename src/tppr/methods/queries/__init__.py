"""`tppr`'s recipe `queries`: the default model, and beside its features those of query prompts.

Sites train the prompts in every task. Projection keeps them off what earlier images' patches are
like, so the statistics of those images can stay as they were summed. Known classes are replayed as
features drawn from their statistics.
"""

from tppr.methods.ingredients.summing import StatisticsMethod
from tppr.methods.queries.model import QueriedModel, QuerySettings
from tppr.methods.queries.server import QueryServer
from tppr.methods.queries.site import QuerySite
from tppr.methods.totals import METHOD as TOTALS

FORM = StatisticsMethod(
    QuerySettings,
    QueryServer,
    QuerySite,
    needs=TOTALS.needs,
    calibrates_itself=True,
    adds_statistics=lambda _: True,
    fixed=("recipe", *TOTALS.fixed),
    builds_on="totals",
    model=QueriedModel,
)
