"""The page of `review`, also in a browser."""

import json
import re
import shutil

import pytest
from browser import chromium, texts, wait_for
from helpers import write_classes
from hosts import write_digits
from parts import write_marked
from selenium.webdriver import ActionChains, Keys

import tppr
from tppr.apps import reviewing

ODD = '=<img src=x onerror=alert(1)>"<!--<script>'


def images_on(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page.read_text())[1])[
        "images"
    ]


@pytest.fixture
def mistaken(tiny, tmp_path):
    """One red picture was taught under the name of the blue ones."""
    site = write_classes(tmp_path / "site", {"red": 40, "blue": 40})
    (site / "red/003.png").rename(site / "blue/stray.png")
    (site / "red").rename(site / ODD)
    tppr.learn(tmp_path / "model", site, settings=tiny)
    return tmp_path / "model", site


def test_a_label_is_corrected_by_keyboard_and_learned(tppr_command, mistaken, tmp_path):
    model, site = mistaken
    code, _, err = tppr_command("review", model, site, "--out", tmp_path / "review.html")
    assert (code, "holds real images" in err) == (0, True)
    with chromium(tmp_path) as page:
        page.get((tmp_path / "review.html").as_uri())
        assert "holds real images" in texts(page, ".warning")[0]
        assert len(texts(page, "figure")) == 60
        assert f"blue/stray.png\nLabel: blue\nModel: {ODD}" in texts(page, "figcaption")[0]
        assert page.execute_script(
            "return [...document.images].every((image) => image.naturalWidth)"
        )

        keys = [Keys.TAB] * 7 + [Keys.ENTER]  # the five of the bar, a picture's list, its button
        ActionChains(page).send_keys(*keys).perform()
        back = ActionChains(page).key_down(Keys.SHIFT).send_keys(Keys.TAB * 2).key_up(Keys.SHIFT)
        back.send_keys(Keys.ENTER).perform()
        wait_for(page, (tmp_path / "corrections.csv").exists)

        page.find_element("id", "more").click()
        assert len(texts(page, "figure")) == 80
        page.find_element("id", "confusions").click()
        assert sorted(texts(page, "td button")) == ["1", "39", "40"]
        page.find_element("css selector", "td button:not(.right)").click()
        assert len(texts(page, "figure")) == len(texts(page, "figure.changed")) == 1

    learned = tppr.learn(model, tmp_path / "corrections.csv", relabel=True)
    assert {known.name: known.images for known in learned.classes} == {ODD: 40, "blue": 40}


def test_taught_images_are_judged_without_their_own_labels(tiny, tmp_path):
    site = write_digits(tmp_path / "site", {0: 10, 1: 10}, 0)
    min((site / "digit 0").iterdir()).rename(site / "digit 1" / "wrong.png")
    tppr.learn(tmp_path / "model", site, settings=tiny)
    images = images_on(tppr.review(tmp_path / "model", site, tmp_path / "review.html"))
    (judged,) = (image for image in images if image["name"].endswith("wrong.png"))
    assert tppr.predict(tmp_path / "model", judged["name"])[0].label == "digit 1"
    tppr.forget(tmp_path / "model", site / "digit 1" / "wrong.png")
    assert tppr.predict(tmp_path / "model", judged["name"])[0].label == "digit 0"
    assert judged["doubt"] > 0


@pytest.mark.parametrize("kind", ["default_model", "taught_model"])
def test_unlabelled_folders_and_archives(request, tmp_path, kind):
    model = request.getfixturevalue(kind)
    loose = write_classes(tmp_path, {"white": 3}) / "white"
    images = images_on(tppr.review(model, loose, tmp_path / "loose.html"))
    assert [(image["label"], image["doubt"], bool(image["cell"])) for image in images] == [
        (-1, None, True)
    ] * 3
    archive = shutil.make_archive(tmp_path / "site", "zip", model.parent / "site")
    assert {
        image["cell"] for image in images_on(tppr.review(model, archive, tmp_path / "z.html"))
    } == {None}


def test_what_review_refuses(default_model, tmp_path, monkeypatch):
    site = default_model.parent / "site"
    with pytest.raises(tppr.TpprError, match=r"give an \.html file"):
        tppr.review(default_model, site, site / "red/000.png")
    monkeypatch.setattr(reviewing, "MOST_IMAGES", 35)
    with pytest.raises(tppr.TpprError, match="36 images, and one page holds 35"):
        tppr.review(default_model, site, tmp_path / "review.html")


def test_several_labels_are_corrected_beside_defect_scores_and_heat_maps(fine, tmp_path):
    table = write_marked(tmp_path / "site", {"ok": 12, "red": 12, "green": 12, "red;green": 12})
    table.write_text(table.read_text().replace('-0.png","red;green"', '-0.png","red"'))
    tppr.learn(model := tmp_path / "model", table, multi_label=True, good="ok", settings=fine)
    with chromium(tmp_path) as page:
        page.get(tppr.review(model, table, tmp_path / "review.html").as_uri())
        assert "red;green-0.png\nLabel: red\n" in texts(page, "figcaption")[0]
        assert "Reject: defect score" in texts(page, "figcaption")[0]
        page.find_element("css selector", "figure input[value=green]").click()
        plain = (picture := page.find_element("css selector", "figure img")).get_attribute("src")
        page.find_element("id", "maps").click()
        assert picture.get_attribute("src") != plain
        page.find_element("id", "defects").click()
        assert texts(page, "h2") == ["The model rejects the first 36"]
        page.find_element("id", "save").click()
        wait_for(page, (tmp_path / "corrections.csv").exists)
    learned = tppr.learn(model, tmp_path / "corrections.csv", relabel=True)
    assert {known.name: known.images for known in learned.classes} == {
        "ok": 12,
        "red": 24,
        "green": 24,
    }
