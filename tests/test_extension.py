"""The example in examples/fedprox, found as an installed package would be."""

import inspect
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hosts import Hosts, add_month
from torch import Tensor

import tppr
from tppr.deployment.protocol.messages import unpack
from tppr.extension import (
    FinetuneServer,
    FinetuneSite,
    IfMissing,
    Method,
    NetworkSettings,
    Phase,
    Record,
)
from tppr.methods import all_methods

EXAMPLE = Path(__file__).parents[1] / "examples" / "fedprox"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def with_entries(entries):
        record = tmp_path / "site" / "example-1.0.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text("Name: example\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (record / "entry_points.txt").write_text("\n".join(["[tppr.methods]", *lines]))
        monkeypatch.syspath_prepend(record.parent)
        monkeypatch.syspath_prepend(EXAMPLE)
        all_methods.cache_clear()

    yield with_entries
    all_methods.cache_clear()


@pytest.mark.parametrize("encoder", [{}, {"backbone": "resnet18", "image_size": 8}])
def test_the_example_is_finetune_but_for_its_own_setting(install, tiny_settings, tmp_path, encoder):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(project["entry-points"]["tppr.methods"])

    def numbers(name, **changes):
        results = tppr.run(out=tmp_path / name, settings=tiny_settings | encoder | changes)
        return results.tasks[-1].log["loss"], results.accuracy_matrix

    plain = numbers("plain", method="finetune")
    assert numbers("off", method="fedprox", **{"fedprox.mu": 0}) == plain
    assert numbers("on", method="fedprox", **{"fedprox.mu": 100})[0] != pytest.approx(plain[0])


class ChangesInPlace(FinetuneSite):
    def constrain(self, weights, start):
        weights["prompts"].copy_(start["prompts"])


class Replaces(FinetuneSite):
    def constrain(self, weights, start):
        weights["prompts"] = start["prompts"]


class Returns(FinetuneSite):
    def constrain(self, weights, start):
        return {"prompts": start["prompts"]}


IN_PLACE, REPLACING, RETURNING = (
    Method(NetworkSettings, FinetuneServer, site) for site in (ChangesInPlace, Replaces, Returns)
)


@pytest.mark.parametrize("name", ["IN_PLACE", "REPLACING", "RETURNING"])
def test_a_constraint_holds_however_it_is_written(install, tiny_settings, tmp_path, name):
    install({"held": f"test_extension:{name}"})

    def losses(name, **changes):
        return tppr.run(out=tmp_path / name, settings=tiny_settings | changes).tasks[-1].log["loss"]

    held = losses("held", method="held")
    assert held == losses("still", method="finetune", **{"train.prompt_lr": 0})
    assert held != losses("free", method="finetune")


def test_a_faulty_package_is_named_and_stops_nothing(install, caplog):
    built_in = dict(all_methods())
    install({"absent": "no_such_module:METHOD", "other": "math:pi", "tppr": "tppr_fedprox:METHOD"})
    assert all_methods() == built_in
    assert all(f"Cannot add '{name}'" in caplog.text for name in ("absent", "other", "tppr"))


def test_the_guide_shows_the_example_as_it_is():
    guide = (EXAMPLE.parents[1] / "docs" / "adding-a-method.md").read_text()
    code = (EXAMPLE / "tppr_fedprox.py").read_text()
    assert code[code.index("class ") :] in guide


@dataclass(frozen=True)
class Tally(Record):
    images: Tensor


class PhasedServer(FinetuneServer):
    def phases(self, task):
        tally = Phase(
            "tally",
            Tally,
            IfMissing.BEGIN_AGAIN,
            request=lambda state, task, index: Record(),
            blank_reply=lambda state, task, index: Tally(torch.zeros(())),
            absorb=lambda state, task, index, total: state,
        )
        return [*super().phases(task), tally]


class PhasedSite(FinetuneSite):
    def answers(self):
        return super().answers() | {"tally": self.tally}

    def tally(self, index, request, shards):
        return [Tally(torch.tensor(float(len(shard.data)))) for shard in shards]


PHASED = Method(NetworkSettings, PhasedServer, PhasedSite)


@pytest.mark.parametrize(("missed", "images"), [(1, 45), (2, 39)])
def test_an_outside_method_s_own_round_needs_every_site(
    install, learn_settings, tmp_path, missed, images
):
    install({"tally": "test_extension:PHASED"})
    add_month(tmp_path, 0)
    hosts = Hosts(tmp_path, learn_settings | {"method": "tally", "rounds": 2})
    hosts.meddle = lambda site, order, reply: (
        None if site == "c" and json.loads(unpack(order)[0]).get("number") == missed else reply
    )
    hosts.learn(timeout=0.1)
    assert sum(known.images for known in tppr.info(hosts.model).classes) == images


def test_the_guide_shows_the_phase_that_is_tested():
    guide = (EXAMPLE.parents[1] / "docs" / "adding-a-method.md").read_text()
    assert all(inspect.getsource(part) in guide for part in (Tally, PhasedServer, PhasedSite))
