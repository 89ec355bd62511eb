"""Certificates and keys."""

import hashlib
import ipaddress
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_public_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID

_LIFETIME = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)


def write_private(path: Path, content: bytes) -> None:
    """The file is its owner's alone from its first byte."""
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
        stream.write(content)


def fingerprint(*texts: str) -> str:
    """Short enough to read out over the telephone."""
    return hashlib.sha256("\n".join(texts).encode()).digest()[:12].hex("-", 2)


def new_certificates(host: str) -> tuple[str, str, bytes]:
    """An authority's certificate, the server's, and the server's private key, as PEM.

    The authority's own key is thrown away, so it can never vouch for another server.
    """
    authority_key, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, now = _name("tppr federation"), datetime.now(UTC)

    def certify(
        subject: x509.Name, own: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> str:
        public, serial = own.public_key(), x509.random_serial_number()
        builder = x509.CertificateBuilder(
            issuer, subject, public, serial, now - _CLOCK_SKEW, now + _LIFETIME
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM).decode()

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    names = map(_address, dict.fromkeys([host, "localhost", "127.0.0.1"]))
    return (
        certify(issuer, authority_key, x509.BasicConstraints(True, 0), signs_certificates),
        certify(
            _name("tppr server"),
            key,
            x509.BasicConstraints(False, None),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(list(names)),
        ),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def new_identity() -> tuple[bytes, str]:
    """A site's private and public key, each in the form that Flower reads."""
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return private, _pem(key.public_key())


def checked_identity(text: str) -> str:
    """Flower compares keys as bytes, so a key is written anew, whatever its line ends."""
    key = load_pem_public_key(text.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey) or not isinstance(key.curve, ec.SECP384R1):
        raise ValueError("must be a P-384 public key")
    return _pem(key)


def checked_certificate(text: str) -> str:
    return x509.load_pem_x509_certificate(text.encode()).public_bytes(Encoding.PEM).decode()


def _pem(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
