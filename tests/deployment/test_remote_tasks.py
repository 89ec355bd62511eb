"""Tasks over the real messages and site workers, with a stand-in for Flower."""

import json
import shutil

import pytest
import torch
from helpers import files_of
from hosts import (
    SITES,
    Hosts,
    add_month,
    assert_same_model,
    header,
    images_taught,
    in_round,
    twin,
    write_digits,
    write_held_out,
)

import tppr
from tppr.core.errors import TpprError
from tppr.deployment.protocol.link import NoReply
from tppr.deployment.protocol.messages import Reply, pack, record_type, unpack
from tppr.deployment.site.store import SiteStore
from tppr.methods import all_methods, frozen
from tppr.storage.model_folder import read_card

REMOTE_METHODS = [name for name, method in all_methods().items() if not method.protocol]


@pytest.fixture
def make_hosts(tmp_path, learn_settings):
    def make(method="frozen", **settings):
        add_month(tmp_path, 0)
        return Hosts(tmp_path, learn_settings | {"method": method, "rounds": 2} | settings)

    return make


@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in REMOTE_METHODS]
    + [{"method": "tppr", "recipe": name} for name in ("standard", "whitened", "totals")],
    ids=lambda settings: "-".join(settings.values()),
)
def test_every_method_gives_the_model_of_one_process_though_sites_restart(make_hosts, settings):
    hosts, lost = make_hosts(**settings), set()

    def restart_once_in_every_step(site, order, reply):
        if site != "b" or (step := json.dumps(header(order))) in lost:
            return reply
        lost.add(step)
        hosts.restart(site)
        return NoReply.LOST

    hosts.meddle = restart_once_in_every_step
    for month in range(2):
        add_month(hosts.root, month)
        hosts.learn(quorum=3, masked=False)
        assert_same_model(hosts.model, twin(hosts), tolerance=1e-6)
    assert len(lost) >= 8
    shipped = {"classifier": read_card(hosts.model).sha256["classifier"]}
    assert [read_card(hosts.root / site / "model").sha256 for site in SITES] == [shipped] * 3


def changed(name, change):
    def spoil(reply):
        tensors = unpack(reply)[1]
        key = f"statistics.{name}" if "statistics.counts" in tensors else name
        return pack(Reply(), tensors | {key: change(tensors.get(key))})

    return spoil


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (changed("class_sums", lambda tensor: tensor[:1]), "class_sums' has the wrong shape"),
        (changed("counts", lambda tensor: tensor.bool()), "counts' has the wrong shape or type"),
        (changed("extra", lambda _: torch.ones(1)), "other tensors"),
        (changed("second_moment", lambda tensor: tensor / 2), "wrong shape or type"),
        (changed("counts", lambda counts: counts // 2), "not possible"),
        (
            changed("counts", lambda counts: counts.flip(0).roll(1)),
            "not of the classes that it named",
        ),
        (changed("counts", lambda tensor: -tensor), "not possible"),
        (changed("extra", lambda _: torch.ones(10**5)), "larger than"),
        (lambda reply: NoReply.TOO_LARGE, "larger than"),
        (lambda reply: pack(Reply(version="9.9", protocol=9)), "runs tppr 9.9"),
        (lambda reply: reply[:-9], "malformed"),
        (lambda reply: b"", "malformed"),
        (lambda reply: pack(Reply(problem="\x1b[2J")), "its own log says why"),
    ],
)
def test_a_bad_reply_is_refused_by_name_and_the_rest_go_on(make_hosts, caplog, spoil, why):
    hosts = make_hosts()
    hosts.meddle = lambda site, order, reply: (
        spoil(reply) if site == "c" and in_round(order, 0) else reply
    )
    hosts.learn(masked=False)
    assert any("'c' was refused" in line and why in line for line in caplog.messages)
    assert_same_model(hosts.model, twin(hosts, "ab"))


def test_a_reply_that_is_not_finite_is_refused(make_hosts, caplog):
    hosts, spoil = make_hosts("moments"), changed("second_moment", lambda moment: moment / 0)
    hosts.meddle = lambda site, order, reply: (
        spoil(reply) if site == "c" and in_round(order, 0) else reply
    )
    hosts.learn(masked=False)
    assert "'c' was refused: its reply has values that are not finite" in caplog.text


