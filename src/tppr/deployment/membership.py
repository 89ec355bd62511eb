"""The operator's folder, a site's folder, and the two public files that pass between them."""

import ipaddress
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from filelock import FileLock
from pydantic import AfterValidator, BaseModel, Field

from tppr.data.names import name_key, tidy
from tppr.deployment import credentials
from tppr.deployment.credentials import write_private
from tppr.errors import TpprError
from tppr.storage.documents import Document, Hex256
from tppr.storage.files import holds_anything, write_atomically
from tppr.text import read_text

_MAX_FILE_BYTES = 2**20
_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9][a-z0-9-]{0,62}(\.[a-z0-9][a-z0-9-]{0,62})*")


def _host(text: str) -> str:
    with suppress(ValueError):
        if "%" not in text:  # an IPv6 scope may hold any text
            return str(ipaddress.ip_address(text.strip("[] ")))
    with suppress(UnicodeError):
        if _HOST_NAME.fullmatch(name := text.strip().encode("idna").decode().lower()):
            return name
    raise ValueError("a host is a DNS name or an IP address, without a scheme or a port")


def _site_name(text: str) -> str:
    if not 0 < len(name := tidy(text)) <= 64 or not name.isprintable():
        raise ValueError("a site's name has 1 to 64 printable characters")
    return name


class Invitation(Document):
    """Operator to site."""

    host: Annotated[str, AfterValidator(_host)]
    port: int = Field(ge=1, le=65535)
    authority: Annotated[str, AfterValidator(credentials.checked_certificate)]

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def fingerprint(self) -> str:
        return credentials.fingerprint(self.address, self.authority)


class Request(Document):
    """Site to operator: its name and public keys."""

    name: Annotated[str, AfterValidator(_site_name)]
    identity: Annotated[str, AfterValidator(credentials.checked_identity)]
    mask_key: Hex256

    @property
    def fingerprint(self) -> str:
        return credentials.fingerprint(self.identity, self.mask_key)


class Member(BaseModel):
    request: Request
    revoked: bool = False


class Roster(Document):
    members: list[Member] = Field(default_factory=list)
    """A site's place here is its number, which names its random streams; so none is removed."""

    @property
    def admitted(self) -> dict[str, Request]:
        return {own.request.name: own.request for own in self.members if not own.revoked}

    @property
    def numbers(self) -> dict[str, int]:
        return {member.request.name: place for place, member in enumerate(self.members)}

    def _find(self, name: str) -> int | None:
        keys = [name_key(member.request.name) for member in self.members]
        return keys.index(name_key(name)) if name_key(name) in keys else None

    def admit(self, request: Request) -> None:
        number = self._find(request.name)
        for place, member in enumerate(self.members):
            own = member.request
            if place != number and {request.identity, request.mask_key} & {
                own.identity,
                own.mask_key,
            }:
                raise TpprError(f"That key already belongs to the site '{own.name}'.")
            if place == number and not member.revoked and request != own:
                raise TpprError(
                    f"A site '{own.name}' is admitted with another key. Revoke it first."
                )
        if number is None:
            self.members.append(Member(request=request))
        else:
            self.members[number] = Member(request=request)

    def revoke(self, name: str) -> None:
        if (number := self._find(name)) is None:
            raise TpprError(f"There is no site '{name}'. See: tppr federation sites")
        self.members[number].revoked = True


Kind = TypeVar("Kind", bound=Document)


def read_document(kind: type[Kind], path: Path) -> Kind:
    return kind.from_json(read_text(path, _MAX_FILE_BYTES), path)


class FederationFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._roster = self.path / "sites.json"
        if not self._roster.is_file():
            raise TpprError(f"'{path}' is not a federation. Make one with: tppr federation create")
        self.invitation = read_document(Invitation, self.path / "invitation.json")
        self.model = self.path / "model"
        self.run = self.path / "run"
        """What belongs to the running processes, and is made anew when they start."""

    @classmethod
    def create(cls, path: Path, host: str, port: int) -> "FederationFolder":
        try:
            host = _host(host)
        except ValueError as error:
            raise TpprError(f"Bad --host {host!r}: {error}.") from error
        authority, certificate, key = credentials.new_certificates(host)
        invitation = Invitation(host=host, port=port, authority=authority)
        with _new_private_folder(path) as folder:
            write_private(folder / "server.key", key)
            (folder / "server.crt").write_text(certificate)
            (folder / "ca.crt").write_text(authority)
            (folder / "invitation.json").write_bytes(invitation.to_json())
            (folder / "sites.json").write_bytes(Roster().to_json())
        return cls(path)

    def roster(self) -> Roster:
        return read_document(Roster, self._roster)

    def locked(self) -> FileLock:
        """Held while the roster changes, or while the SuperLink learns of it."""
        return FileLock(self.path / ".sites.lock")

    def save(self, roster: Roster) -> None:
        write_atomically(self._roster, roster.to_json())


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        if not (path / "request.json").is_file():
            raise TpprError(f"'{path}' is not a site's folder. Make one with: tppr site create")
        self.request = read_document(Request, self.path / "request.json")
        self.invitation = read_document(Invitation, self.path / "invitation.json")
        self.model = self.path / "model"
        self.run = self.path / "run"

    @classmethod
    def create(cls, path: Path, invitation_file: Path, name: str) -> "SiteFolder":
        try:
            name = _site_name(name)
        except ValueError as error:
            raise TpprError(f"Bad --name {name!r}: {error}.") from error
        invitation = read_document(Invitation, invitation_file)
        private, public = credentials.new_identity()
        mask_key = X25519PrivateKey.generate()
        request = Request(
            name=name, identity=public, mask_key=mask_key.public_key().public_bytes_raw().hex()
        )
        with _new_private_folder(path) as folder:
            write_private(folder / "identity.key", private)
            write_private(folder / "mask.key", mask_key.private_bytes_raw())
            (folder / "invitation.json").write_bytes(invitation.to_json())
            (folder / "request.json").write_bytes(request.to_json())
        return cls(path)

    def mask_key(self) -> X25519PrivateKey:
        try:
            return X25519PrivateKey.from_private_bytes((self.path / "mask.key").read_bytes())
        except ValueError as error:
            raise TpprError(f"'{self.path / 'mask.key'}' is damaged.") from error


@contextmanager
def _new_private_folder(path: Path) -> Iterator[Path]:
    """Filled under another name, so that it appears whole or not at all."""
    if holds_anything(path) or (path.exists() and any(path.iterdir())):
        raise TpprError(f"'{path}' is not empty. Give a new folder, so that no key is overwritten.")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    draft.mkdir(mode=0o700, parents=True)
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
