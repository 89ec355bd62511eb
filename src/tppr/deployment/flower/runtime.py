"""What both ends need to take Flower's tasks themselves.

Flower's own executor starts a process for each message, and runs whatever code the run's bundle
holds. In its "process" isolation mode that job is left to an outside program, and tppr is that
program: the backbone stays loaded between rounds, and nothing that arrives is ever executed.
These are not Flower's public interfaces, so its minor version is pinned.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.proto.runtime_pb2 import AcquireTaskRequest, AcquireTaskResponse, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from tppr.deployment.flower.processes import LOOPBACK


def wrap(payload: bytes) -> RecordDict:
    """As an array, because Flower sends only arrays in pieces."""
    array = Array(dtype="uint8", shape=(len(payload),), stype="tppr", data=payload)
    return RecordDict({"tppr": ArrayRecord({"payload": array})})


def unwrap(message: Message) -> bytes:
    """Empty for a message that is not tppr's."""
    record = message.content.array_records.get("tppr")
    return bytes(record["payload"].data) if record and "payload" in record else b""


class Runtime:
    """The runtime routes of this host's SuperLink or SuperNode."""

    def __init__(self, port: int, secret: str, authority: bytes | None) -> None:
        self._endpoint = f"{LOOPBACK}:{port}", authority is None, authority
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret.encode(),
            protected_methods=frozenset({"/flwr.proto.Runtime/AcquireTask"}),
        )
        self._executor = RuntimeHttpClient.from_server_address(*self._endpoint, [signer])

    def acquire(self, kind: TaskType) -> AcquireTaskResponse:
        """Its token is empty if no task waits."""
        return self._executor.AcquireTask(AcquireTaskRequest(supported_task_types=[kind]))

    @contextmanager
    def working_on(self, token: str) -> Iterator[RuntimeHttpClient]:
        """A client for the task, whose claim is kept alive meanwhile."""
        signer = RuntimeTokenHttpInterceptor(token)
        with RuntimeHttpClient.from_server_address(*self._endpoint, [signer]) as client:

            def beat() -> bool:
                try:
                    return client.SendTaskHeartbeat(SendTaskHeartbeatRequest()).success
                except httpx.HTTPError:
                    return False

            heartbeat = HeartbeatSender(beat)
            heartbeat.start()
            try:
                yield client
            finally:
                heartbeat.stop()

    def close(self) -> None:
        self._executor.close()
