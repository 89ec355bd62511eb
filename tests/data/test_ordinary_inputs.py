"""Inputs that others made, in the shapes of public data sets, labelling tools and scanners."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

import tppr

ARCHIVES = [ROOT.parent / f"shared/cases/{which}-inputs.zip" for which in ("ordinary", "more")]
LEVELS = {"image_size": 64, "mean": [0] * 3, "std": [1 / 255] * 3, "window": "auto"}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each input with its classes, or with the folder of its clean twins."""
    if not all(map(Path.is_file, ARCHIVES)):
        pytest.skip("the inputs are not beside this checkout, in ../shared/cases")
    found = {}
    for file in ARCHIVES:
        with zipfile.ZipFile(file) as archive:
            archive.extractall(folder := tmp_path_factory.mktemp("cases"))
        for name, result in json.loads((folder / "expected.json").read_text()).items():
            found[folder / name] = folder / result if isinstance(result, str) else result
    return found


def test_each_source_teaches_its_classes(cases, tiny_dinov2, tmp_path):
    settings = {"method": "frozen", "backbone": tiny_dinov2, "image_size": 8}
    sources = {source: result for source, result in cases.items() if isinstance(result, dict)}
    assert len(sources) == 21
    for number, (source, classes) in enumerate(sources.items()):
        learned = tppr.learn(tmp_path / str(number), source, settings=settings)
        assert {taught.name: taught.images for taught in learned.classes} == classes, source
        assert tppr.check(source)[0].classes == classes, source


def test_each_picture_is_that_of_its_twin(cases):
    def levels(folder):
        return tppr.prepare(sorted(filter(Path.is_file, folder.rglob("*"))), LEVELS)

    gaps = {
        folder.name: np.abs(levels(folder) - levels(twins)).mean((1, 2, 3)).max()
        for folder, twins in cases.items()
        if isinstance(twins, Path)
    }
    assert len(gaps) == 11
    assert max(gaps.values()) < 1, gaps  # of 255 levels: some were compressed again
