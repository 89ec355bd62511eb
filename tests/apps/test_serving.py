"""`serve`, on loopback."""

import io
import json
import logging
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event, Thread

import httpx
import pytest
import uvicorn
from browser import chromium, texts, wait_for
from helpers import write_classes
from parts import part, write_parts
from PIL import Image

import tppr
from tppr.apps import routes, serving


@pytest.fixture
def model(default_model, tmp_path):
    return shutil.copytree(default_model, tmp_path / "model")


@pytest.fixture
def photo(default_model):
    return default_model.parent / "site/red/000.png"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def serve(model, monkeypatch):
    monkeypatch.setattr(serving, "_SECONDS_BETWEEN_LOOKS", 0.02)
    monkeypatch.delenv("TPPR_TOKEN", raising=False)
    started, run = [], uvicorn.Server.run
    monkeypatch.setattr(uvicorn.Server, "run", lambda *given: started.append(given) or run(*given))

    @contextmanager
    def running(**options):
        thread = Thread(target=tppr.serve, args=(model,), kwargs={"port": 0} | options)
        thread.start()
        until(lambda: started or not thread.is_alive())
        server, (listener,) = started.pop()
        address = "http://{}:{}".format(*listener.getsockname())
        try:
            with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()

    return running


def post(client, *contents, **options):
    files = [("file", (f"{place}.png", content)) for place, content in enumerate(contents)]
    return client.post("/predict", files=files, **options)


def test_the_routes_answer_as_the_commands_do(serve, tppr_command, model, photo):
    with serve() as client:
        assert client.base_url.host == "127.0.0.1"
        assert client.get("/health").status_code == 200
        described = json.loads(tppr_command("info", model, "--format", "json").out)
        assert client.get("/model").json() == described
        (expected,) = json.loads(tppr_command("predict", model, photo, "--format", "json").out)
        assert post(client, photo.read_bytes()).json() == [expected | {"path": "0.png"}]
        found = post(client, *[photo.read_bytes()] * 2, params={"top": 2}).json()
        assert [row["path"] for row in found] == ["0.png", "0.png", "1.png", "1.png"]
        assert client.get("/openapi.json").json()["paths"].keys() == {
            "/predict",
            "/model",
            "/health",
        }


def test_serving_leaves_the_callers_log_file_open(serve, tmp_path):
    with closing(logging.FileHandler(tmp_path / "caller.log")) as handler, serve():
        assert handler.stream is not None


