"""A site's own rules, from a file that only the site writes."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field

from tppr.config.resolving import Config, Setup, validate
from tppr.core import hub
from tppr.core.errors import TpprError
from tppr.core.label_sets import labels_of
from tppr.core.settings import Section
from tppr.core.settings_files import read_file
from tppr.data.names import ClassIndex
from tppr.deployment.protocol.membership import Request, read_document
from tppr.deployment.protocol.messages import NO_STATISTICS
from tppr.deployment.site.problems import Problem
from tppr.methods import all_methods, find_method
from tppr.privacy.groups import MOST_PER_GROUP, Groups
from tppr.privacy.masks import FEWEST_SITES, Masking
from tppr.storage.model_folder import Budget

_WITH_STATISTICS = "+statistics"


def _as_texts(value: object) -> object:
    """One name needs no brackets, and a class called 7 no quotation marks."""
    values = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in values]


Names = Annotated[list[str] | None, BeforeValidator(_as_texts)]


class Written(Section):
    """The file's keys. None means that there is no such rule."""

    methods: Names = None
    encoders: Names = None
    largest_epsilon: float | None = Field(default=None, gt=0)
    largest_delta: float = Field(default=1e-5, gt=0, lt=1)
    groups: str | None = None
    most_per_group: int | None = Field(default=None, ge=1, le=MOST_PER_GROUP)
    masks_required: bool = False
    fewest_sites: int | None = Field(default=None, ge=FEWEST_SITES)
    peers: Names = None
    fewest_images: int = Field(default=1, ge=1)
    classes: Names = None
    site_offsets: bool = True


_NEEDS = {
    "largest_delta": "largest_epsilon",
    "groups": "most_per_group",
    "most_per_group": "groups",
}


@dataclass(frozen=True)
class SiteRules:
    written: Written
    peers: list[Request]
    groups: Groups | None

    @classmethod
    def read(cls, file: Path) -> Self:
        """Files that it names lie beside it. A file with a fault allows nothing."""
        flat = read_file(file) if file.exists() else {}
        for key in flat:
            if key not in Written.model_fields:
                close = difflib.get_close_matches(key, Written.model_fields, n=1)
                hint = f"Did you mean '{close[0]}'?" if close else "See docs/privacy.md."
                raise TpprError(f"'{file}' has an unknown rule '{key}'. {hint}")
        for key, other in [*_NEEDS.items(), ("groups", "largest_epsilon")]:
            if key in flat and other not in flat:
                raise TpprError(f"'{file}': the rule '{key}' needs the rule '{other}'.")
        try:
            written = validate(Written, flat)
            for name in written.methods or []:
                find_method(_spelt(name).removesuffix(_WITH_STATISTICS))
            peers = [read_document(Request, file.parent / name) for name in written.peers or []]
            groups = None
            if written.groups is not None and written.most_per_group:
                groups = Groups.read(file.parent / written.groups, written.most_per_group)
        except TpprError as error:
            raise TpprError(f"'{file}': {error}") from error
        return cls(written, peers, groups)

    def lines(self) -> list[str]:
        """The rules in force, for people."""
        stated = self.written.model_dump(exclude_unset=True)
        if self.peers:
            stated["peers"] = [f"{peer.name} ({peer.fingerprint})" for peer in self.peers]
        return [
            f"{key} = {', '.join(value) if isinstance(value, list) else value}"
            for key, value in stated.items()
        ]

    @property
    def fewest_sites(self) -> int:
        """That give to a sum. A lone site's part is the total, which no mask hides."""
        return self.written.fewest_sites or (FEWEST_SITES if self._rule_for_masks else 1)

    @property
    def shares_unlabelled(self) -> bool:
        """Those may be of any class."""
        return self.written.site_offsets and self.written.classes is None

    def shared(self, class_names: list[str]) -> list[bool]:
        """A combination is, if all its labels are."""
        listed = None if self.written.classes is None else ClassIndex(self.written.classes)
        return [listed is None or -1 not in listed.labels(labels_of(name)) for name in class_names]

    def check_model(self, config: Config[Setup]) -> None:
        """Before anything is downloaded."""
        methods, encoders = self.written.methods, self.written.encoders
        method, encoder = config.general.method, config.general.backbone
        asked = method + _WITH_STATISTICS * config.chosen.adds_statistics(config.method)
        allowed = set(map(_spelt, methods or []))
        if methods is not None and allowed.isdisjoint({asked, method + _WITH_STATISTICS}):
            broken = _broken("methods", f"The server asks for {asked!r}.")
            raise Problem(NO_STATISTICS, str(broken)) if method in allowed else broken
        if encoders is not None and not any(_is_encoder(encoder, name) for name in encoders):
            raise _broken("encoders", f"The server asks for {encoder!r}.")

    def check_lesson(self, method: str, budget: Budget | None, masked: bool) -> None:
        self.check_budget(budget)
        if rule := self._rule_for_masks:
            if not masked:
                raise _broken(rule, "The server asks for numbers without masks.")
            if all_methods()[method].exposes_sites:
                raise _broken(rule, f"Masks do not hide a site's part under {method}.")

    def check_budget(self, budget: Budget | None) -> None:
        if (largest := self.written.largest_epsilon) is None:
            return
        if budget is None:
            raise _broken("largest_epsilon", "The server asks for numbers without noise.")
        if budget.epsilon > largest:
            raise _broken("largest_epsilon", f"The server asks for {budget}.")
        if budget.delta > self.written.largest_delta:
            raise _broken("largest_delta", f"The server asks for {budget}.")

    def check_masking(self, masking: Masking | None, site_key: str) -> None:
        if masking is None:
            if rule := self._rule_for_masks:
                raise _broken(rule, "The server asks for numbers without masks.")
            return
        if site_key not in masking.givers:
            raise Problem("settings", "The sum does not count this site among its givers.")
        if len(masking.givers) < self.fewest_sites:
            rule = "fewest_sites" if self.written.fewest_sites else str(self._rule_for_masks)
            raise _broken(rule, f"Only {len(masking.givers)} of the sum's sites give to it.")
        pinned = {site_key, *(peer.mask_key for peer in self.peers)}
        if self.written.peers is not None and (others := masking.givers - pinned):
            raise _broken("peers", f"The sum has the mask key {min(others)}.")

    @property
    def _rule_for_masks(self) -> str | None:
        """Without masks a site is alone in its sum, so two more rules need them."""
        written = self.written
        wanting = {
            "masks_required": written.masks_required,
            "fewest_sites": written.fewest_sites,
            "peers": written.peers is not None,
        }
        return next((rule for rule, wants in wanting.items() if wants), None)


def _spelt(method: str) -> str:
    return "".join(method.lower().split())


def _is_encoder(asked: str, allowed: str) -> bool:
    """A name allows every revision, unless it has one."""
    allowed = allowed.strip()
    if Path(asked).is_absolute():
        return Path(asked).resolve() == Path(allowed).expanduser().resolve()
    return allowed.casefold() in (asked.casefold(), hub.split_revision(asked)[0].casefold())


def _broken(rule: str, detail: str) -> Problem:
    return Problem(f"rule {rule}", f"{detail} The rule '{rule}' forbids that.")
