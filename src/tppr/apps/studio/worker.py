"""One thread for all long work, so that it goes on whatever becomes of a browser's tab."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from tppr.core.errors import TpprError, first_line
from tppr.core.progress import Listener, Status

logger = logging.getLogger(__name__)

Work = Callable[[Listener], Any]

_KEPT_JOBS, _KEPT_NOTES = 10, 100
_SECONDS_IDLE, _SECONDS_TO_END = 0.5, 30


class Stopped(BaseException):
    """Raised from a listener. Like Ctrl-C, it passes whatever catches faults."""


@dataclass
class Job:
    id: int
    kind: str
    title: str
    can_stop: bool
    state: Literal["waiting", "running", "done", "failed", "stopped"] = "waiting"
    status: Status | None = None
    notes: list[tuple[str, str]] = field(default_factory=list)
    """The level and the text of what the library has logged."""
    error: str | None = None
    result: Any = None
    is_to_stop: bool = False


class Worker(logging.Handler):
    """Between jobs it calls `idle`, which does a little and says whether there is more to do."""

    def __init__(self, idle: Callable[[Listener], bool], reword: Callable[[str], str]) -> None:
        super().__init__(logging.INFO)
        self._idle, self._reword, self._ids = idle, reword, count(1)
        self._waiting, self._wake = deque[tuple[Job, Work]](), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tppr-work", daemon=True)
        self._running: Job | None = None
        self._ends = False
        self.jobs = deque[Job](maxlen=_KEPT_JOBS)
        self.trouble: str | None = None
        """Why the idle work last failed, while it does."""

    def __enter__(self) -> "Worker":
        logging.getLogger("tppr").addHandler(self)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ends = True
        self._wake.set()
        self._thread.join(_SECONDS_TO_END)
        logging.getLogger("tppr").removeHandler(self)

    def submit(self, kind: str, title: str, work: Work, can_stop: bool = False) -> Job:
        if len(self._waiting) >= _KEPT_JOBS - 1:
            raise TpprError("Too much work is waiting. Try again when some of it is done.")
        self.jobs.append(job := Job(next(self._ids), kind, title, can_stop))
        self._waiting.append((job, work))
        self._wake.set()
        return job

    def emit(self, record: logging.LogRecord) -> None:
        if (job := self._running) and record.thread == self._thread.ident:
            note = record.levelname.lower(), self._reword(record.getMessage())
            job.notes = [*job.notes[1 - _KEPT_NOTES :], note]

    def _run(self) -> None:
        while not self._ends:
            self._wake.clear()
            if self._waiting:
                self._do(*self._waiting.popleft())
            elif not self._idled():
                self._wake.wait(_SECONDS_IDLE * (10 if self.trouble else 1))

    def _idled(self) -> bool:
        def give_way(_: Status) -> None:
            if self._waiting or self._ends:
                raise Stopped

        try:
            has_more, self.trouble = self._idle(give_way), None
        except Stopped:
            return True
        except Exception as error:  # such as a model that is being copied in
            has_more, self.trouble = False, self._sentence(error)
        return has_more

    def _do(self, job: Job, work: Work) -> None:
        def listen(status: Status) -> None:
            job.status = status
            if job.is_to_stop or self._ends:
                raise Stopped

        self._running, job.state = job, "running"
        try:
            listen(Status("Starting", 0, None))
            job.result, job.state = work(listen), "done"
        except Stopped:
            job.state = "stopped"
        except Exception as error:  # the app outlives any job
            job.error, job.state = self._sentence(error), "failed"
        finally:
            self._running = None

    def _sentence(self, error: Exception) -> str:
        if isinstance(error, TpprError | OSError):
            return self._reword(str(error))
        logger.debug("A job has failed.", exc_info=error)
        return f"That failed unexpectedly: {first_line(error)}"