def test_a_record_type_is_never_imported_by_name():
    assert record_type("moments recount").__module__ == "tppr.methods.moments"
    with pytest.raises(TpprError, match="unknown kind"):
        record_type("pathlib.Path")


def test_each_image_counts_once_whenever_its_site_takes_part(make_hosts):
    hosts = make_hosts()
    hosts.offline = {"c"}
    hosts.learn()
    assert images_taught(hosts) == 39
    hosts.offline = set()
    hosts.learn()
    assert images_taught(hosts) == 45
    before = files_of(hosts.model)
    for image in (hosts.root / "c-images").rglob("*.png"):
        image.unlink()
    hosts.learn(quorum=3)
    assert files_of(hosts.model) == before
    add_month(hosts.root, 0)

    tppr.restore(hosts.model)
    assert images_taught(hosts) == 39
    write_digits(hosts.root / "d-images", {7: 5}, 0)
    hosts.add_site("d")
    hosts.learn()
    assert images_taught(hosts) == 50
    assert tppr.predict(hosts.root / "d" / "model", hosts.root / "d-images")


def test_a_model_from_one_process_goes_on_without_counting_its_images_again(make_hosts):
    hosts = make_hosts()
    shutil.copytree(twin(hosts), hosts.model)
    add_month(hosts.root, 1)
    hosts.learn()
    assert_same_model(hosts.model, twin(hosts))


def test_without_a_quorum_the_model_stays_and_the_task_resumes_at_its_round(make_hosts):
    hosts = make_hosts("moments")
    hosts.learn()
    twin(hosts)
    before = files_of(hosts.model)
    add_month(hosts.root, 1)
    hosts.meddle = lambda site, order, reply: None if site == "b" and in_round(order, 2) else reply
    with pytest.raises(TpprError, match=r"Round 3/4 cannot finish: 'b' did not answer.*3 of 3"):
        hosts.learn(quorum=3, timeout=0.1)
    assert files_of(hosts.model) == before

    hosts.meddle, hosts.heard = lambda site, order, reply: reply, []
    hosts.learn(quorum=3)
    assert not any(in_round(order, 0) or in_round(order, 1) for _, order, _ in hosts.heard)
    assert_same_model(hosts.model, twin(hosts))


def test_a_slow_site_loses_only_the_training_round_that_it_misses(make_hosts):
    hosts = make_hosts("moments")
    hosts.meddle = lambda site, order, reply: None if site == "b" and in_round(order, 1) else reply
    hosts.learn(timeout=0.1, masked=False)
    orders = [header(order) for site, order, _ in hosts.heard if site == "b"]
    assert [told["number"] for told in orders if told["kind"] == "round"] == [0, 2, 3, 0]
    assert images_taught(hosts) == 45


@pytest.mark.parametrize("method", [n for n in REMOTE_METHODS if n not in ("frozen", "totals")])
def test_a_missed_training_round_is_averaged_without_the_site(make_hosts, method, caplog):
    hosts = make_hosts(method, rounds=3)

    def lose_one(site, order, reply):
        told = header(order)
        missed = site == "b" and (told.get("phase"), told.get("index")) == ("train", 1)
        return None if missed else reply

    hosts.meddle = lose_one
    hosts.learn(timeout=0.1, masked=False)
    heard = [(site, header(order)) for site, order, _ in hosts.heard]
    trained = [(site, told["index"]) for site, told in heard if told.get("phase") == "train"]
    assert trained == [(s, index) for index in range(3) for s in SITES if (s, index) != ("b", 1)]
    assert "Beginning the task again" not in caplog.text
    assert images_taught(hosts) == 45


@pytest.mark.parametrize(
    ("method", "phase", "images"),
    [
        ("finetune", "train", 39),  # the lesson's first round
        ("frozen", "sum", 39),
        ("moments", "recount", 39),
        ("ewc", "consolidate", 39),
        ("fedprok", "collect", 39),
        ("fedweit", "hand on", 39),
        ("dddr", "generate", 45),
    ],
)
def test_a_phase_says_whether_the_task_begins_again(make_hosts, method, phase, images):
    hosts = make_hosts(method)
    hosts.meddle = lambda site, order, reply: (
        None if site == "c" and phase in map(header(order).get, ("phase", "kind")) else reply
    )
    hosts.learn(timeout=0.1)
    assert images_taught(hosts) == images


