"""A position in a task, on disk, with the caller's own account of the work so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open

from tppr.errors import TpprError, first_line
from tppr.records import Notes, Record, Tensors
from tppr.storage.documents import Document
from tppr.storage.files import tensor_bytes, write_atomically
from tppr.storage.memories import Memories, flat_memories, memories_in

Account = TypeVar("Account", bound=Document)


@dataclass(frozen=True)
class Position:
    """All that is needed to go on with a task. Between tasks there is no briefing."""

    state: Record
    briefing: Record | None = None
    rounds_done: int = 0
    notes: Notes = field(default_factory=dict)
    """What the step that led here has to report."""


class Checkpoint:
    """The briefing can be large and is constant within a task, so it has a file of its own.

    That file is replaced only while the state on disk lies between tasks and does not need it.
    """

    def __init__(self, folder: Path) -> None:
        self._state_file = folder / "state.safetensors"
        self._briefing_file = folder / "briefing.safetensors"

    def save(self, position: Position, account: Document, memories: Memories | None = None) -> None:
        self._state_file.parent.mkdir(exist_ok=True)
        metadata = {"account": account.model_dump_json()}
        if position.briefing is not None:
            metadata["rounds_done"] = str(position.rounds_done)
            if position.rounds_done == 0:
                write_atomically(self._briefing_file, tensor_bytes(position.briefing.to_tensors()))
        tensors = position.state.to_tensors() | flat_memories(memories or {})
        write_atomically(self._state_file, tensor_bytes(tensors, metadata))

    def account(self, kind: type[Account]) -> Account | None:
        """None if nothing has been saved."""
        if not self._state_file.exists():
            return None
        with self._reading(), safe_open(self._state_file, "pt") as file:
            return kind.from_json(file.metadata()["account"], self._state_file)

    def position(
        self, state_type: type[Record], briefing_type: type[Record], device: torch.device
    ) -> Position:
        with self._reading():
            tensors, metadata = _read(self._state_file)
            state = state_type.from_tensors(tensors).to(device)
            if "rounds_done" not in metadata:
                return Position(state)
            briefing = briefing_type.from_tensors(_read(self._briefing_file)[0]).to(device)
            return Position(state, briefing, int(metadata["rounds_done"]))

    def memories(self, device: torch.device) -> Memories:
        with self._reading():
            return memories_in(_read(self._state_file)[0], device)

    def clear(self) -> None:
        self._state_file.unlink()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, SafetensorError) as error:
            raise TpprError(
                f"The checkpoint '{self._state_file.parent}' is damaged ({first_line(error)}). "
                "Delete it to start from the beginning."
            ) from error


def _read(path: Path) -> tuple[Tensors, dict[str, str]]:
    with safe_open(path, "pt") as file:
        # Copies: the file will be replaced, and a product's rounding can depend on alignment.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}
