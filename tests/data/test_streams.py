"""A lesson's images stay in their source, or lie in a mapped file."""

import gc
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers import noisy, write_classes

import tppr
from tppr import TpprError
from tppr.core.progress import Meter
from tppr.data import streams
from tppr.data.decoding import Framing
from tppr.data.images import load_images
from tppr.data.scanning import scan
from tppr.data.sources import open_source
from tppr.storage.model_folder import read_card

needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(streams, "_KEPT_BYTES", 2 * 2**14)
    monkeypatch.setattr(streams, "_IMAGES_AT_ONCE", 4)


def files_mapped_in(folder):
    gc.collect()
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]


def test_a_stream_gives_the_pixels_of_memory_in_any_order(small_buffers, colour_folder, tmp_path):
    with open_source(str(colour_folder)) as catalogue:
        kept = streams.KeptPictures()
        scanned = scan(catalogue.train, Framing(8), Meter(1, None), kept.offer)
        stream = streams.stream_of(scanned, Framing(8), kept)
        order = torch.randperm(90, generator=torch.Generator().manual_seed(0))[:70]
        expected = load_images(catalogue.train, 8).data[order]
        assert torch.equal(torch.cat(list(streams.pixels_of(stream[order]))), expected.images)
        assert torch.equal(streams.mapped(stream[order], tmp_path).images, expected.images)
        assert torch.equal(stream[order].labels, expected.labels)


def test_frozen_never_holds_all_pixels(small_buffers, tiny_dinov2, tmp_path):
    site, side = write_classes(tmp_path / "site", {"red": 200, "blue": 200}), 64
    settings = {"method": "frozen", "backbone": tiny_dinov2, "image_size": side}
    tppr.learn(tmp_path / "warm", write_classes(tmp_path / "few", {"red": 4}), settings=settings)
    tracemalloc.start()
    try:
        tppr.learn(tmp_path / "model", site, settings=settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400 * 3 * side**2 / 3


@needs_proc
@pytest.mark.parametrize(("method", "files"), [("frozen", 0), ("finetune", 1)])
@pytest.mark.parametrize("abandoned", [False, True])
def test_only_training_maps_a_file_and_none_is_left(
    learn_settings, tmp_path, method, files, abandoned
):
    site, seen = write_classes(tmp_path / "site", {"red": 8, "blue": 8}), []

    def watch(status):
        if status.activity.startswith(("Round", "Summing")) and not seen:
            seen.append(len(files_mapped_in(tmp_path)))
            if abandoned:
                raise KeyboardInterrupt

    settings = learn_settings | {"method": method}
    with suppress(KeyboardInterrupt):
        tppr.learn(tmp_path / "model", site, settings=settings, progress=watch)
    assert seen == [files]
    assert files_mapped_in(tmp_path) == []
    left = {file.suffix or file.name for file in tmp_path.glob(".*/**/*") if file.is_file()}
    assert left <= {".safetensors", ".lock"}


@pytest.mark.parametrize("change", [Path.unlink, lambda file: noisy((1, 2, 3), 0).save(file)])
def test_an_image_that_changes_within_a_lesson_is_named(
    small_buffers, learn_settings, tmp_path, change
):
    model, settings = tmp_path / "model", learn_settings | {"method": "frozen"}
    tppr.learn(model, write_classes(tmp_path / "first", {"green": 4}), settings=settings)
    before, site = read_card(model), write_classes(tmp_path / "site", {"red": 8})
    victims = [site / "red" / "007.png"]

    def meddle(status):
        if status.activity.startswith("Reading") and status.fraction == 1 and victims:
            change(victims.pop())

    with pytest.raises(TpprError, match=r"007\.png' was changed or removed"):
        tppr.learn(model, site, progress=meddle)
    assert read_card(model) == before
