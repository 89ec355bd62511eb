"""Ask the sites, wait for them, and decide whether enough of them have answered."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from math import inf

from rich.filesize import decimal

from tppr.core.errors import TpprError
from tppr.core.records import Tensors
from tppr.deployment.operator.folder import Roster
from tppr.deployment.operator.replies import Refused, read_reply
from tppr.deployment.operator.signing import Signer
from tppr.deployment.protocol.link import Link, NoReply
from tppr.deployment.protocol.messages import Reply, Wait, pack

logger = logging.getLogger(__name__)

HEADER_BYTES = 2**16
CAME_BACK = "dropped out, and is back"

# Messages lie in the operator's memory while they travel, so the large ones take turns.
_BYTES_IN_FLIGHT = 2**27

Absences = dict[str, str]
"""Why each of these sites has no part in a step."""


@dataclass(frozen=True)
class Rules:
    timeout: float = 900
    """Seconds that a site may take without progress."""
    quorum: int | None = None
    """How many sites must answer. None is more than half of those admitted."""
    masked: bool | None = None
    """None is wherever a sum can take masks."""
    patience: float = 20
    """Seconds after which a site that is still at work says how far it is."""
    grace: float = 90
    """Seconds for a site that goes offline: enough to be restarted and let in again."""


@dataclass(frozen=True)
class Step:
    name: str
    order: Callable[[str], bytes]
    take: Callable[[str, Reply, Tensors], None] = lambda *_: None
    """Gets each site's reply once, as it arrives, and may raise `Refused`."""
    limit: int = HEADER_BYTES
    """Of a reply's bytes."""
    fills_limit: bool = False
    """Whether replies are about that large."""
    can_repeat: bool = True
    """Whether a site that comes back is asked again. If not, it is absent as `CAME_BACK`."""


class Unfinished(TpprError):
    def __init__(self, step: str, absences: Absences, rule: str) -> None:
        causes = "; ".join(f"'{site}' {why}" for site, why in sorted(absences.items()))
        super().__init__(
            f"{step} cannot finish: {causes}. {rule} The model is as it was, and the same command "
            "goes on from here."
        )


class Coordinator:
    """The admitted sites, for the length of one command."""

    def __init__(self, link: Link, roster: Roster, rules: Rules, signer: Signer) -> None:
        self.roster, self.rules, self.link, self._signer = roster, rules, link, signer
        self.sites = list(roster.admitted)
        self.quorum = rules.quorum or len(self.sites) // 2 + 1
        if not self.sites:
            raise TpprError("No site is admitted yet. See: tppr federation admit")
        if self.quorum > len(self.sites):
            raise TpprError(
                f"The quorum is {self.quorum}, but {len(self.sites)} sites are admitted."
            )
        self.left_out: Absences = {}
        self.bytes_up = self.bytes_down = 0
        # A site that is offline from the start is not coming back from anything.
        self.offline_since = dict.fromkeys(set(self.sites) - link.online(), -inf)

    @property
    def spare(self) -> int:
        """How many more sites may be missing."""
        return len(self.sites) - len(self.left_out) - self.quorum

    def key_of(self, site: str) -> str:
        return self.roster.admitted[site].mask_key

    def leave_out(self, step: str, absences: Absences) -> None:
        """For the rest of the command."""
        self.require_quorum(step, absences)
        self.left_out |= absences

    def require_quorum(self, step: str, absences: Absences) -> None:
        if len(absences) > self.spare:
            rule = f"The quorum is {self.quorum} of {len(self.sites)} sites."
            raise Unfinished(step, self.left_out | absences, rule)

    def ask(self, step: Step, sites: Collection[str], spare: int) -> Absences:
        """Up to `spare` sites that stay offline are not waited for beyond their grace."""
        self.link.forget()
        started, up, down = time.monotonic(), self.bytes_up, self.bytes_down
        absences = _Asking(self, step, sites).until_done(spare)
        for site, why in sorted(absences.items()):
            logger.warning("%s: '%s' %s.", step.name, site, why)
        logger.info(
            "%s: %s; %s up, %s down, %.1f s",
            step.name,
            ", ".join(site for site in sites if site not in absences) or "no site",
            *(decimal(self.bytes_up - up), decimal(self.bytes_down - down)),
            time.monotonic() - started,
        )
        return absences

    def send(self, site: str, order: bytes, limit: int) -> None:
        payload = self._signer.sign(order, self.key_of(site), self.rules.patience)
        self.link.send(site, payload, limit, self.rules.timeout)
        self.bytes_down += len(payload)