def test_bad_requests_get_their_reason(serve, photo, monkeypatch):
    monkeypatch.setattr(routes, "MOST_BYTES", 20_000)
    monkeypatch.setattr(routes, "MOST_FILES", 2)
    Image.new("1", (8000, 8000)).save(vast := io.BytesIO(), "PNG")
    chunks = iter(
        [b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', bytes(30_000)]
    )
    form = {"content-type": "multipart/form-data; boundary=b"}
    with serve() as client:
        for answer, status, reason in [
            (post(client, photo.read_bytes(), b"text"), 422, "'1.png': not a known image"),
            (post(client, photo.read_bytes()[:90]), 422, "damaged"),
            (post(client, vast.getvalue()), 422, "50 megapixels"),
            (client.post("/predict"), 422, "file"),
            (post(client, *[photo.read_bytes()] * 3), 413, "2 files"),
            (post(client, bytes(30_000)), 413, "MB"),
            (client.post("/predict", content=chunks, headers=form), 413, "MB"),
            (client.get("/model", headers={"host": "rebound.example"}), 403, "localhost"),
        ]:
            assert (answer.status_code, reason in answer.text) == (status, True)


def test_more_files_than_the_form_parser_takes_are_too_many(serve):
    with serve() as client:
        assert post(client, *[b"x"] * 1001).status_code == 413


def test_a_full_queue_refuses_at_once_and_a_stalled_upload_loses_its_place(
    serve, photo, monkeypatch
):
    monkeypatch.setattr(routes, "MOST_WAITING", 1)
    monkeypatch.setattr(routes, "_SECONDS_TO_UPLOAD", 1.5)
    with (
        serve() as client,
        socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled,
    ):
        stalled.sendall(
            b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        )
        assert client.get("/health").status_code == 200
        assert post(client, photo.read_bytes()).status_code == 429
        assert b" 408 " in stalled.recv(99)
        until(lambda: post(client, photo.read_bytes()).status_code == 200)


def test_a_new_version_is_taken_up_without_a_lost_request_and_a_damaged_one_is_not(
    serve, model, photo, tmp_path, caplog
):
    done = Event()

    def ask(client):
        statuses = set()
        while not done.wait(0.01):
            statuses.add(post(client, photo.read_bytes()).status_code)
        return statuses

    with serve() as client, ThreadPoolExecutor(2) as threads:
        asking = [threads.submit(ask, client) for _ in range(2)]
        try:
            tppr.learn(model, write_classes(tmp_path / "later", {"yellow": 4}))
            until(lambda: len(client.get("/model").json()["classes"]) == 4)
            card = json.loads((model / "model.json").read_text())
            (
                model / f"classifier-{card['previous']['sha256']['classifier'][:12]}.safetensors"
            ).unlink()
            (model / "model.json").write_text(json.dumps(card["previous"]))
            until(lambda: "is missing" in caplog.text)
            assert len(client.get("/model").json()["classes"]) == 4
        finally:
            done.set()
    assert [asker.result() for asker in asking] == [{200}] * 2


def test_any_other_address_needs_a_token_before_anything_listens(model, monkeypatch):
    monkeypatch.delenv("TPPR_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It listens"))
    for host in ("0.0.0.0", "::", "", "clinic.example"):
        with pytest.raises(tppr.TpprError, match="Set TPPR_TOKEN"):
            tppr.serve(model, host=host)


def test_a_port_in_use_is_named(tppr_command, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = tppr_command("serve", model, "--port", taken.getsockname()[1])
    assert (code, "Cannot listen on 127.0.0.1" in err) == (1, True)


def test_the_page_classifies_a_photo_once_it_has_the_token(serve, model, photo, tmp_path):
    tppr.rename(model, "red", "<b>red</b>")
    with serve(token="secret") as client, chromium(tmp_path) as page:
        assert client.get("/health").status_code == 200
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": b"Bearer \xe9"}):
            assert client.get("/model", headers=headers).status_code == 401
        page.get(str(client.base_url))
        page.find_element("id", "files").send_keys(str(photo))
        wait_for(page, lambda: "needs its token" in "".join(texts(page, "figcaption")))
        page.find_element("id", "token").send_keys("secret")
        page.find_element("id", "files").send_keys(str(photo))  # the same one again
        wait_for(page, lambda: texts(page, "figcaption")[0].startswith("<b>red</b>: "))
        page.execute_script(
            "const dataTransfer = new DataTransfer();"
            "dataTransfer.items.add(new File([new Uint8Array(arguments[0])], 'dropped.png'));"
            "dispatchEvent(new DragEvent('drop', { dataTransfer }));",
            list(photo.read_bytes()),
        )
        wait_for(page, lambda: texts(page, "figcaption")[0].startswith("<b>red</b>: "))


def test_heat_maps_come_on_request_and_the_page_shows_them(serve, model, fine, tmp_path):
    shutil.rmtree(model)
    tppr.learn(model, write_parts(tmp_path / "site", {"ok": 20}), good="ok", settings=fine)
    part(50, "yellow").save(photo := tmp_path / "photo.png")
    with serve() as client, chromium(tmp_path) as page:
        (plain,), (mapped,) = (
            client.post(
                "/predict", params={"heat_maps": asked}, files={"file": photo.read_bytes()}
            ).json()
            for asked in (False, True)
        )
        assert (plain["reject"], "heat_map" in plain, min(mapped["peak"]) >= 20) == (
            True,
            False,
            True,
        )
        page.get(str(client.base_url))
        page.find_element("id", "files").send_keys(str(photo))
        wait_for(page, lambda: "Reject" in "".join(texts(page, "figcaption")))
        assert page.find_element("css selector", "img").get_attribute("src") == mapped["heat_map"]
