"""Masks, as a lesson across hosts has them with no flag."""

import shutil

import pytest
import torch
from hosts import (
    Hosts,
    add_month,
    assert_same_model,
    header,
    in_round,
    let_all_hold_out,
    twin,
    write_digits,
)

from tppr.core.errors import TpprError
from tppr.deployment.protocol.link import NoReply
from tppr.deployment.protocol.messages import Unseal, Zeros, pack, unpack
from tppr.methods import all_methods
from tppr.methods.ingredients import recounting
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.privacy.masks import Masking
from tppr.storage.model_folder import read_card

TAKE_MASKS = sorted(set(all_methods()) - {"joint", "pilora", "hgp"})


@pytest.fixture
def make_hosts(tmp_path, learn_settings):
    add_month(tmp_path, 0)
    return lambda method="totals": Hosts(tmp_path, learn_settings | {"method": method, "rounds": 2})


def sent_by(hosts, name):
    """Each order of a sum, with the tensors of its reply."""
    heard = (
        (header(order), unpack(reply)[1]) for site, order, reply in hosts.heard if site == name
    )
    return [(order, sent) for order, sent in heard if sent and order["kind"] != "unseal"]


def state_of(model):
    return read_card(model).sha256["state"]


@pytest.mark.parametrize("method", TAKE_MASKS)
def test_every_reply_is_masked_and_the_model_is_alike(make_hosts, method):
    hosts = make_hosts(method)
    let_all_hold_out(hosts.root)
    hosts.learn()
    assert_same_model(hosts.model, twin(hosts), tolerance=1e-3)
    replies = [sent for site in "abc" for _, sent in sent_by(hosts, site)]
    assert replies
    assert all(sent.keys() == {"masked", "seeds"} for sent in replies)
    words = torch.cat([sent["masked"] for sent in replies])
    assert words.abs().median() > 2**61


def test_two_sites_mask_and_store_the_integers_of_one_machine(make_hosts):
    hosts = make_hosts()
    hosts.roster.revoke("c")
    hosts.learn()
    assert [len(order["masking"]["keys"]) for order, _ in sent_by(hosts, "a")] == [2]
    assert state_of(hosts.model) == state_of(twin(hosts, "ab"))


def test_a_lone_site_needs_no_masks_unless_they_are_insisted_on(make_hosts):
    hosts = make_hosts()
    hosts.offline = {"b", "c"}
    with pytest.raises(TpprError, match="needs 2 sites, but here only a"):
        hosts.learn(quorum=1, masked=True)
    hosts.learn(quorum=1)
    assert state_of(hosts.model) == state_of(twin(hosts, "a"))


def test_sites_with_nothing_new_send_masked_zeros_and_a_lone_giver_is_named(make_hosts, caplog):
    hosts = make_hosts()
    hosts.learn()
    twin(hosts)
    write_digits(hosts.root / "b-images", {7: 4}, 0)
    hosts.heard.clear()
    hosts.learn()
    ((order, sent),) = sent_by(hosts, "a")
    assert (order["kind"], sent["masked"].abs().median() > 2**61) == ("zeros", True)
    assert "Only 'b' gives to this lesson" in caplog.text
    assert state_of(hosts.model) == state_of(twin(hosts))


@pytest.mark.parametrize("rule", ["masks_required = true", "fewest_sites = 2"])
def test_a_rule_demands_company_and_zeros_cannot_pass_for_it(make_hosts, rule):
    hosts = make_hosts()
    hosts.write_rules("b", rule)
    hosts.learn()
    write_digits(hosts.root / "b-images", {7: 4}, 0)
    with pytest.raises(TpprError, match=f"'b' was refused: its rule '{rule.split()[0]}'"):
        hosts.learn()
    claimed = Masking.fresh(site.mask_key for site in hosts.roster.admitted.values())
    zeros = Zeros(masking=claimed, length=1, question="0" * 64)
    assert hosts.tell("a", pack(zeros))[0].problem == "empty"
    write_digits(hosts.root / "c-images", {8: 4}, 0)
    hosts.learn()
    assert read_card(hosts.model).tasks[-1].images == {"digit 7": 4, "digit 8": 4}


