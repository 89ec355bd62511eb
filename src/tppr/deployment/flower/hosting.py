"""The operator's host: the SuperLink behind nginx, and who may connect to it."""

import ipaddress
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import resources
from string import Template
from typing import NoReturn

from filelock import Timeout

from tppr.core.errors import TpprError
from tppr.deployment.flower.processes import LOOPBACK, find_program, running
from tppr.deployment.flower.runtime import Access
from tppr.deployment.flower.superlink import Control, NotRunning
from tppr.deployment.operator.coordinator import Coordinator, Rules
from tppr.deployment.operator.delivery import deliver
from tppr.deployment.operator.folder import FederationFolder, Roster
from tppr.deployment.operator.signing import Signer
from tppr.deployment.protocol.credentials import new_certificates
from tppr.deployment.protocol.membership import Request
from tppr.storage.files import exclusive, write_atomically
from tppr.storage.model_folder import find_card

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 2
_CATCHING_UP = Rules(timeout=900, grace=0)


@dataclass(frozen=True)
class SiteStatus:
    name: str
    status: str
    fingerprint: str


def proxy_configuration(folder: FederationFolder, link_port: int, listen: str | None) -> str:
    """Only numbers and a parsed address enter it: no name and no path."""
    host = folder.invitation.host
    if listen is None:
        everywhere = "::" if ":" in host else "0.0.0.0"
        listen = {"localhost": LOOPBACK, "::1": host}.get(host, everywhere)
        listen = host if host.startswith("127.") and not host.strip("0123456789.") else listen
    try:
        address = ipaddress.ip_address(ipaddress.ip_address(listen).packed)
    except ValueError as error:
        raise TpprError(f"--listen takes an IP address of this host; got {listen!r}.") from error
    bound = f"[{address}]" if address.version == 6 else address
    template = Template((resources.files(__package__) / "nginx.conf").read_text())
    return template.substitute(listen=f"{bound}:{folder.invitation.port}", link_port=link_port)


def serve(folder: FederationFolder, listen: str | None) -> NoReturn:
    """Run until interrupted.

    The SuperLink keeps nothing on disk, where the sites' replies would linger. It is told of the
    admitted sites at each start, before the proxy lets anyone in.
    """
    # For loopback alone, so that the public certificate need not name it.
    authority, certificate, key = new_certificates("localhost")
    access = Access.new(authority)
    configuration = proxy_configuration(folder, access.port, listen)
    nginx = find_program("nginx", "On Debian or Ubuntu, run: apt-get install nginx-light")
    superlink = [
        *(sys.executable, "-m", "tppr.deployment.flower.guarded_link"),
        *("--ssl-ca-certfile", "link-ca.crt"),
        *("--ssl-certfile", "link.crt", "--ssl-keyfile", "link.key"),
        "--enable-supernode-auth",
        "--disable-runtime-dependency-installation",
    ]
    proxy = [nginx, "-p", "./", "-c", "nginx.conf", "-e", "stderr"]
    with exclusive(folder.run, known_as=folder.path), ExitStack() as stack:
        folder.order_key()
        write_atomically(folder.run / "link.key", key, private=True)
        (folder.run / "link.crt").write_text(certificate)
        (folder.run / "link-ca.crt").write_text(authority)
        (folder.run / "nginx.conf").write_text(configuration)
        (folder.run / "nginx.pid").unlink(missing_ok=True)
        stack.callback(folder.access.unlink, missing_ok=True)
        log = {"log_level": "WARNING", "name": "flower-superlink"}
        link = stack.enter_context(access.running(superlink, folder.run, **log))
        control = Control(access)
        link.wait_until(control.answers)
        with folder.locked():
            control.enforce(folder.roster())
            write_atomically(folder.access, access.to_json(), private=True)
        gate = stack.enter_context(running(proxy, folder.run))
        gate.wait_until((folder.run / "nginx.pid").exists)  # written once it listens
        logger.info("Serving at %s. Stop with Ctrl-C.", folder.invitation.address)
        online, arrived = dict[str, str](), set[str]()
        while True:
            link.check()
            gate.check()
            with suppress(NotRunning, Timeout):  # a busy SuperLink is no reason to stop
                before, online = online, control.online(roster := folder.roster())
                for name in sorted(online.keys() ^ before.keys()):
                    logger.info("'%s' is %s.", name, "online" if name in online else "offline")
                arrived = {
                    name for name in online if name in arrived or online[name] != before.get(name)
                }
                if arrived:
                    with folder.speaking(blocking=False):
                        _bring_up_to_date(sorted(arrived), folder, control, roster)
                    arrived.clear()
            time.sleep(_SECONDS_BETWEEN_LOOKS)


def _bring_up_to_date(
    sites: list[str], folder: FederationFolder, control: Control, roster: Roster
) -> None:
    """They may have missed a lesson."""
    try:
        if find_card(folder.model):
            with control.link(roster) as link:
                coordinator = Coordinator(link, roster, _CATCHING_UP, Signer(folder))
                deliver(folder.model, coordinator, sites, spare=len(sites))
    except NotRunning:
        raise
    except TpprError as error:
        logger.warning("Cannot send the model: %s", error)


def admit(folder: FederationFolder, request: Request) -> None:
    with _changing_roster(folder) as roster:
        roster.admit(request)


def revoke(folder: FederationFolder, name: str) -> None:
    with _changing_roster(folder) as roster:
        roster.revoke(name)


@contextmanager
def _changing_roster(folder: FederationFolder) -> Iterator[Roster]:
    with folder.locked():
        roster = folder.roster()
        yield roster
        folder.save(roster)
        try:
            Control.of(folder).enforce(roster)
        except NotRunning:
            logger.info("The federation is not running; this holds from its next start.")


def is_running(folder: FederationFolder) -> bool:
    with suppress(NotRunning):
        return Control.of(folder).answers()
    return False


def list_sites(folder: FederationFolder) -> list[SiteStatus]:
    roster, online = folder.roster(), {}
    with suppress(NotRunning):
        online = Control.of(folder).online(roster)
    return [
        SiteStatus(
            site.request.name,
            "revoked" if site.revoked else "online" if site.request.name in online else "offline",
            site.request.fingerprint,
        )
        for site in roster.members
    ]
