"""A federation's real commands as processes on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tppr.deployment.flower import hosting
from tppr.deployment.flower.processes import free_port
from tppr.deployment.operator.folder import FederationFolder
from tppr.deployment.site.folder import SiteFolder

PATIENCE = 400


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def family_of(pid):
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(file.parent.name)] = int(file.read_text().rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


class Command:
    def __init__(self, root, number, arguments, environment=None, program=("-m", "tppr")):
        self._out, self._err = (root / f"{number}-{arguments[1]}.{end}" for end in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, *program, *map(str, arguments)],
                cwd=root,
                stdout=out,
                stderr=err,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {}),
            )

    @property
    def err(self):
        return self._err.read_text()

    def wait_for(self, text, times=1):
        def said():
            return self.err.count(text) >= times

        wait_until(lambda: said() or self.process.poll() is not None, lambda: self.err)
        assert said(), self.err
        return self

    def finish(self, code=0):
        assert self.process.wait(2 * PATIENCE) == code, self.err
        assert "Traceback" not in self.err
        return self._out.read_text()

    def end(self, how=signal.SIGTERM, whole_family=False):
        """Return once the command and all that it started are gone."""
        if self.process.poll() is None:
            family = family_of(self.process.pid)
            for pid in reversed(family if whole_family else family[:1]):
                os.kill(pid, signal.SIGSTOP if whole_family else how)
            for pid in family if whole_family else []:  # frozen first, so that none says goodbye
                os.kill(pid, how)
            self.process.wait(PATIENCE)
            wait_until(lambda: not any(map(is_running, family)))
        return self


class Loopback:
    def __init__(self, root):
        self.root, self.commands, self.sites = root, [], {}
        self.folder = FederationFolder.create(root / "federation", "localhost", free_port())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in reversed(self.commands):
            command.end()

    def spawn(self, *arguments, **how):
        self.commands.append(Command(self.root, len(self.commands), arguments, **how))
        return self.commands[-1]

    def start(self):
        self.server = self.spawn("federation", "start", "federation").wait_for("Serving at")

    def create_site(self, name, admitted=True):
        site = SiteFolder.create(self.root / name, self.folder.path / "invitation.json", name)
        if admitted:
            hosting.admit(self.folder, site.request)
        return site

    def join(self, name, *flags, **how):
        self.sites[name] = self.spawn("site", "join", name, f"{name}-images", *flags, **how)
        return self.sites[name]

    def clear_models(self):
        for folder in [*self.root.glob("*/model"), *self.root.glob("twin")]:
            shutil.rmtree(folder)

    def learn(self, settings, *flags):
        assignments = [f"--set={key}={value}" for key, value in settings.items()]
        return self.spawn("federation", "learn", "federation", *assignments, *flags)

    def evaluate(self, *flags):
        command = self.spawn("federation", "evaluate", "federation", "--format=json", *flags)
        return json.loads(command.finish())

    def statuses(self):
        return {site.name: site.status for site in hosting.list_sites(self.folder)}
