"""A member's mask: random words that only that member and the second server can work out.

The member makes a key pair for one use, and publishes its public half. ECDH between that and the
second server's key gives both the same secret. HKDF turns the secret into a key for AES in counter
mode, whose stream is the mask. So the second server's share of an update takes 49 bytes to send.
"""

import numpy as np
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedrobust.aggregation.spaces.flat import Array

WORD = np.dtype("<u4")
"""Shares are arrays of these. Their arithmetic wraps around at 2³²."""

PrivateKey = ec.EllipticCurvePrivateKey


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def key_for_simulation(seed: int) -> PrivateKey:
    """A key that follows from a seed, and so is no secret."""
    return ec.derive_private_key(seed + 1, ec.SECP384R1())


def public_half(key: PrivateKey) -> str:
    """The public key as a roster writes it: a compressed point, in hexadecimal."""
    point_format = serialization.PublicFormat.CompressedPoint
    return key.public_key().public_bytes(serialization.Encoding.X962, point_format).hex()


def read_public_key(text: str) -> ec.EllipticCurvePublicKey:
    """Raises ``ValueError`` if ``text`` is no point on the curve."""
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP384R1(), bytes.fromhex(text))


def agreed_words(own_key: PrivateKey, other_key: str, purpose: str, count: int) -> Array:
    """Random words that the holder of ``other_key`` can work out too, and nobody else."""
    return random_words(own_key.exchange(ec.ECDH(), read_public_key(other_key)), purpose, count)


def random_words(secret: bytes, purpose: str, count: int) -> Array:
    """``count`` words that follow from ``secret``. Each ``purpose`` gives unrelated ones."""
    key = HKDF(hashes.SHA256(), 32, salt=None, info=f"fedrobust {purpose}".encode()).derive(secret)
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(count * WORD.itemsize)), WORD)


def signed(words: Array) -> Array:
    """Read words as the numbers from −2³¹ to 2³¹ − 1."""
    return words.view("<i4")


def add_multiple(total: Array, weight: int, words: Array) -> None:
    """Add ``weight`` times ``words`` to ``total``, in place. The weight may be negative."""
    total += WORD.type(weight % 2**32) * words
