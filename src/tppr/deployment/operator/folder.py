"""The operator's folder, and its list of admitted sites."""

from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field

from tppr.data.names import name_key
from tppr.deployment.protocol import credentials
from tppr.deployment.protocol.credentials import write_private
from tppr.deployment.protocol.membership import (
    Invitation,
    Request,
    checked_host,
    new_private_folder,
    read_document,
)
from tppr.errors import TpprError
from tppr.storage.documents import Document
from tppr.storage.files import write_atomically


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
            host = checked_host(host)
        except ValueError as error:
            raise TpprError(f"Bad --host {host!r}: {error}.") from error
        authority, certificate, key = credentials.new_certificates(host)
        invitation = Invitation(host=host, port=port, authority=authority)
        with new_private_folder(path) as folder:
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
