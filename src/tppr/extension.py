"""The public names for a method that lives in another package. See docs/adding-a-method.md."""

from tppr.encoders.kinds import Need
from tppr.federation.phases import IfMissing, Phase
from tppr.federation.roles import Method
from tppr.federation.task import Shard, Task
from tppr.federation.training import Batch
from tppr.methods.finetune import FinetuneServer, FinetuneSite, NetworkSettings
from tppr.records import BySite, Record, Tensors
from tppr.settings import Section

__all__ = [
    "Batch",
    "BySite",
    "FinetuneServer",
    "FinetuneSite",
    "IfMissing",
    "Method",
    "Need",
    "NetworkSettings",
    "Phase",
    "Record",
    "Section",
    "Shard",
    "Task",
    "Tensors",
]
