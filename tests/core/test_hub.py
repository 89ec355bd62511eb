import logging

import huggingface_hub
import pytest
from fake_hub import FakeHub

from tppr import TpprError
from tppr.core.hub import at_revision, find_revision, locate, revision_of

NAME = "someone/encoder"
FILES = ["config.json", "preprocessor_config.json", "model*.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return FakeHub(tmp_path / "cache", monkeypatch)


@pytest.fixture
def upload(hub, tmp_path):
    def upload(weights):
        (tmp_path / weights).mkdir()
        for file in FILES:
            (tmp_path / weights / file.replace("*", "")).write_text(weights)
        return hub.upload(NAME, tmp_path / weights)

    return upload


def weights_in(folder):
    return (folder / "model.safetensors").read_text()


def test_a_cached_model_needs_no_request(hub, upload):
    commit = upload("first")
    locate(NAME, FILES)
    upload("second")
    assert weights_in(locate(NAME, FILES)) == "first"
    assert weights_in(locate(at_revision(NAME, commit), FILES)) == "first"
    assert revision_of(NAME) == commit
    assert len(hub.requests) == 1


def test_a_mirror_that_lists_no_files_is_asked_by_name(hub, upload):
    commit, hub.lists = upload("first"), False
    assert weights_in(locate(NAME, FILES)) == "first"
    assert revision_of(NAME) == commit


def test_a_pin_fetches_its_own_commit(hub, upload):
    pinned = at_revision(NAME, first := upload("first"))
    upload("second")
    assert weights_in(locate(NAME, FILES)) == "second"
    assert weights_in(locate(pinned, FILES)) == "first"
    assert revision_of(pinned) == first


@pytest.mark.parametrize("lacking", FILES)
def test_a_partial_copy_is_completed(upload, lacking):
    upload("first")
    locate(NAME, [file for file in FILES if file != lacking])
    assert len(list(locate(NAME, FILES).iterdir())) == 3


def test_a_copy_without_an_optional_file_serves_when_the_hub_is_out_of_reach(hub, upload):
    upload("first")
    locate(NAME, ["config.json", "model*.safetensors"])
    hub.reachable = False
    assert weights_in(locate(NAME, FILES)) == "first"


def test_a_wanted_copy_is_sought_in_the_cache_and_then_on_the_hub(hub, upload):
    def find(weights):
        return find_revision(NAME, FILES, lambda folder: weights_in(folder) == weights)

    first = upload("first")
    locate(NAME, FILES)
    second = upload("second")
    assert (find("second"), find("third")) == (second, None)
    hub.reachable = False
    assert find("first") == first


def test_no_request_is_made_with_telemetry_on(upload, monkeypatch):
    fetch, switches = huggingface_hub.snapshot_download, []

    def noted(*arguments, **options):
        if not options.get("local_files_only"):
            switches.append(huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)
        return fetch(*arguments, **options)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", noted)
    upload("first")
    locate(NAME, FILES)
    assert set(switches) == {True}


def test_a_folder_has_no_revision(tmp_path):
    assert revision_of(str(tmp_path)) is None
    assert at_revision(str(tmp_path), "a" * 40) == str(tmp_path)


def test_a_model_that_is_nowhere_points_to_the_way_of_carrying_it(hub):
    hub.reachable = False
    with pytest.raises(TpprError, match=r"no network.*docs/offline\.md"):
        locate(NAME, FILES)


def test_a_large_download_is_announced_with_its_size(hub, tmp_path, caplog):
    (folder := tmp_path / "large").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(2_500_000))
    hub.upload("owner/large", folder)
    with caplog.at_level(logging.INFO):
        for patterns in (["config.json"], ["*.safetensors"], ["*.safetensors"]):
            locate("owner/large", patterns)
    assert caplog.messages == ["Downloading 'owner/large', 2.5 MB. It is kept for later."]