def test_a_method_that_needs_each_site_s_reply_goes_without_masks(make_hosts, caplog):
    hosts = make_hosts("pilora")
    with pytest.raises(TpprError, match="cannot be masked"):
        hosts.learn(masked=True)
    assert not any(header(order)["kind"] == "round" for _, order, _ in hosts.heard)
    hosts.write_rules("a", "masks_required = true")
    hosts.learn()
    assert "cannot be masked" in caplog.text
    assert "'a' was refused: its rule 'masks_required'" in caplog.text


@pytest.fixture
def passed(monkeypatch):
    """How many images have passed an encoder."""
    sizes, read = [], StatisticsModel.read

    def counted(model, pixels, *more):
        sizes.append(len(pixels))
        return read(model, pixels, *more)

    monkeypatch.setattr(StatisticsModel, "read", counted)
    return sizes


def test_a_site_that_comes_back_joins_a_new_attempt_with_no_new_pass(make_hosts, passed):
    hosts, drops = make_hosts(), ["c"]

    def drop(site, order, reply):
        if in_round(order, 0) and site in drops:
            hosts.restart(drops.pop())
            return NoReply.LOST
        return reply

    hosts.meddle = drop
    hosts.learn()
    one, other = (sent["masked"] for _, sent in sent_by(hosts, "a"))
    assert not (one == other).any()
    assert sum(passed) == 45
    assert state_of(hosts.model) == state_of(twin(hosts))


def test_after_a_drop_out_the_rest_go_on_and_the_late_reply_stays_sealed(make_hosts, passed):
    hosts, late = make_hosts(), []

    def delay(site, order, reply):
        return late.append((header(order), reply)) if site == "c" and in_round(order, 0) else reply

    hosts.meddle = delay
    with pytest.raises(TpprError, match=r"'c' did not answer.*quorum is 3"):
        hosts.learn(timeout=0.1, quorum=3)
    hosts.heard.clear()
    hosts.learn(timeout=0.1)
    assert sum(passed) == 45
    assert state_of(hosts.model) == state_of(twin(hosts, "ab"))

    order, reply = late[-1]
    first = [sent_by(hosts, site)[0][1] for site in "ab"] + [unpack(reply)[1]]
    # With pairwise masks alone, these would be the statistics of all three.
    assert sum(sent["masked"] for sent in first).abs().median() > 2**61
    asked = [header(order) for _, order, _ in hosts.heard if header(order)["kind"] == "unseal"]
    assert [len(order["masking"]["keys"]) for order in asked] == [2]
    unseal = pack(Unseal(masking=order["masking"]), {"seeds": first[0]["seeds"]})
    assert [hosts.tell(site, unseal)[0].problem for site in "ab"] == ["nonce"] * 2


def test_a_site_that_drops_out_after_its_reply_still_counts(make_hosts):
    hosts = make_hosts()

    def leave(site, order, reply):
        if (site, header(order)["kind"]) != ("a", "unseal"):
            return reply
        hosts.offline.add(site)
        return NoReply.LOST

    hosts.meddle = leave
    hosts.learn()
    assert state_of(hosts.model) == state_of(twin(hosts))


def test_a_training_round_goes_on_among_the_rest_without_training_again(make_hosts, caplog):
    hosts = make_hosts("finetune")
    hosts.meddle = lambda site, order, reply: None if site == "b" and in_round(order, 1) else reply
    with caplog.at_level("INFO"):
        hosts.learn(timeout=0.1)
    attempts = [order for order, _ in sent_by(hosts, "a") if order.get("number") == 1]
    assert [len(order["masking"]["keys"]) for order in attempts] == [3, 2]
    assert caplog.text.count("Answered round 2") == 3
    masked = shutil.move(hosts.model, hosts.root / "masked")
    hosts.learn(timeout=0.1, masked=False)
    assert_same_model(masked, hosts.model, tolerance=1e-3)


def test_overflow_under_masks_is_an_error(make_hosts, monkeypatch):
    hosts, directions = make_hosts("moments"), recounting.directions
    monkeypatch.setattr(recounting, "directions", lambda features: 1e6 * directions(features))
    with pytest.raises(TpprError, match="'a' was refused: its values overflow"):
        hosts.learn()
    assert not hosts.model.exists()
