"""Only that the round's benchmark still works. Its timings are not judged here."""

import pytest

from benchmarks import speed
from tppr.experiments.presets import read_preset


def test_our_round_and_the_literal_one_agree(learn_settings, monkeypatch):
    monkeypatch.setattr(speed, "read_preset", lambda name: read_preset(name) | learn_settings)
    monkeypatch.setattr("sys.argv", ["speed.py", "--clients=2", "--repeats=1", "--device=cpu"])
    figures = speed.measure(speed.parse_arguments())
    assert figures["relative_prompt_difference"] == pytest.approx(0, abs=0.02)
    assert figures["round_speedup"] > 0


def test_a_median_is_steady_only_after_enough_close_repeats():
    assert not speed.is_steady([2.0] * 3)
    assert not speed.is_steady([2.0, 2.5] * 8)
    assert speed.is_steady([2.0, 2.02] * 8 + [9.0])
