"""A site's folder: its keys, its invitation, and the model that it was sent."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from tppr.deployment.protocol import credentials
from tppr.deployment.protocol.credentials import write_private
from tppr.deployment.protocol.membership import (
    Invitation,
    Request,
    checked_site_name,
    new_private_folder,
    read_document,
)
from tppr.errors import TpprError

_WITHDRAWS = "withdraws"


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
            name = checked_site_name(name)
        except ValueError as error:
            raise TpprError(f"Bad --name {name!r}: {error}.") from error
        invitation = read_document(Invitation, invitation_file)
        private, public = credentials.new_identity()
        mask_key = X25519PrivateKey.generate()
        request = Request(
            name=name, identity=public, mask_key=mask_key.public_key().public_bytes_raw().hex()
        )
        with new_private_folder(path) as folder:
            write_private(folder / "identity.key", private)
            write_private(folder / "mask.key", mask_key.private_bytes_raw())
            (folder / "invitation.json").write_bytes(invitation.to_json())
            (folder / "request.json").write_bytes(request.to_json())
        return cls(path)

    @property
    def withdraws(self) -> bool:
        """Whether the site brings nothing more, and wants back all that it gave."""
        return (self.path / _WITHDRAWS).exists()

    @withdraws.setter
    def withdraws(self, wanted: bool) -> None:
        if wanted:
            (self.path / _WITHDRAWS).touch()
        else:
            (self.path / _WITHDRAWS).unlink(missing_ok=True)

    def mask_key(self) -> X25519PrivateKey:
        try:
            return X25519PrivateKey.from_private_bytes((self.path / "mask.key").read_bytes())
        except ValueError as error:
            raise TpprError(f"'{self.path / 'mask.key'}' is damaged.") from error
