"""nginx, Flower's SuperLink and three sites as real processes: `make test-deploy`."""

import http.client
import json
import shutil
import signal
import socket
import ssl
from pathlib import Path

import pytest
import studio
import torch
from helpers import files_of
from hosts import (
    SITES,
    add_month,
    assert_same_model,
    learn_in_one_process,
    let_all_hold_out,
    write_digits,
    write_held_out,
)
from loopback import Loopback, family_of, wait_until

import tppr
from tppr.deployment import LOGIN_HEADER
from tppr.deployment.flower import hosting
from tppr.deployment.flower.superlink import coordinating
from tppr.deployment.operator.coordinator import Rules, Step
from tppr.deployment.protocol import credentials, messages
from tppr.storage.model_folder import read_card

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts") / "it's $here; {too}"
    add_month(root, 0)
    write_held_out(root)
    with Loopback(root) as hosts:
        hosts.create_site("a")  # one is admitted before the start, the others after it
        hosts.start()
        for site in SITES[1:]:
            hosts.create_site(site)
        for site in SITES:
            join(hosts, site)
        yield hosts


def join(hosts, site):
    return hosts.join(site, "--held-out", f"held-out/{site}")


@pytest.fixture
def hosts(running):
    """Three sites online with their first images, and no model anywhere."""
    root = running.root
    running.clear_models()
    for folder in [*root.glob("[abc]-images"), *root.glob("*/lessons/forgotten")]:
        shutil.rmtree(folder)
    add_month(root, 0)
    wait_until(lambda: all(running.statuses()[site] == "online" for site in SITES))
    return running


def assert_as_in_one_process(hosts, settings, tolerance=1e-6):
    assert_same_model(hosts.folder.model, learn_in_one_process(hosts.root, settings), tolerance)
    for site in SITES:
        assert read_card(hosts.root / site / "model").sha256 == {
            "classifier": read_card(hosts.folder.model).sha256["classifier"]
        }


@pytest.mark.parametrize("method", ["totals", "frozen", "moments", "tppr"])
def test_two_tasks_give_every_site_the_model_of_one_process(hosts, learn_settings, method):
    settings = learn_settings | {"method": method, "rounds": 2}
    only_sums = method in ("totals", "frozen")
    for month in range(2):
        add_month(hosts.root, month)
        # Masks round what a method that trains sends.
        learning = hosts.learn(settings, "--quorum=3", *["--no-masks"] * (not only_sums))
        assert "digit 3" in learning.finish()
        assert ("Summing: " if only_sums else "Round 1/") in learning.err
        assert_as_in_one_process(hosts, settings)

    pooled = hosts.root / "pooled"
    at_site, in_one = (tppr.predict(hosts.root / model, pooled) for model in ("c/model", "twin"))
    assert [answer.label for answer in at_site] == [answer.label for answer in in_one]
    result = hosts.evaluate()
    assert (result["images"], list(result["per_site"])) == (90, list(SITES))
    assert result["accuracy"] == tppr.evaluate(hosts.root / "twin", pooled).accuracy

    at_server = [*files_of(hosts.folder.path).values(), learning.err.encode()]
    assert not any(b"private-scan" in content for content in at_server)


def test_masked_sums_give_the_same_model_and_accuracy(hosts, learn_settings):
    settings = learn_settings | {"method": "moments", "rounds": 1}
    let_all_hold_out(hosts.root)
    hosts.learn(settings, "--masked").finish()
    assert_as_in_one_process(hosts, settings, 5e-3)  # fixed point rounds too
    result = hosts.evaluate("--masked")
    in_one = tppr.evaluate(hosts.root / "twin", hosts.root / "pooled")
    assert (result["accuracy"], result["per_site"]) == (in_one.accuracy, {})


