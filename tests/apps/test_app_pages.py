"""The web app in a browser."""

import shutil
from contextlib import contextmanager

import pytest
from browser import as_on_a_phone, chromium, click, overflow, press, shows, texts, wait_for
from helpers import counts, write_classes
from hosts import Hosts, add_month, write_held_out
from parts import part, write_marked, write_parts
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from studio import running

import tppr
from tppr.deployment.flower import superlink
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.options import SiteOptions
from tppr.model.inference import predictor

ODD = "<img src=x onerror=alert(1)>"


@pytest.fixture
def opened(tmp_path, fine, monkeypatch):
    @contextmanager
    def open_app(folder=tmp_path / "model"):
        with running(folder, fine, monkeypatch) as app, chromium(tmp_path) as page:
            page.get(str(app.base_url))
            yield page

    return open_app


def give(page, id, *paths):
    wait_for(page, lambda: page.find_elements("id", id))[0].send_keys("\n".join(map(str, paths)))


def name(page, text):
    wait_for(page, lambda: page.find_elements("css selector", "dialog input"))[0].clear()
    page.find_element("css selector", "dialog input").send_keys(text, Keys.ENTER)


def settled(page):
    wait_for(page, lambda: page.execute_script("return !store.state.unjudged && !store.isBusy"))


def test_from_nothing_to_a_corrected_model_and_its_answers(opened, tmp_path, monkeypatch):
    site = write_classes(tmp_path / "site", {"red": 12, "blue": 12})
    (site / "red/003.png").rename(site / "blue/stray.png")
    loose = write_classes(tmp_path, {"green": 3}) / "green"
    with opened() as page:
        shows(page, "Start a model")
        page.find_element("css selector", "input[webkitdirectory]").send_keys(str(site))
        shows(page, "Added 24 images")
        give(page, "to-teach", *loose.iterdir())
        click(page, "Label all")
        name(page, ODD)
        shows(page, "Teach 27 images")
        assert texts(page, "h3") == [ODD, "blue", "red"]
        click(page, "Keep the images")
        press(page, "Teach 27 images")
        shows(page, "Nothing is waiting")

        click(page, "Review")
        shows(page, "disputes the first 1 of")
        settled(page)
        assert "stray.png" in texts(page, "figcaption")[0]
        press(page, "The model is right")
        shows(page, "Apply 1 correction")
        page.refresh()
        click(page, "Apply 1 correction")
        shows(page, "Applying the corrections: done")
        assert counts(tmp_path / "model") == {"blue": 12, "red": 12, ODD: 3}
        click(page, "Undo")
        shows(page, "Apply 1 correction")
        assert counts(tmp_path / "model")["blue"] == 13

        part(0, "yellow").save(tmp_path / "strange.png")
        pair = tppr.predict(tmp_path / "model", [site / "red/000.png", tmp_path / "strange.png"])
        monkeypatch.setattr(predictor, "THRESHOLD", sum(each.familiarity for each in pair) / 2)
        click(page, "Model")
        click(page, ODD)
        click(page, "Rename")
        name(page, "green")
        shows(page, f"Renamed '{ODD}' to 'green'")
        click(page, "As a folder")
        wait_for(page, (tmp_path / "model.zip").exists)

        click(page, "Try")
        (tmp_path / "notes.png").write_text("no picture")
        give(page, "files", site / "red/000.png", tmp_path / "strange.png", tmp_path / "notes.png")
        wait_for(page, lambda: "not a known image" in "".join(texts(page, "figcaption")))
        _, strange, known = texts(page, "figcaption")
        assert (known.startswith("red: "), strange.startswith("Not recognised")) == (True, True)
        assert not any(label in strange for label in ("red:", "blue", "green"))


