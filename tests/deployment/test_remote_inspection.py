"""Several labels, a good class and tiles across hosts, beside the same on one machine."""

import shutil

import pytest
from helpers import counts
from hosts import SITES, Hosts, header, in_round
from parts import assert_same_sums, part, write_marked, write_table

import tppr
from tppr.deployment.operator import evaluation
from tppr.deployment.protocol.messages import unpack

TAUGHT = {
    "a": {"ok": 6, "red": 4, "red;green": 2},
    "b": {"ok": 5, "green": 4, "": 2},
    "c": {"green;red": 3, "blue": 3},
}


@pytest.fixture
def hosts(tmp_path, fine):
    hosts = Hosts(tmp_path, fine | {"multi_label": True, "good": "ok", "tiles": 2})
    for place, site in enumerate(SITES):
        write_marked(tmp_path / f"{site}-images", TAUGHT[site], first=10 * place)
        held = {"ok": 3, "red": 3, "green;blue": 2, "yellow": 2}
        hosts.restart(
            site, held_out=str(write_marked(tmp_path / site / "held", held, 50 + 5 * place))
        )
    hosts.learn()
    return hosts


def twin(hosts, sites=SITES, name="twin"):
    tppr.learn(
        hosts.root / name, [hosts.root / f"{s}-images" for s in sites], settings=hosts.settings
    )
    return hosts.root / name


def sent(hosts, is_asked):
    return [sorted(unpack(reply)[1]) for _, order, reply in hosts.heard if is_asked(order)]


def test_a_masked_lesson_and_its_corrections_are_exact(hosts, tppr_command):
    root, alone = hosts.root, twin(hosts)
    assert sent(hosts, lambda order: in_round(order, 0)) == [["masked", "seeds"]] * 3
    assert_same_sums(hosts.model, alone)

    moves = [(root / "a-images/ok-0.png", "red;blue"), (root / "a-images/red-0.png", "ok")]
    moved, gone = write_table(root / "moved.csv", moves), root / "b-images/ok-10.png"
    assert tppr_command("site", "relabel", root / "a", moved).code == 0
    assert tppr_command("site", "forget", root / "b", gone).code == 0
    hosts.learn()
    tppr.learn(alone, moved, relabel=True)
    tppr.forget(alone, gone)
    assert counts(root / "c/model") == counts(alone)
    assert_same_sums(hosts.model, alone)
    assert not list((root / "a/lessons/corrections").iterdir())
    assert "Images waiting: 0" in tppr_command("site", "status", root / "a").out

    for site in "ab":
        tppr_command("site", "withdraw", root / site)
    hosts.learn()
    write_marked(root / "good-images", {"ok": 1})
    tppr.forget(rest := twin(hosts, ["c", "good"], "rest"), root / "good-images")
    assert_same_sums(hosts.model, rest)


def test_the_sites_set_the_operating_point_as_their_pooled_images_would(hosts):
    files = sorted(hosts.root.glob("?/held/*.png"))
    pooled = write_table(hosts.root / "pooled.csv", [(f, f.stem.partition("-")[0]) for f in files])
    copy = shutil.copytree(hosts.model, hosts.root / "copy")
    hosts.heard.clear()
    found = evaluation.threshold(hosts.model, hosts.coordinator(), 10)
    assert sent(hosts, lambda order: header(order)["kind"] == "score") == [["masked", "seeds"]] * 3
    assert (found, found.defects) == (tppr.threshold(copy, pooled, miss_at_most=10), 21)
    assert tppr.info(hosts.root / "b/model").operating_point.threshold == found.threshold
    assert tppr.load(hosts.root / "b/model").predict(part(0, "red"), heat_maps=True)[0].peak

    across, here = hosts.evaluate(), tppr.evaluate(copy, pooled)
    for field in ("accuracy", "mean_average_precision", "macro_f1", "defect_detection"):
        assert getattr(across, field) == getattr(here, field)
    hosts.write_rules("a", 'classes = ["ok", "green", "red"]')
    assert hosts.evaluate().per_site["a"].images == 6
