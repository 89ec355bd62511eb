"""A hub of one's own, which fills a real cache folder. Any real request fails the test."""

import hashlib
import json
import shutil
import socket
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest


class FakeHub:
    def __init__(self, cache, monkeypatch):
        self.cache, self.requests, self.reachable = cache, [], True
        self._uploads, self._newest, self.lists = {}, {}, True
        self._from_cache = huggingface_hub.snapshot_download
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._snapshot_download)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self._file_download)
        # `fail` raises what no `except Exception` catches.
        monkeypatch.setattr(socket, "getaddrinfo", lambda *to, **_: pytest.fail(f"Asked {to}"))
        monkeypatch.setattr(socket.socket, "connect", lambda _, to: pytest.fail(f"Asked {to}"))

    def upload(self, name, folder):
        commit = hashlib.sha1(f"{name}{len(self._uploads)}".encode()).hexdigest()
        self._uploads[name, commit], self._newest[name] = Path(folder), commit
        return commit

    def download(self, name):
        """All of it, with the list of its files that the real client keeps."""
        snapshot = Path(self._snapshot_download(name))
        files = {file.name: {"size": 1, "blob_id": "0" * 40} for file in snapshot.iterdir()}
        (trees := snapshot.parents[1] / "trees").mkdir(exist_ok=True)
        listing = json.dumps({"format_version": 1, "files": files})
        (trees / f"{snapshot.name}.json").write_text(listing)

    def empty_cache(self):
        shutil.rmtree(self.cache)

    def _file_download(self, name, file, revision=None):
        snapshot = self._snapshot_download(name, revision, [file], by_name=True)
        if not Path(snapshot, file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return f"{snapshot}/{file}"

    def _snapshot_download(self, name, revision=None, allow_patterns=("*",), **options):
        if options.get("local_files_only"):
            return self._from_cache(
                name, revision=revision, allow_patterns=allow_patterns, **options
            )
        if not self.reachable or not (self.lists or options.get("by_name")):
            self.requests += [(name, revision)] * (not options.get("by_name"))
            raise ConnectionError("no network")
        commit = revision or self._newest[name]
        files = [
            file
            for file in self._uploads[name, commit].iterdir()
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns)
        ]
        if options.get("dry_run"):
            sizes = (file.stat().st_size for file in files)
            return [SimpleNamespace(file_size=size, will_download=True) for size in sizes]
        self.requests.append((name, revision))
        repository = self.cache / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, snapshot / file.name)
        if revision is None:
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs/main").write_text(commit)
        return str(snapshot)
