"""`federation learn --method tppr`, with a stand-in for Flower."""

import shutil

import pytest
from helpers import assert_alike
from hosts import Hosts, add_month, header, images_taught, let_all_hold_out, twin, write_held_out
from test_remote_corrections import withdraw

import tppr
from tppr.storage.model_folder import read_card


@pytest.fixture
def hosts(tmp_path, learn_settings):
    add_month(tmp_path, 0)
    write_held_out(tmp_path)
    return Hosts(tmp_path, learn_settings | {"method": "tppr", "rounds": 2})


def recipe(hosts):
    return read_card(hosts.model).settings["recipe"]


def test_every_number_travels_under_masks(hosts):
    let_all_hold_out(hosts.root)
    hosts.learn(masked=True)
    orders = [header(order) for site, order, _ in hosts.heard if site == "a"]
    sent = [told for told in orders if "masking" in told and told.get("send", True)]
    assert {told["kind"] for told in sent} == {"count", "round", "calibrate", "sum", "unseal"}
    assert all(told["masking"] for told in sent)
    assert_alike(hosts.root / "c/model", twin(hosts), hosts.root / "pooled")


def test_a_site_with_only_unlabelled_images_sits_the_training_out(hosts):
    hosts.learn()
    add_month(hosts.root, 1)
    for name in ("digit 4", "digit 5"):
        shutil.move(hosts.root / "c-images" / name, hosts.root / "elsewhere")
        shutil.copytree(
            hosts.root / "elsewhere", hosts.root / "c-images/unlabelled", dirs_exist_ok=True
        )
        shutil.rmtree(hosts.root / "elsewhere")
    hosts.heard.clear()
    hosts.learn(quorum=3)
    kinds = {header(order)["kind"] for site, order, _ in hosts.heard if site == "c"}
    assert ("sum" in kinds, "round" in kinds, images_taught(hosts)) == (True, False, 67)


def test_a_site_that_forbids_statistics_gets_the_recipe_standard(hosts, tppr_command, caplog):
    hosts.write_rules("a", 'methods = "tppr"')
    flags = [f"--set={key}={value}" for key, value in hosts.settings.items()]
    previewed = tppr_command("site", "preview", hosts.root / "a", hosts.root / "a-images", *flags)
    assert "all sites would get the recipe standard" in " ".join(previewed.out.split()), previewed
    hosts.learn(quorum=3)
    assert (recipe(hosts), images_taught(hosts)) == ("standard", 45)
    assert "A site forbids statistics" in caplog.text
    assert "class_sums" not in (hosts.root / "a/sent.log").read_text()


@pytest.mark.parametrize(
    ("rule", "settings"), [("tppr", {"recipe": "queries"}), ("totals+statistics", {})]
)
def test_a_site_s_rule_changes_no_recipe_that_was_asked_for_or_is_of_no_use(hosts, rule, settings):
    hosts.write_rules("a", f'methods = "{rule}"')
    hosts.settings |= settings
    hosts.learn()
    assert (recipe(hosts), images_taught(hosts)) == ("queries", 24)


def test_a_withdrawal_takes_out_the_sums_and_says_what_stays(hosts, tppr_command, caplog):
    hosts.learn()
    refused = tppr_command("site", "forget", hosts.root / "b", hosts.root / "b-images")
    assert (refused.code, "its prompts were trained on them" in refused.err) == (1, True)
    withdraw(tppr_command, hosts, "b")
    hosts.learn()
    assert "cannot give back one site's part of 1 lesson" in caplog.text
    assert "digit 2" not in [known.name for known in tppr.info(hosts.model).classes]
    assert images_taught(hosts) == 27
