"""What the web app keeps, deletes and refuses, without a browser."""

import io
import shutil
import zipfile
from functools import partial
from threading import Event

import httpx
import pytest
from helpers import counts, write_classes
from parts import assert_same_sums, write_marked, write_parts
from PIL import Image
from studio import running, until

import tppr
from tppr.apps.studio import launching
from tppr.model.lessons.workspace import workspace
from tppr.nn.encoders.encoder import Encoder


@pytest.fixture
def start(tmp_path, fine, monkeypatch):
    return partial(running, tmp_path / "model", fine, monkeypatch)


@pytest.fixture
def site(tmp_path):
    return write_classes(tmp_path / "site", {"red": 8, "blue": 8})


def test_only_its_own_page_with_the_secret_is_answered(start, tmp_path):
    with start() as app:
        link, origin = str(app.base_url), str(app.base_url.copy_with(path=""))
        for path in ("/", "/state", "/wrong/state", "/docs", f"{app.base_url.path[:-2]}/state"):
            assert httpx.get(origin + path, trust_env=False).status_code == 403
        for headers in (
            {"origin": "http://example.org"},
            {"origin": "null"},
            {"host": "example.org"},
            {"sec-fetch-site": "same-site"},
        ):
            assert app.post("teach", headers=headers).status_code == 403
        assert app.state()["jobs"] == []
        page = app.get(link, headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
        assert (page.status_code, page.headers["referrer-policy"]) == (200, "no-referrer")
        for path in ("../out.png", "a/../../out.png", "C:\\out.png", "", "a\0b", "x" * 300):
            refused = app.put(f"drops/{'0' * 16}", params={"path": path}, content=b"x")
            assert (refused.status_code, "Rename that file" in refused.text) == (422, True)
        assert app.put("drops/..%2E", params={"path": "a"}).status_code == 422
        assert app.post("remove", json={"ids": "all"}).json()["detail"].startswith("That cannot")
        assert (tmp_path / ".model.app").stat().st_mode & 0o077 == 0
        with pytest.raises(tppr.TpprError, match="in use by another"):
            tppr.app(tmp_path / "model")


def test_a_folder_of_other_things_is_refused(site, tppr_command):
    code, _, err = tppr_command("app", site)
    assert (code, "not a model folder" in err, len(list(site.parent.iterdir()))) == (1, True, 1)


def test_the_browser_is_not_given_the_secret_as_an_argument(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(launching.webbrowser, "open", opened.append)
    launching._open_in_browser("http://127.0.0.1:1/secret/", page := tmp_path / "open.html")
    assert until(lambda: opened) == [page.as_uri()]
    assert ("/secret/" in page.read_text(), page.stat().st_mode & 0o077) == (True, 0)


def test_a_lesson_is_that_of_the_command_and_leaves_no_image(start, site, fine, tmp_path):
    with start() as app:
        app.add(site / "red")
        app.add(site / "blue")
        assert app.job("teach")["state"] == "done"
        assert app.images() == {}
    tppr.learn(tmp_path / "twin", site, settings=fine)
    assert_same_sums(tmp_path / "model", tmp_path / "twin")
    left = [file.read_bytes() for file in (tmp_path / ".model.app").rglob("*") if file.is_file()]
    assert not any(mark in content for content in left for mark in (b"PNG", b"JFIF", b"000.png"))


def test_what_a_drop_may_be(start, site, tmp_path):
    write_classes(tmp_path / "split", {"train/green": 2})
    write_classes(tmp_path / "split", {"test/green": 1}, first=9)
    (site / "red/broken.png").write_bytes(b"\x89PNG\r\n\x1a\nno")
    loose = write_classes(tmp_path, {"white": 2}) / "white"
    with start() as app:
        job = app.add(tmp_path / shutil.make_archive(tmp_path / "site", "zip", site))
        assert any("'" not in text and "red/broken.png" in text for _, text in job["notes"])
        assert ".model.app" not in str(job)
        app.add(tmp_path / "split")
        app.add(*loose.iterdir())
        found = app.images()
        assert (found["red/000.png"]["label"], found["000.png"]["label"]) == (["red"], None)
        assert [name for name in found if found[name]["heldOut"]] == ["test/green/009.png"]
        assert "here already: 16" in str(app.add(site)["notes"])
        assert app.job("teach")["state"] == "done"
        assert sorted(app.images()) == ["000.png", "001.png", "test/green/009.png"]
    assert counts(tmp_path / "model") == {"blue": 8, "red": 8, "green": 2}


def test_an_ambiguous_drop_waits_for_its_reading(start, tmp_path):
    write_marked(tmp_path / "leaves", {"red": 2, "green": 2, "red;green": 2, "": 1})
    with start() as app:
        drop = app.upload(tmp_path / "leaves")
        assert "--multi-label" in app.job(f"drops/{drop}/add")["error"]
        app.post("choices", json={"multi_label": True})
        assert app.job(f"drops/{drop}/add")["state"] == "done"
        app.job("teach")
    assert counts(tmp_path / "model") == {"red": 4, "green": 4}


def test_corrections_outlast_a_restart_count_from_then_on_and_can_be_undone(start, site, tmp_path):
    (site / "red/003.png").rename(site / "blue/stray.png")
    with start() as app:
        app.post("choices", json={"keep": True})
        app.add(site)
        app.job("teach")
        found = app.images()
        assert max(found, key=lambda name: found[name]["doubt"]) == "blue/stray.png"
        app.post("labels", json={found["blue/stray.png"]["id"]: [" RED"]})
        app.post("labels", json={found["blue/000.png"]["id"]: ["grass, trees"]})  # another tab
    with start() as app:
        assert app.images()["blue/stray.png"]["edit"] == ["red"]
        app.job("apply")
        assert counts(tmp_path / "model") == {"red": 8, "blue": 7, "grass, trees": 1}
        app.job("undo")
        assert counts(tmp_path / "model") == {"red": 7, "blue": 9}
        assert app.images()["blue/stray.png"]["edit"] == ["red"]
        app.job("apply")
        app.post("remove", json={"ids": [image["id"] for image in found.values()]})
        app.add(site)
        assert app.images()["blue/stray.png"]["label"] == ["red"]


def test_a_command_beside_the_app_loses_nothing(start, site, fine, tmp_path):
    tppr.learn(model := tmp_path / "model", site, settings=fine)
    with start() as app:
        app.add(site)
        app.post("labels", json={app.images()["blue/000.png"]["id"]: ["red"]})
        with workspace(model):
            assert "in use by another" in app.job("apply")["error"]
        seen = app.state()["model"]["version"]
        tppr.rename(model, "red", "crimson")
        assert app.images()["blue/000.png"]["edit"] == ["crimson"]
        assert "changed meanwhile" in app.job("restore", version=seen)["error"]
        app.job("apply")
        tppr.learn(model, write_classes(tmp_path / "more", {"green": 2}))
        assert "cannot be undone" in app.job("undo")["error"]
    assert counts(model) == {"blue": 7, "crimson": 9, "green": 2}


def test_a_stopped_lesson_changes_nothing_and_a_correction_made_meanwhile_waits(
    start, site, tmp_path, monkeypatch
):
    passing, may_go_on, features = Event(), Event(), Encoder.features

    def held_up(*given):
        passing.set()
        may_go_on.wait(30)
        return features(*given)

    monkeypatch.setattr(Encoder, "features", held_up)
    with start() as app:
        app.add(site)
        first = app.images()["red/000.png"]["id"]
        for stops in (True, False):
            job = app.post("teach").json()["id"]
            assert passing.wait(30)
            app.post(f"jobs/{job}/stop") if stops else app.post("labels", json={first: ["blue"]})
            may_go_on.set()
            assert app.ended(job)["state"] == ("stopped" if stops else "done")
            assert ((tmp_path / "model").exists(), len(app.images())) == (
                (False, 16) if stops else (True, 1)
            )
            passing.clear()
            may_go_on.clear()
        may_go_on.set()
        assert app.images()["red/000.png"]["edit"] == ["blue"]


def test_features_outlast_a_lesson(start, site, fine, tmp_path, monkeypatch):
    tppr.learn(tmp_path / "model", site, settings=fine)
    with start() as app:
        app.add(write_classes(tmp_path / "later", {"green": 3}, first=20))
        assert {tuple(image["predicted"]) for image in app.images().values()} != {("green",)}
        monkeypatch.setattr("tppr.apps.studio.judge.Judge._encode", None)
        tppr.learn(tmp_path / "model", write_classes(tmp_path / "more", {"green": 5}))
        assert {tuple(image["predicted"]) for image in app.images().values()} == {("green",)}


def test_the_model_s_verbs(start, site, fine, tmp_path):
    tppr.learn(
        model := tmp_path / "model", write_classes(site, {"green": 4, "white": 2}), settings=fine
    )
    with start() as app:
        app.add(site / "blue")
        app.job("rename", names=["red"], into="warm")
        app.job("merge", names=["warm", "green"], into="warm")
        app.job("drop", names=["white"])
        app.job("restore", version=app.state()["model"]["version"])
        app.job("forget", ids=[app.images()["blue/000.png"]["id"]])
        app.job(f"drops/{app.upload(site / 'white', site / 'blue/001.png')}/forget")
        assert (counts(model), len(app.images())) == ({"blue": 6, "warm": 12}, 6)
        assert "no class 'nope'" in app.job("drop", names=["nope"])["error"]
        export = f"exports/{app.job('export/folder')['result']}"
        zipfile.ZipFile(io.BytesIO(app.get(export).content)).extractall(tmp_path / "shipped")
        assert tppr.info(tmp_path / "shipped/model").predict_only
        until(lambda: app.get(export).status_code == 404)


def test_the_operating_point_is_that_of_the_command(start, fine, tmp_path):
    tppr.learn(
        model := tmp_path / "model",
        write_parts(tmp_path / "good", {"ok": 12}),
        good="ok",
        settings=fine,
    )
    held = write_parts(write_parts(tmp_path / "held", {"ok": 10}, 50), {"faint": 15, "red": 5}, 70)
    expected = tppr.threshold(shutil.copytree(model, tmp_path / "twin"), held, miss_at_most=10)
    with start() as app:
        app.add(held)
        app.add(tmp_path / "good")
        full = f"images/{app.images()['red/70.png']['id']}/full"
        plain, laid = (
            Image.open(io.BytesIO(app.get(full, params={"heat": h}).content)) for h in (0, 1)
        )
        assert (plain.size, plain.tobytes() != laid.tobytes()) == (laid.size, True)
        (point,) = (each for each in app.get("trade-offs").json() if each["miss_at_most"] == 10)
        assert (point["misses"], point["false_alarms"]) == (expected.misses, expected.false_alarms)
        app.job("operating-point", version=app.state()["model"]["version"], miss_at_most=10)
    assert tppr.info(model).operating_point.threshold == expected.threshold