def test_replies_of_several_pieces_pass_and_excessive_ones_do_not(hosts, learn_settings):
    settings = learn_settings | {"method": "frozen", "frozen.random_features": 1400}  # 8 MB a reply
    hosts.learn(settings, "--quorum=3").finish()
    assert_as_in_one_process(hosts, settings)

    card = read_card(hosts.folder.model)
    survey = messages.Survey(
        settings=settings | {"min_count": 1},
        encoder_sha256=card.backbone.sha256,
        number=0,
        standing=messages.Standing(),
    )
    payload = messages.pack(survey, {"digests": torch.zeros(0)})
    with (
        coordinating(hosts.folder, Rules(300)) as coordinator,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("tppr.deployment.flower.superlink._ENVELOPE_BYTES", 0)
        absences = coordinator.ask(
            Step("Surveying", lambda _: payload, pytest.fail, limit=300), ["a"], 0
        )
    assert "larger than" in absences["a"]
    assert coordinator.bytes_up == 0


def test_a_killed_site_comes_back_and_counts_once(hosts, learn_settings):
    settings = learn_settings | {"method": "moments", "rounds": 2}
    learning = hosts.learn(settings, "--quorum=3", "--no-masks").wait_for("Round 2/4: a, b, c")
    hosts.sites["b"].end(signal.SIGKILL, whole_family=True)
    join(hosts, "b")
    learning.finish()
    assert "Answered round 4" in hosts.sites["b"].err
    assert "Answered round 1" not in hosts.sites["b"].err
    assert_as_in_one_process(hosts, settings)


def test_a_missing_site_is_named_or_left_out_as_the_quorum_says(hosts, learn_settings):
    settings = learn_settings | {"method": "frozen"}
    hosts.sites["c"].end()
    try:
        failed = hosts.learn(settings, "--quorum=3", "--timeout=45")
        failed.finish(code=1)
        assert "cannot finish: 'c' is offline" in failed.err
        assert not hosts.folder.model.exists()
        hosts.learn(settings, "--timeout=45").finish()
        assert_same_model(hosts.folder.model, learn_in_one_process(hosts.root, settings, "ab"))
    finally:
        join(hosts, "c")


def status_of(hosts, site):
    return json.loads(hosts.spawn("site", "status", site, "--format=json").finish())


def state_of(model):
    return read_card(model).sha256["state"]


def test_a_masked_lesson_outlives_a_killed_site_which_gets_the_model_on_its_return(hosts, tiny):
    try:
        learning = hosts.learn(tiny).wait_for("Passing the images: a, b, c")
        hosts.sites["c"].end(signal.SIGKILL, whole_family=True)
        learning.finish()
        assert "Beginning the task again with a, b" in learning.err
        assert state_of(hosts.folder.model) == state_of(
            learn_in_one_process(hosts.root, tiny, "ab")
        )
        assert status_of(hosts, "c")["connection"] == "stopped"
    finally:
        join(hosts, "c")
    hosts.sites["c"].wait_for("knows 3 classes")
    found = status_of(hosts, "c")
    assert (found["connection"], found["images_waiting"]) == ("connected", 6)
    assert found["model"] == status_of(hosts, "a")["model"]


def test_a_correction_counts_once_though_its_site_and_the_lesson_are_killed(hosts, tiny):
    hosts.learn(tiny, "--quorum=3").finish()
    twin = learn_in_one_process(hosts.root, tiny)
    gone, moved = (hosts.root / name / "digit 1" for name in ("gone", "moved"))
    for folder in (gone, moved):
        folder.mkdir(parents=True)
        shutil.move(min((hosts.root / "a-images/digit 0").iterdir()), folder)
    hosts.spawn("site", "forget", "a", "gone").finish()
    hosts.spawn("site", "relabel", "a", "moved").finish()

    hosts.learn(tiny, "--quorum=3").wait_for("Summing: a, b, c").end(signal.SIGKILL)
    learning = hosts.learn(tiny, "--quorum=3").wait_for("Passing the images: a")
    hosts.sites["a"].end(signal.SIGKILL, whole_family=True)
    join(hosts, "a")
    learning.finish()
    tppr.forget(twin, gone)
    tppr.learn(twin, moved.parent, relabel=True)
    assert state_of(hosts.folder.model) == state_of(twin)
    assert status_of(hosts, "a")["corrections_waiting"] == 0


def test_a_killed_server_resumes_at_its_round(hosts, learn_settings):
    settings = learn_settings | {"method": "moments", "rounds": 2}
    answered = hosts.sites["a"].err.count("Answered round 3")
    learning = hosts.learn(settings, "--quorum=3", "--no-masks")
    learning.wait_for("Round 2/4: a, b, c")
    hosts.sites["a"].wait_for("Answered round 3", answered + 1)
    learning.end(signal.SIGKILL)
    hosts.server.end(signal.SIGKILL, whole_family=True)
    assert not hosts.folder.model.exists()

    hosts.start()
    resumed = hosts.learn(settings, "--quorum=3", "--no-masks")
    resumed.finish()
    assert "Resuming" in resumed.err
    assert "Round 2/4" not in resumed.err
    assert_as_in_one_process(hosts, settings)


def test_a_key_connects_only_between_its_admission_and_revocation(hosts, learn_settings):
    site = hosts.create_site("d", admitted=False)
    write_digits(hosts.root / "d-images", {7: 5}, 0)
    joining = hosts.join("d").wait_for("it is not admitted")
    try:
        assert "Connected" not in joining.err
        hosts.spawn("federation", "admit", "federation", "d/request.json").finish()
        joining.wait_for("Connected")
        hosts.learn(learn_settings | {"method": "frozen"}, "--quorum=4").finish()
        assert "digit 7" in read_card(site.model).class_names
    finally:
        hosting.revoke(hosts.folder, "d")
    joining.wait_for("it is not admitted", times=2)
    assert hosts.statuses()["d"] == "revoked"
    joining.end().finish()


def test_a_site_refuses_a_wrong_certificate(hosts):
    site = hosts.create_site("e", admitted=False)
    other = site.invitation.model_copy(
        update={"authority": credentials.new_certificates("localhost")[0]}
    )
    (site.path / "invitation.json").write_bytes(other.to_json())
    write_digits(hosts.root / "e-images", {8: 2}, 0)
    joining = hosts.join("e")
    joining.finish(code=1)
    assert "does not have the certificate" in joining.err


def test_the_proxy_passes_the_fleet_routes_alone(hosts):
    trust = ssl.create_default_context(cadata=hosts.folder.invitation.authority)

    def status(path, method="POST"):
        port = hosts.folder.invitation.port
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=trust, timeout=120)
        secret = (hosts.folder.run / "secret").read_text()  # the SuperLink itself would accept it
        headers = {"content-type": "application/protobuf", LOGIN_HEADER: secret}
        connection.request(method, path, b"", headers)
        with connection.getresponse() as response:
            return response.status

    for path in [
        "/v1/control/list-runs",
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/runtime/acquire-task",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/docs",
    ]:
        assert status(path) == 403, path
    assert status("/v1/fleet/pull-messages", "GET") == 403
    assert status("/v1/fleet/pull-messages") == 401


