import json
import re
import shlex
from pathlib import Path

from tppr.config.resolving import RunSettings, keys_of
from tppr.core.settings_files import flatten
from tppr.methods import all_forms

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def stated(cell, method):
    """A cell reads "`0.4`", or "`0.4`; finetune: `-1.0`"."""
    values = dict(re.findall(r"(?:(\w+): )?`(.*?)`", cell))
    return json.loads(values.get(method, values[""]))


def test_the_settings_page_lists_every_key_with_its_default():
    page = (ROOT / "docs/settings.md").read_text()
    listed = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", page, re.MULTILINE))
    keys = set(keys_of(RunSettings))
    for name, method in all_forms().items():
        defaults = flatten(
            method.settings().model_dump(exclude={"recipe"} if " " in name else None)
        )
        assert {key: stated(listed[key], name) for key in defaults} == defaults
        keys |= defaults.keys()
    assert listed.keys() == keys


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    ]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_sections_lead_to_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page.parent / name if name else page, anchor)
        for page in PAGES
        for name, anchor in re.findall(r"\]\(([\w./-]*)#(.*?)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_the_pages_that_the_code_names_exist():
    files = [file for top in ("src", "benchmarks", "examples") for file in (ROOT / top).rglob("*")]
    texts = (file.read_text("utf-8") for file in files if file.suffix in (".py", ".toml", ".md"))
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\| \[.*?\]\(docs/([\w.-]+)\) \|", PAGES[0].read_text("utf-8"))
    assert sorted(listed) == sorted(page.name for page in PAGES[1:])


def test_the_commands_that_the_pages_show_exist_with_their_flags(tppr_command):
    """An unknown command or flag is refused before `--help` is looked at."""
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    commands = sorted(set(re.findall(r"^tppr (.*)", blocks, re.MULTILINE)))
    assert commands
    refused = [
        command
        for command in commands
        if tppr_command(*shlex.split(command, comments=True), "--help").code != 0
    ]
    assert refused == []
