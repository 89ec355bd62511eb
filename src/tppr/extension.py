"""The public names for a method that lives in another package. See docs/adding-a-method.md."""

from tppr.federation.roles import Method, Shard, Task
from tppr.federation.training import Batch
from tppr.methods.finetune import FinetuneServer, FinetuneSite, NetworkSettings
from tppr.records import Record, Tensors
from tppr.settings import Section

__all__ = [
    "Batch",
    "FinetuneServer",
    "FinetuneSite",
    "Method",
    "NetworkSettings",
    "Record",
    "Section",
    "Shard",
    "Task",
    "Tensors",
]
