"""Mutual TLS with no certificate authority: a certificate is trusted if its key is in the roster.

gRPC verifies a certificate only against root certificates. But a root is no more than a name and a
public key. So each peer makes a root for every link key in the roster (``roots``), and each node
issues its own certificate under its own link key (``identity``).
"""

from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedrobust.identity.signing import digest

HOST = "peer.fedrobust.invalid"
"""The host name in every certificate. Peers are told apart by their keys, not their addresses."""

MAX_ROOTS = 2000
"""A server lists its roots' names in the handshake, which has 64 KiB for them."""

_PEM = serialization.Encoding.PEM


def identity(key: ec.EllipticCurvePrivateKey) -> tuple[bytes, bytes]:
    """Return a node's private key and its certificate, both as PEM."""
    builder = _certificate_builder(key.public_key(), subject=_common_name("node"))
    host_names = x509.SubjectAlternativeName([x509.DNSName(HOST)])
    certificate = builder.add_extension(host_names, critical=False).sign(key, hashes.SHA256())
    private_key = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private_key, certificate.public_bytes(_PEM)


def roots(keys: Iterable[ec.EllipticCurvePublicKey]) -> bytes:
    """Return a root certificate for each public key, joined as PEM."""
    # Nothing checks a root's own signature, so any key will do to make it.
    throwaway_key = ec.generate_private_key(ec.SECP256R1())
    is_authority = x509.BasicConstraints(ca=True, path_length=0)
    certificates = []
    for key in keys:
        builder = _certificate_builder(key, subject=_issuer_name(key))
        builder = builder.add_extension(is_authority, critical=True)
        certificates.append(builder.sign(throwaway_key, hashes.SHA256()).public_bytes(_PEM))
    return b"".join(certificates)


def key_in_certificate(certificate: bytes) -> str:
    """Return a certificate's public key as a roster spells it, or "" for another kind of key."""
    key = x509.load_pem_x509_certificate(certificate).public_key()
    return _compressed_point(key).hex() if isinstance(key, ec.EllipticCurvePublicKey) else ""


def _certificate_builder(
    key: ec.EllipticCurvePublicKey, subject: x509.Name
) -> x509.CertificateBuilder:
    """Start a certificate that never expires. A key stops counting when it leaves the roster."""
    return x509.CertificateBuilder(
        issuer_name=_issuer_name(key),
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(2000, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    )


def _issuer_name(key: ec.EllipticCurvePublicKey) -> x509.Name:
    """Derive a name from a key, so that the node and whoever makes its root choose the same one."""
    return _common_name(digest(_compressed_point(key))[:16])


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _compressed_point(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint)