class _Asking:
    def __init__(self, coordinator: Coordinator, step: Step, sites: Collection[str]) -> None:
        self._coordinator, self._step, self._rules = coordinator, step, coordinator.rules
        self._unasked, self._lost, self._absences = list(sites), set[str](), Absences()
        self._deadlines: dict[str, float] = {}
        """Of the sites that are at work."""
        self._percents: dict[str, int] = {}
        self._bytes_each = 0

    def until_done(self, spare: int) -> Absences:
        started = reminded = time.monotonic()
        offline_since = self._coordinator.offline_since
        timeout, grace = self._rules.timeout, self._rules.grace
        while True:
            offline = self._ask_the_online()
            for site, outcome in self._coordinator.link.receive():
                if site in self._deadlines:
                    self._receive(site, outcome)
            now = time.monotonic()
            for site in [site for site, deadline in self._deadlines.items() if now > deadline]:
                self._absences[site] = f"did not answer within {timeout:g} s"
                del self._deadlines[site]
            since = max((offline_since.setdefault(site, now) for site in offline), default=-inf)
            is_needed = len(self._absences) <= spare < len(self._absences) + len(offline)
            until = max(since, started) + timeout if is_needed else since + min(grace, timeout)
            if not (self._deadlines or now < until or len(self._unasked) > len(offline)):
                return self._absences | dict.fromkeys(offline, "is offline")
            if now - reminded > self._rules.patience:
                self._remind(offline)
                reminded = now

    def _ask_the_online(self) -> list[str]:
        """Return the others."""
        online = self._coordinator.link.online() if self._unasked else set()
        for site in [site for site in self._unasked if site in online]:
            if site in self._lost and not self._step.can_repeat:
                self._absences[site] = CAME_BACK
            elif len(self._deadlines) * self._bytes_each < _BYTES_IN_FLIGHT:
                order = self._step.order(site)
                self._bytes_each = len(order) + self._step.limit * self._step.fills_limit
                self._coordinator.send(site, order, self._step.limit)
                self._deadlines[site] = time.monotonic() + self._rules.timeout
            else:
                continue
            self._coordinator.offline_since.pop(site, None)
            self._unasked.remove(site)
        return [site for site in self._unasked if site not in online]

    def _receive(self, site: str, outcome: bytes | NoReply) -> None:
        deadline, limit = self._deadlines.pop(site), self._step.limit
        self._coordinator.bytes_up += len(outcome) if isinstance(outcome, bytes) else 0
        try:
            if (read := read_reply(outcome, limit)) is None:
                self._lost.add(site)
                self._unasked.append(site)
            elif (work := read[0].at_work) is None:
                self._step.take(site, *read)
            else:
                self._coordinator.send(site, pack(Wait()), limit)
                self._percents[site] = work.percent
                renewed = time.monotonic() + self._rules.timeout
                self._deadlines[site] = renewed if work.has_advanced else deadline
        except Refused as refusal:
            self._absences[site] = f"was refused: {refusal}"

    def _remind(self, offline: list[str]) -> None:
        notes = {site: self._percents.get(site) for site in self._deadlines}
        names = [f"{site} ({percent} %)" if percent else site for site, percent in notes.items()]
        names += [f"{site} (offline)" for site in offline]
        logger.info("%s: waiting for %s.", self._step.name, ", ".join(names))
