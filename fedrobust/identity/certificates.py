"""A small certificate authority, for a coordinator that has no other source of TLS certificates.

``issue`` fills a folder with the authority (``ca.crt``, ``ca.key``) and the coordinator's
certificate (``server.crt``, ``server.key``). Members need only ``ca.crt``.
"""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedrobust import files
from fedrobust.errors import InputError, quote

AUTHORITY = "ca.crt"
CERTIFICATE = "server.crt"
PRIVATE_KEY = "server.key"
_AUTHORITY_KEY = "ca.key"

_AUTHORITY_NAME = "fedrobust CA"
_AUTHORITY_DAYS = 3650


def issue(folder: Path, hosts: Sequence[str], days: float) -> datetime:
    """Issue or renew ``server.crt``, and return the time at which it expires.

    With no ``hosts``, the current certificate's hosts are used. An existing authority is kept, so
    members need no new file after a renewal.
    """
    if hosts:
        host_names = [_alternative_name(host) for host in hosts]
    else:
        host_names = _alternative_names_in(folder / CERTIFICATE)

    if (folder / AUTHORITY).exists():
        authority_key = _read_key(folder / _AUTHORITY_KEY)
    else:
        authority_key = _read_or_create_key(folder / _AUTHORITY_KEY)
        _write_authority(folder / AUTHORITY, authority_key)

    _write_certificate(
        folder / CERTIFICATE,
        subject="fedrobust coordinator",
        subject_key=_read_or_create_key(folder / PRIVATE_KEY),
        authority_key=authority_key,
        days=days,
        critical=[x509.BasicConstraints(ca=False, path_length=None)],
        non_critical=[
            x509.SubjectAlternativeName(host_names),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        ],
    )
    return expiry(folder / CERTIFICATE)


def expiry(path: Path) -> datetime:
    """Return the time at which the certificate in ``path`` expires."""
    return _read_certificate(path).not_valid_after_utc


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{path} is missing, or is not a PEM certificate. Check the path, or make one with "
            f"`fedrobust certificate HOST --out {path.parent}`."
        ) from None


def _alternative_names_in(path: Path) -> list[x509.GeneralName]:
    extensions = _read_certificate(path).extensions
    return list(extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _alternative_name(host: str) -> x509.GeneralName:
    """Convert an IP address or a host name to the form in which a certificate lists it."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not (host.isascii() and host.replace(".", "").replace("-", "").isalnum()):
            raise InputError(
                f"{quote(host)} is not a host name or an IP address. Leave out any port or https://"
            ) from None
        return x509.DNSName(host)


def _read_or_create_key(path: Path) -> Any:
    if not path.exists():
        pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        files.write_bytes(path, pem, private=True)
    return _read_key(path)


def _read_key(path: Path) -> Any:
    try:
        return serialization.load_pem_private_key(path.read_bytes(), password=None)
    except (OSError, ValueError, TypeError):
        raise InputError(
            f"{path} is missing or damaged. Restore it, or name a new folder."
        ) from None


def _write_authority(path: Path, key: Any) -> None:
    """Write a self-signed certificate that may sign only certificates and revocation lists."""
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    _write_certificate(
        path,
        subject=_AUTHORITY_NAME,
        subject_key=key,
        authority_key=key,
        days=_AUTHORITY_DAYS,
        critical=[x509.BasicConstraints(ca=True, path_length=0), usage],
        non_critical=[],
    )


def _write_certificate(
    path: Path,
    *,
    subject: str,
    subject_key: Any,
    authority_key: Any,
    days: float,
    critical: Sequence[x509.ExtensionType],
    non_critical: Sequence[x509.ExtensionType],
) -> None:
    now = datetime.now(UTC)
    public_key = subject_key.public_key()
    builder = x509.CertificateBuilder(
        issuer_name=_common_name(_AUTHORITY_NAME),
        subject_name=_common_name(subject),
        public_key=public_key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=days),
    )
    key_identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(public_key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
    ]
    for extension in critical:
        builder = builder.add_extension(extension, critical=True)
    for extension in [*non_critical, *key_identifiers]:
        builder = builder.add_extension(extension, critical=False)
    certificate = builder.sign(authority_key, hashes.SHA256())
    files.write_bytes(path, certificate.public_bytes(serialization.Encoding.PEM))


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
