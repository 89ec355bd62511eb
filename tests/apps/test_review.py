"""The page of `review`, also in a browser."""

import json
import re
import shutil

import pytest
from browser import as_on_a_phone, chromium, click, overflow, press, texts, wait_for
from helpers import counts, write_classes
from hosts import write_digits
from parts import part, write_marked
from selenium.webdriver.support.select import Select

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
        assert f"blue/stray.png\nModel: {ODD}" in texts(page, "figcaption")[0]
        assert page.execute_script("return document.images[0].naturalWidth")

        press(page, "The model is right")
        page.refresh()
        assert "Was: blue" in texts(page, "figure.changed")[0]
        press(page, "Save corrections (1)")
        wait_for(page, (tmp_path / "corrections.csv").exists)

        click(page, "Show more")
        assert len(texts(page, "figure")) == 80
        click(page, "Confusions")
        assert sorted(texts(page, "td button")) == ["1", "39", "40"]
        page.find_element("css selector", "td button.wrong").click()
        assert len(texts(page, "figure")) == len(texts(page, "figure.changed")) == 1

    learned = tppr.learn(model, tmp_path / "corrections.csv", relabel=True)
    assert {known.name: known.images for known in learned.classes} == {ODD: 40, "blue": 40}
    with chromium(tmp_path) as page:  # the folders are as they were
        page.get(tppr.review(model, site, tmp_path / "review.html").as_uri())
        assert texts(page, "#save") == ["Save corrections (0)"]
        assert texts(page, "h2") == ["The model disputes the first 0 of these labels"]


def corrected(page, folder, labels):
    """By the file's name. Returns the saved table."""
    click(page, "All")
    for name, label in labels.items():
        Select(
            page.find_element("css selector", f"select[aria-label$='{name}']")
        ).select_by_visible_text(label)
    page.find_element("id", "save").click()
    wait_for(page, (folder / "corrections.csv").exists)
    return folder / "corrections.csv"


def test_a_corrected_test_image_is_not_taught_and_its_new_label_counts(tiny, tmp_path):
    site = write_classes(tmp_path / "site", {"train/red": 6, "train/blue": 6})
    write_classes(site, {"test/red": 2, "test/blue": 2, "test/white": 1}, first=10)
    (site / "test/red/010.png").rename(site / "test/blue/stray.png")
    tppr.learn(model := tmp_path / "model", site, settings=tiny)
    assert tppr.evaluate(model, site).accuracy == 75
    with chromium(tmp_path) as page:
        page.get(tppr.review(model, site, tmp_path / "review.html").as_uri())
        table = corrected(page, tmp_path, {"stray.png": "red"})
        assert any("white/010.png" in text for text in texts(page, "figcaption"))
    tppr.learn(model, table, relabel=True)
    tppr.rename(model, "red", "crimson")
    assert (counts(model), tppr.evaluate(model, site).accuracy) == ({"blue": 6, "crimson": 6}, 100)
    images = images_on(tppr.review(model, site, tmp_path / "review.html"))
    assert [image["label"] for image in images if "stray" in image["name"]] == [["crimson"]]
    (site / "test/blue/stray.png").rename(site / "test/white/stray.png")  # the folder's word again
    assert tppr.evaluate(model, site).unknown_classes == {"white": 2}
    assert tppr.evaluate(model, site).images == 3


def test_any_name_of_a_class_survives_the_table(tiny, tmp_path):
    names = ["grass, trees", "Crop; winter", "NA", "grass", "trees", "Crop", "-", "007"]
    site = write_classes(tmp_path / "site", {"red": 8})
    for place, name in enumerate(names):
        write_classes(site, {name: 1}, first=10 + place)
    tppr.learn(model := tmp_path / "model", site, settings=tiny)
    with chromium(tmp_path) as page:
        page.get(tppr.review(model, site, tmp_path / "review.html").as_uri())
        table = corrected(page, tmp_path, {f"red/{n:03}.png": name for n, name in enumerate(names)})
    tppr.learn(model, table, relabel=True)
    assert counts(model) == dict.fromkeys(names, 2)


def test_a_wide_photo_and_forty_classes_can_be_judged(tiny, tmp_path):
    for number in range(40):
        (folder := tmp_path / f"site/class number {number}").mkdir(parents=True)
        part(number, size=(900, 300)).save(folder / "wide.jpg")
    tppr.learn(model := tmp_path / "model", tmp_path / "site", settings=tiny)
    with chromium(tmp_path) as page:
        page.get(tppr.review(model, tmp_path / "site", tmp_path / "review.html").as_uri())
        page.find_element("css selector", "button.picture").click()
        shown = page.find_element("css selector", "dialog img")
        assert [shown.get_property(f"natural{side}") for side in ("Width", "Height")] == [900, 300]
        click(page, "Close")
        as_on_a_phone(page)
        click(page, "Confusions")
        assert (len(texts(page, ".matrix tbody tr")), overflow(page)) == (40, 0)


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
        (None, None, True)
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
        assert "red;green-0.png\nModel: " in texts(page, "figcaption")[0]
        assert "Reject: defect score" in texts(page, "figcaption")[0]
        page.find_element("css selector", "figure input[value=green]").click()
        page.find_element("css selector", "button.picture").click()
        plain = (picture := page.find_element("css selector", "dialog img")).get_attribute("src")
        click(page, "Heat map")
        assert picture.get_attribute("src") != plain
        click(page, "Close")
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
