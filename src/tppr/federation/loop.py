"""The one loop that drives every method through a task."""

from collections.abc import Iterator

from tppr.errors import Diverged
from tppr.federation.roles import Server, Task
from tppr.federation.transport import Transport
from tppr.storage.checkpoint import Position


def learn_task(
    server: Server, transport: Transport, task: Task, start: Position
) -> Iterator[Position]:
    """Yield the position after each step. The last one closes the task; any other can resume it."""
    state, briefing = start.state, start.briefing
    if briefing is None:
        state, briefing = server.open_task(state, task)
        yield Position(state, briefing, 0, briefing.notes())
    for round_index in range(start.rounds_done, server.rounds(task)):
        total = transport.exchange(briefing, round_index, server.request(state, task, round_index))
        if not all(tensor.isfinite().all() for tensor in total.to_tensors().values()):
            raise Diverged(f"in round {round_index + 1} of task {task.index + 1}")
        state = server.absorb(state, task, round_index, total)
        yield Position(state, briefing, round_index + 1, total.notes())
    yield Position(server.close_task(state, task))
