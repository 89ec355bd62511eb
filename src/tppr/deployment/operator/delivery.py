"""Give every site the finished model."""

from pathlib import Path

import torch

from tppr.deployment.operator.coordinator import Absences, Coordinator
from tppr.deployment.protocol.messages import Deliver, pack
from tppr.records import Tensors, prefixed
from tppr.storage.memories import flat_memories, memories_in
from tppr.storage.model_folder import read_card, read_part, without_previous


def deliver(model: Path, coordinator: Coordinator, spare: int) -> Absences:
    card, tensors = without_previous(read_card(model)), Tensors()
    for part in card.sha256:
        stored = read_part(model, card, part)
        private = flat_memories(memories_in(stored, torch.device("cpu")))
        tensors |= prefixed(
            part, {name: own for name, own in stored.items() if name not in private}
        )
    payload = pack(Deliver(card=card), tensors)
    return coordinator.ask(
        "Sending the model", coordinator.sites, lambda _: payload, lambda *_: None, spare
    )