def test_many_are_labelled_at_once_and_a_picture_is_enlarged(opened, fine, tmp_path):
    tppr.learn(
        tmp_path / "model",
        write_parts(tmp_path / "site", {"ok": 12, "red": 6}),
        good="ok",
        settings=fine,
    )
    held = write_parts(write_parts(tmp_path / "held", {"ok": 4}, 50), {"red": 10}, 60)
    new = write_parts(tmp_path / "new", {"red": 3, "blue": 2}, first=80)
    with opened() as page:
        click(page, "Review")
        give(page, "to-review", shutil.make_archive(held, "zip", held))
        shows(page, "Added 14 images")

        for kind, action in (("red", "Accept the guesses"), ("blue", "Label as")):
            give(page, "to-review", *(new / kind).iterdir())
            shows(page, f"Added {len(list((new / kind).iterdir()))} images")
            settled(page)
            click(page, "No label yet")
            if kind == "red":
                click(page, "Select all")
            for file in ("80.png", "81.png") if kind == "blue" else ():
                page.find_elements("css selector", f"input[aria-label='Select {file}']")[-1].click()
            click(page, action)
        name(page, "blue")
        shows(page, "Apply 5 corrections")

        click(page, "Enlarge")
        click(page, "Heat map")
        shown = page.find_element("css selector", "dialog img")
        first = shown.get_attribute("src")
        ActionChains(page).send_keys(Keys.ARROW_RIGHT).perform()
        wait_for(
            page, lambda: shown.get_property("complete") and shown.get_property("naturalWidth")
        )
        assert (first.endswith("heat=true"), shown.get_attribute("src") != first) == (True, True)
        ActionChains(page).send_keys(Keys.ESCAPE).perform()
        click(page, "Apply 5 corrections")
        shows(page, "Applying the corrections: done")
        assert counts(tmp_path / "model") == {"ok": 12, "red": 9, "blue": 2}

        click(page, "Model")
        shows(page, "Use this point")
        page.find_element("id", "misses").send_keys(Keys.END)
        shows(page, "50 %")
        click(page, "Use this point")
        shows(page, "set to miss at most 50 %")

        as_on_a_phone(page)
        dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        page.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
        assert "(20, 24, 30" in page.find_element("tag name", "body").value_of_css_property(
            "background-color"
        )
        for tab, text in {
            "Teach": "Teach 14",
            "Review": "All",
            "Model": "Export",
            "Try": "Drop",
        }.items():
            page.get(f"{page.current_url.partition('#')[0]}#{tab}")
            shows(page, text)
            assert overflow(page) == 0


def test_a_source_s_question_is_answered_with_a_button(opened, tmp_path):
    write_marked(tmp_path / "leaves", {"ok": 4, "red": 2, "green": 2, "red;green": 2})
    with opened() as page:
        give(page, "to-teach", *(tmp_path / "leaves").iterdir())
        click(page, "Allow several labels")
        shows(page, "Added 10 images")
        click(page, "Options")
        Select(page.find_element("id", "good")).select_by_value("ok")
        wait_for(page, lambda: page.execute_script("return store.state.choices.good"))
        click(page, "Teach 10 images")
        shows(page, "Teaching: done")
    info = tppr.info(tmp_path / "model")
    assert (info.multi_label, info.good, len(info.classes)) == (True, "ok", 3)


def test_an_app_that_has_stopped_is_said_to_have(tmp_path, fine, monkeypatch):
    with chromium(tmp_path) as page:
        with running(tmp_path / "model", fine, monkeypatch) as app:
            page.get(str(app.base_url))
            shows(page, "Start a model")
        shows(page, "start it again and open the link")


def test_the_operator_s_folder_and_a_site_s(opened, fine, tmp_path, monkeypatch):
    add_month(tmp_path, 0)
    write_held_out(tmp_path)
    hosts = Hosts(tmp_path, fine)
    hosts.restart("a", held_out=str(tmp_path / "held-out/a"))
    hosts.folder.save(hosts.roster)
    late = SiteFolder.create(tmp_path / "late", hosts.folder.path / "invitation.json", ODD)
    with opened(hosts.folder.path) as page:
        shows(page, "No site can connect now")
        give(page, "request", tmp_path / "late/request.json")
        shows(page, f"Admit {ODD}?")
        assert texts(page, "dialog code") == [late.request.fingerprint]
        click(page, "Admit")
        click(page, f"Revoke {ODD}")
        click(page, "Revoke")
        shows(page, "revoked")
        assert list(hosts.folder.roster().admitted) == ["a", "b", "c"]

        monkeypatch.setattr("tppr.deployment.flower.hosting.is_running", lambda _: True)
        monkeypatch.setattr(
            superlink, "coordinating", contextmanager(lambda *_: (yield hosts.coordinator()))
        )
        click(page, "Teach the sites")
        shows(page, "Teaching at the sites: done")
        click(page, "Evaluate at the sites")
        shows(page, "of 30 images")
        click(page, "Model")
        shows(page, "untested")

    SiteOptions(str(write_classes(tmp_path / "a-images", {"white": 2}))).keep_in(
        SiteFolder(tmp_path / "a")
    )
    with opened(tmp_path / "a") as page:
        shows(page, "Safe to delete\n21")
        for text in (
            "Waiting to be taught\n2",
            "4 classes after 1 lesson",
            "stopped",
            "masked among 3",
        ):
            shows(page, text)
        click(page, "Model")
        shows(page, "Export")
        assert "Rename" not in texts(page, "body")[0]
