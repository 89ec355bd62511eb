"""Slow sites, absent ones, and a model that is sent only where it is lacking."""

import re
import shutil
from threading import Semaphore
from types import SimpleNamespace

import pytest
from helpers import counts
from hosts import Hosts, add_month, header, twin, write_digits, write_held_out
from PIL import Image

import tppr
from tppr.data import streams
from tppr.deployment.operator import coordinator
from tppr.deployment.site.errand import Errand
from tppr.methods.ingredients import summing
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.storage.model_folder import read_card

PRIVATE = {"epsilon": 8, "class_names": ["digit 0", "digit 1"]}


@pytest.fixture
def hosts(tmp_path, tiny):
    add_month(tmp_path, 0)
    return Hosts(tmp_path, tiny)


@pytest.fixture
def clock(hosts, monkeypatch):
    """The operator's. Each reply that it reads, or waits for, takes ten seconds."""
    clock, receive = SimpleNamespace(now=0.0), hosts.receive
    clock.monotonic = lambda: clock.now

    def slowly():
        clock.now += 10
        return list(receive())

    monkeypatch.setattr(coordinator, "time", clock)
    monkeypatch.setattr(hosts, "receive", slowly)
    return clock


@pytest.fixture
def pace(hosts, monkeypatch):
    """Only site a is there. It passes an image each time that it is asked how far it is."""
    monkeypatch.setattr(streams, "_IMAGES_AT_ONCE", 1)
    monkeypatch.setattr(summing, "_SECONDS_WORTH_SAVING", 0)
    pace, turns = SimpleNamespace(passed=0, stalls_at=None), Semaphore(0)
    read, result = StatisticsModel.read, Errand.result

    def one_by_one(model, *given):
        pace.is_held = True
        turns.acquire(timeout=60)
        found = read(model, *given)
        pace.passed += 1
        return found

    def when_held_or_done(errand, seconds):
        if pace.is_held and pace.passed != pace.stalls_at:
            pace.is_held = False
            turns.release()
        while not (answer := result(errand, 0.01)) and not pace.is_held:
            pass
        return answer

    pace.is_held, pace.release, hosts.offline = False, turns.release, {"b", "c"}
    monkeypatch.setattr(StatisticsModel, "read", one_by_one)
    monkeypatch.setattr(Errand, "result", when_held_or_done)
    yield pace
    turns.release(100)


def percents(hosts):
    replies = (header(reply) for *_, reply in hosts.heard)
    return [reply["at_work"]["percent"] for reply in replies if reply["at_work"]]


def test_a_lesson_waits_beyond_its_time_out_while_a_site_advances(hosts, clock, pace, caplog):
    with caplog.at_level("INFO"):
        hosts.learn(timeout=30, quorum=1)
    assert clock.now > 200
    assert counts(hosts.model) == {"digit 0": 12, "digit 1": 9}
    assert percents(hosts) == [100 * done // 21 for done in range(21)]
    assert re.search(r"Passing the images: waiting for a \(\d\d %\)", caplog.text)


def test_under_a_budget_a_site_does_not_tell_how_far_it_is(hosts, clock, pace):
    hosts.learn(timeout=30, quorum=1, **PRIVATE)
    assert set(percents(hosts)) == {0}


def test_a_site_that_stalls_times_out_and_after_a_restart_goes_on_where_it_was(hosts, clock, pace):
    pace.stalls_at = 15
    with pytest.raises(tppr.TpprError, match="'a' did not answer within 30 s"):
        hosts.learn(timeout=30, quorum=1)
    stalled = hosts.workers["a"]._errand
    hosts.restart("a")
    pace.release()
    stalled._thread.shutdown()
    pace.stalls_at, pace.is_held = None, False
    hosts.learn(timeout=30, quorum=1)
    assert pace.passed == 21
    pace.release(21)
    assert read_card(hosts.model).sha256["state"] == read_card(twin(hosts, "a")).sha256["state"]


def test_a_site_that_restarts_between_two_questions_is_asked_anew(hosts, clock, pace):
    def restart(site, order, reply):
        if pace.passed == 5 and not restarted:
            restarted.append(hosts.workers["a"]._errand)
            hosts.restart("a")
            pace.release()
            restarted[0]._thread.shutdown()
            pace.is_held = False
        return reply

    restarted, hosts.meddle = [], restart
    hosts.learn(timeout=30, quorum=1)
    assert (pace.passed, sum(counts(hosts.model).values())) == (21, 21)


def test_only_a_site_that_goes_offline_within_a_command_is_awaited(hosts, clock):
    hosts.offline = {"c"}
    hosts.learn(timeout=2000, grace=1000)
    assert clock.now < 100
    add_month(hosts.root, 1)
    hosts.offline = set()
    hosts.meddle = lambda site, order, reply: hosts.offline.add("c") or reply
    hosts.learn(timeout=2000, grace=1000)
    assert 1000 < clock.now < 1300


def test_large_replies_take_turns(hosts, monkeypatch):
    monkeypatch.setattr(coordinator, "_BYTES_IN_FLIGHT", 2**17)
    waiting = {}

    def note(site, order, reply):
        waiting.setdefault((header(order)["kind"], header(order).get("send")), []).append(
            len(hosts.arrived)
        )
        return reply

    hosts.meddle = note
    hosts.learn()
    assert (waiting["sum", False], waiting["sum", True]) == ([0, 1, 2], [0, 0, 0])


def test_the_model_goes_only_to_sites_that_lack_it(hosts):
    def receivers():
        found = [site for site, order, _ in hosts.heard if header(order)["kind"] == "deliver"]
        hosts.heard.clear()
        return found

    hosts.learn()
    assert receivers() == ["a", "b", "c"]
    write_held_out(hosts.root)
    for site in "ab":
        hosts.restart(site, held_out=str(hosts.root / "held-out" / site))
    assert list(hosts.evaluate().per_site) == ["a", "b"]
    assert receivers() == []
    next((hosts.root / "b/model").glob("classifier-*")).write_bytes(b"damaged")
    hosts.evaluate()
    assert receivers() == ["b"]
    shutil.rmtree(hosts.root / "c/model")
    shutil.copytree(hosts.model, hosts.root / "c/model")  # as an earlier release left it
    hosts.learn()
    assert receivers() == ["c"]
    assert len(list((hosts.root / "c/model").iterdir())) == 2


def test_a_plain_lesson_at_another_image_size_gets_no_image_that_spent_its_budget(hosts):
    for file in hosts.root.glob("*-images/*/*.png"):
        Image.open(file).resize((40, 40)).save(file)
    hosts.learn(epsilon=8, class_names=[f"digit {digit}" for digit in range(4)])
    shutil.rmtree(hosts.model)
    hosts.settings = hosts.settings | {"image_size": 16}
    write_digits(hosts.root / "a-images", {7: 3}, 0)
    hosts.learn()
    assert counts(hosts.model) == {"digit 7": 3}