def test_processes_keep_to_loopback_and_stop_cleanly(hosts):
    commands = [*(hosts.sites[site] for site in SITES), hosts.server]
    children = [
        Path(f"/proc/{pid}") for command in commands for pid in family_of(command.process.pid)[1:]
    ]
    flower = [child for child in children if b"--isolation" in (child / "cmdline").read_bytes()]
    assert len(flower) == 4
    for process in flower:
        assert b"FLWR_TELEMETRY_ENABLED=0" in (process / "environ").read_bytes()
        assert b"\0--host\x00127.0.0.1\0" in (process / "cmdline").read_bytes()

    second = hosts.spawn("federation", "start", "federation")
    second.finish(code=1)
    assert "in use" in second.err
    commands.pop(0).end(signal.SIGKILL)  # tppr alone, whose SuperNode must follow it
    for command in commands:
        command.end().finish()
    assert "not running" in hosts.spawn("federation", "learn", "federation").wait_for("Error").err

    with socket.create_server(("127.0.0.1", hosts.folder.invitation.port)):
        blocked = hosts.spawn("federation", "start", "federation")
        blocked.finish(code=1)
    assert "Address already in use" in blocked.err


def test_the_app_teaches_and_evaluates_at_the_sites(hosts, tiny, monkeypatch):
    with studio.running(hosts.folder.path, tiny, monkeypatch) as app:
        wait_until(
            lambda: {site["status"] for site in app.get("federation").json()["sites"]} == {"online"}
        )
        assert app.get("federation").json()["running"]
        taught = app.job("federation/learn", good="digit 0")
        assert (taught["state"], "Summing" in str(taught["notes"])) == ("done", True), taught
        assert app.job("federation/evaluate")["result"]["defect_detection"]["defects"] == 80
        point = app.job("federation/threshold", miss_at_most=5)["result"]
    assert tppr.info(hosts.root / "a/model").operating_point.threshold == point["threshold"]
