"""The public names for a method that lives in another package. See docs/adding-a-method.md."""

from tppr.core.records import BySite, Record, Tensors
from tppr.core.settings import Section
from tppr.federated.method import Method
from tppr.federated.phases import IfMissing, Phase
from tppr.federated.task import Shard, Task
from tppr.federated.training import Batch
from tppr.methods.finetune import FinetuneServer, FinetuneSite
from tppr.methods.finetune import FinetuneSettings as NetworkSettings
from tppr.nn.encoders.kinds import Need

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