def test_statistics_before_and_after_training_are_of_the_same_sites(make_hosts):
    hosts = make_hosts("moments")
    hosts.meddle = lambda site, order, reply: None if site == "c" and in_round(order, 3) else reply
    hosts.learn(timeout=0.1)
    assert_same_model(hosts.model, twin(hosts, "ab"))


def test_a_site_restarted_on_other_images_does_not_mix_them_in(make_hosts, caplog):
    hosts = make_hosts("moments")

    def change_images(site, order, reply):
        if site == "c" and in_round(order, 0):
            write_digits(hosts.root / "c-images", {3: 2}, 100)
            hosts.restart("c")
        return reply

    hosts.meddle = change_images
    with pytest.raises(TpprError, match="'c' was refused: its images have changed"):
        hosts.learn(quorum=3)


def test_memory_is_as_before_the_round_however_often_it_is_tried(tmp_path):
    store = SiteStore(tmp_path)

    def attempt(jobs, job, index):
        count = int(store.memory(jobs, job, index).get("count", 0)) + 1
        store.remember(job, index, {"count": torch.tensor(count)})
        return count

    assert [attempt([], "one", index) for index in (0, 0, 1, 2, 2, 0, 2)] == [1, 1, 2, 3, 3, 1, 2]
    assert attempt(["one"], "abandoned", 0) == 3
    assert attempt(["one", "not here"], "two", 0) == 3


def test_no_file_name_image_hash_or_exception_text_reaches_the_server(make_hosts, monkeypatch):
    hosts = make_hosts()
    (hosts.root / "a-images" / "digit 0" / "private-scan-broken.png").write_bytes(b"no image")
    shutil.rmtree(hosts.root / "c-images")
    hosts.learn()
    digests = SiteStore(hosts.root / "a" / "lessons").taught([read_card(hosts.model).tasks[0].job])

    def fail(*_):
        raise ValueError(f"{hosts.root}/private-scan.png")

    add_month(hosts.root, 1)
    monkeypatch.setattr(frozen.FrozenModel, "summed", fail)
    with pytest.raises(TpprError, match="its own log says why"):
        hosts.learn()
    heard = b"".join(reply for *_, reply in hosts.heard)
    assert b'"images"' in heard
    assert len(digests) == 21
    secrets = [b"private-scan", b"-images", bytes(hosts.root), b"ValueError"]
    secrets += [digest.to_bytes(8, "little", signed=True) for digest in digests.tolist()]
    assert not [secret for secret in secrets if secret in heard]


def test_a_site_keeps_its_own_backbone_folder_and_min_count(make_hosts, tiny_vit, caplog):
    hosts = make_hosts()
    copy = shutil.copytree(hosts.settings["backbone"], hosts.root / "own backbone")
    hosts.restart("a", backbone=str(copy), min_count=10)
    hosts.restart("c", backbone=tiny_vit)
    hosts.learn()
    assert "'c' was refused: it cannot load the same encoder" in caplog.text
    assert read_card(hosts.model).tasks[0].images == {"digit 0": 12, "digit 1": 8, "digit 2": 10}
    assert tppr.info(hosts.root / "a" / "model").backbone == str(copy)


@pytest.mark.parametrize("masked", [False, True])
def test_evaluation_at_the_sites_equals_that_of_their_pooled_images(make_hosts, masked):
    hosts = make_hosts()
    with pytest.raises(TpprError, match="no model yet"):
        hosts.evaluate()
    hosts.learn()
    with pytest.raises(TpprError, match="No site has held-out images"):
        hosts.evaluate()
    write_held_out(hosts.root)
    for site in SITES:
        hosts.restart(site, held_out=str(hosts.root / "held-out" / site))
    remote, pooled = (
        hosts.evaluate(masked=masked),
        tppr.evaluate(hosts.model, hosts.root / "pooled"),
    )
    assert (remote.accuracy, remote.images) == (pooled.accuracy, 80)
    for field in ("per_class", "confusions", "interval", "balanced_accuracy"):
        assert getattr(remote, field) == getattr(pooled, field)
    assert list(remote.per_site) == ([] if masked else list(SITES))
