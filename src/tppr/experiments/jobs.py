"""Do many runs, in this process or side by side in others. A failure ends only its own run."""

import json
import logging
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch

from tppr.errors import TpprError, first_line
from tppr.experiments import running
from tppr.progress import Listener, Status
from tppr.settings_files import Flat
from tppr.text import storable

logger = logging.getLogger(__name__)

_MARK = "tppr-event "
"""Starts a child's own lines, as libraries may print to the same pipe."""


@dataclass(frozen=True)
class Job:
    folder: str
    settings: Flat

    def attempt(self, listener: Listener | None) -> str | None:
        """Returns why it failed, if it did."""
        try:
            running.run(out=self.folder, settings=self.settings, progress=listener)
        except TpprError as error:
            return storable(str(error))
        except Exception as error:  # such as a lack of memory, or a fault in one method
            return storable(f"{type(error).__name__}: {first_line(error)}")
        return None


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    try:  # a container's share of them
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))


def do_all(
    jobs: Sequence[Job], at_once: int, listener: Listener | None
) -> Iterator[tuple[Job, str | None]]:
    """Yield each job as it ends, with its error."""
    cores = usable_cores()
    if at_once > cores:
        logger.warning("Doing %d at once, not %d: there are no more cores.", cores, at_once)
    at_once = min(at_once, cores, len(jobs))

    def announce(index: int) -> None:
        logger.info("Run %d/%d: %s", index + 1, len(jobs), Path(jobs[index].folder).name)

    def show(index: int, status: Status) -> None:
        if listener:
            activity = f"Run {index + 1}/{len(jobs)}, {status.activity}"
            listener(Status(activity, status.fraction, status.seconds_left))

    if at_once <= 1:
        for index, job in enumerate(jobs):
            announce(index)
            yield job, job.attempt(partial(show, index))
        return

    # More threads than cores would wait for each other, and take several times as long.
    threads = min(torch.get_num_threads(), cores // at_once)
    waiting = deque(range(len(jobs)))
    running: dict[int, subprocess.Popen[str]] = {}
    events: SimpleQueue[tuple[int, dict[str, Any]]] = SimpleQueue()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                announce(index := waiting.popleft())
                running[index] = _start(jobs[index], threads, index, events)
            index, event = events.get()
            if "error" in event:
                del running[index]
                yield jobs[index], event["error"]
            elif "log" in event:
                logger.log(event["level"], "Run %d/%d, %s", index + 1, len(jobs), event["log"])
            elif index == min(running):  # one bar cannot follow them all
                show(index, Status(**event))
    finally:
        for child in running.values():
            child.kill()
            child.wait()


def _start(
    job: Job, threads: int, index: int, events: SimpleQueue[tuple[int, dict[str, Any]]]
) -> subprocess.Popen[str]:
    """Not `multiprocessing`, which would run an unguarded script of the user's again."""
    environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)) | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, json.dumps(asdict(job))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | environment,
        errors="replace",
    )

    def follow() -> None:
        ending, last_words = None, ""
        with child:
            for line in child.stdout or ():
                other, _, message = line.partition(_MARK)
                last_words = other.strip() or last_words
                if message.endswith("\n"):
                    event = json.loads(message)
                    if "error" in event:
                        ending = event
                    else:
                        events.put((index, event))
        death = f"Its process ended with status {child.returncode}. {last_words}"
        events.put((index, ending or {"error": death.strip()}))

    Thread(target=follow, daemon=True).start()
    return child


def _tell(**event: object) -> None:
    print(_MARK + json.dumps(event), flush=True)


class _Telling(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(level=record.levelno, log=record.getMessage())


def _end_with_the_parent() -> None:
    """The pipe closes however the parent ends, so no run is left holding its folder's lock."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    Thread(target=_end_with_the_parent, daemon=True).start()
    logging.getLogger("tppr").setLevel(logging.INFO)
    logging.getLogger("tppr").addHandler(_Telling())
    _tell(error=Job(**json.loads(sys.argv[1])).attempt(lambda status: _tell(**asdict(status))))
