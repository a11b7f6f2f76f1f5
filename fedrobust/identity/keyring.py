"""Make and read an organisation's secret keys.

A key folder holds ``organisation.key``, which signs rosters, and a ``node-N.key`` for each machine
that trains. ``card.json`` lists their public halves, and is the only file that others need.
"""

import os
import re
import secrets
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field

from fedrobust.errors import InputError, quote
from fedrobust.identity import documents
from fedrobust.identity.roster import MAX_NODES, NAME_PATTERN, Card, Document, Name, NodeKeys
from fedrobust.identity.signing import Signer

CARD = "card.json"
ORGANISATION_KEY = "organisation.key"


class OrganisationKey(Document):
    """The secret key with which an organisation signs rosters."""

    format: Literal[1] = 1
    name: Name
    secret: str = Field(pattern=r"^[0-9a-f]{64}$", repr=False)

    @property
    def signer(self) -> Signer:
        return Signer(bytes.fromhex(self.secret))


class NodeKey(OrganisationKey):
    """One node's secret keys: ``secret`` signs its updates, and ``link_secret`` its connections."""

    link_secret: str = Field(pattern=r"^[0-9a-f]{96}$", repr=False)

    @property
    def link(self) -> ec.EllipticCurvePrivateKey:
        """The P-384 private key with which the node authenticates its connections."""
        return ec.derive_private_key(int(self.link_secret, 16), ec.SECP384R1())

    @property
    def public(self) -> NodeKeys:
        """The public halves of both keys, as a card lists them."""
        point = self.link.public_key().public_bytes(
            serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
        )
        return NodeKeys(signing=self.signer.public, link=point.hex())


def link_key(keys: NodeKeys) -> ec.EllipticCurvePublicKey:
    """Decode a node's public link key. Raises ``ValueError`` if the point is not on the curve."""
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP384R1(), bytes.fromhex(keys.link))


def node_path(folder: Path, number: int) -> Path:
    """Return the path of a node's key file. Nodes are numbered from 1."""
    return folder / f"node-{number}.key"


def initialise(folder: Path, name: str, nodes: int | None) -> Card:
    """Write a card that lists ``nodes`` nodes, and create any key that is missing.

    No key is ever replaced. With ``nodes=None``, an existing card keeps its number of nodes, and a
    new card gets one node.
    """
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"{quote(name)} cannot be a name. Use up to 64 of A–Z, 0–9, . _ and -")
    existing_card = read_card(folder) if (folder / CARD).exists() else None
    if nodes is None:
        nodes = len(existing_card.nodes) if existing_card else 1
    if not 0 <= nodes <= MAX_NODES:
        raise InputError(f"An organisation has up to {MAX_NODES} nodes. Lower --nodes.")

    base_card = existing_card or _card_without_nodes(folder / ORGANISATION_KEY, name)
    if base_card.name != name:
        raise InputError(f"{folder} holds the keys of {base_card.name}. Name another folder.")

    # Listed nodes are copied from the card, since their key files may be on other machines.
    node_keys = base_card.nodes[:nodes]
    for number in range(len(node_keys) + 1, nodes + 1):
        node_keys.append(_read_or_create_node_key(node_path(folder, number), name).public)
    card = Card(name=name, key=base_card.key, nodes=node_keys)
    documents.write(folder / CARD, card)
    return card


def read_card(path: Path) -> Card:
    """Read a card, given its file or its key folder."""
    if path.is_dir():
        path = path / CARD
    return documents.read(Card, path, "a card.json")


def read_organisation_key(path: Path) -> OrganisationKey:
    """Read an organisation's key, given its file or its key folder."""
    if path.is_dir():
        path = path / ORGANISATION_KEY
    key = documents.read(OrganisationKey, path, "an organisation.key")
    _require_private(path)
    return key


def read_node_key(path: Path) -> NodeKey:
    """Read a node's keys. A key folder stands for its first node."""
    if path.is_dir():
        path = node_path(path, 1)
    key = documents.read(NodeKey, path, "a node-N.key")
    _require_private(path)
    return key


def _card_without_nodes(key_path: Path, name: str) -> Card:
    """Return a card for the organisation key in ``key_path``, which is created if it is missing."""
    if not key_path.exists():
        new_key = OrganisationKey(name=name, secret=secrets.token_hex(32))
        documents.write(key_path, new_key, private=True)
    key = read_organisation_key(key_path)
    return Card(name=key.name, key=key.signer.public, nodes=[])


def _read_or_create_node_key(path: Path, name: str) -> NodeKey:
    if not path.exists():
        link_secret = ec.generate_private_key(ec.SECP384R1()).private_numbers().private_value
        key = NodeKey(name=name, secret=secrets.token_hex(32), link_secret=f"{link_secret:096x}")
        documents.write(path, key, private=True)
    return read_node_key(path)


def _require_private(path: Path) -> None:
    if os.name == "posix" and path.stat().st_mode & 0o007:
        raise InputError(f"Other users can read {path}. Run: chmod 600 {path}")
