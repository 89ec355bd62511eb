"""The operator resolves a lesson's settings, and a site takes them as they are."""

import pytest

from tppr.config.lessons import lesson_config
from tppr.core.records import Record
from tppr.deployment.protocol import messages
from tppr.deployment.protocol.messages import Standing, Survey, pack, unpack
from tppr.deployment.site.lesson_images import site_config
from tppr.deployment.site.options import SiteOptions
from tppr.deployment.site.problems import Problem
from tppr.deployment.site.rules import SiteRules
from tppr.methods import all_methods

METHODS = {name: method for name, method in all_methods().items() if not method.protocol}
FLAGS = [
    *({"preset": preset} for preset in ("fast", "default", "best")),
    {"method": "tppr", "preset": "fast"},
    *({"method": name} for name in METHODS),
    *({"method": n, "recipe": recipe} for n in METHODS for recipe in METHODS[n].recipes),
    *({"method": n, "backbone": "resnet18"} for n in METHODS if METHODS[n].on_resnet is not None),
]

pytestmark = pytest.mark.usefixtures("hub_is_tiny")


def at_site(table, tmp_path, **options):
    sent = pack(Survey(settings=table, encoder_sha256="0" * 64, number=0, standing=Standing()))
    survey = Survey.model_validate_json(unpack(sent)[0])
    return site_config(
        survey.settings, SiteOptions("", **options), SiteRules.read(tmp_path / "none")
    )


@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: " ".join(flags.values()))
def test_a_site_holds_the_operator_s_settings(flags, tmp_path):
    config, _ = lesson_config(None, flags)
    assert at_site(config.as_table(), tmp_path) == config
    copy = at_site(config.as_table(), tmp_path, backbone="/copy", device="cpu", min_count=3)
    assert copy.method == config.method
    assert set(copy.general) - set(config.general) == {
        ("backbone", "/copy"),
        ("device", "cpu"),
        ("min_count", 3),
    }


@pytest.mark.parametrize("options", [{"width": 8}, {"width": 8, "readout": "", "new": 1}])
def test_a_site_fills_in_no_setting_and_ignores_none(options, tmp_path):
    table = lesson_config(None, {})[0].as_table() | {"totals": options}
    with pytest.raises(Problem, match=r"do not fit this tppr's: totals\.(new|readout)"):
        at_site(table, tmp_path)


def test_no_two_records_share_a_name_on_the_wire():
    ours = {kind for kind in messages._family(Record) if kind.__module__.startswith("tppr.")}
    declared = [kind.wire_name for kind in ours if ":" not in kind.wire_name]
    assert len(declared) == len(set(declared))
    assert all(
        ":" not in getattr(m.server, "briefing_type", Record).wire_name for m in METHODS.values()
    )
