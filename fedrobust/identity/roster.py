"""The roster: the list of a federation's organisations, as a chain of versions that they sign.

Each organisation is listed by its ``Card`` of public keys. Each ``Version`` names the version
before it, and comes into force once a quorum of that earlier version's organisations has signed it.
Any two quorums share an honest organisation, so ``f`` hostile ones can neither change the roster
nor fork it.

These models are immutable: a method that changes one returns a copy.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedrobust.errors import RefusedError
from fedrobust.identity.signing import Signer, digest, is_signed

MAX_NODES = 1024

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
"""The pattern that an organisation's name must match."""
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Key = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Document(BaseModel):
    """The base of models that are kept as JSON files: immutable, and validated strictly."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class NodeKeys(Document):
    """One node's public keys."""

    signing: Key
    """The Ed25519 key that verifies the node's updates."""
    link: Annotated[str, Field(pattern=r"^0[23][0-9a-f]{96}$")]
    """A compressed P-384 point, by which Flower and TLS identify the node."""


class Card(Document):
    """An organisation's name and public keys."""

    format: Literal[1] = 1
    name: Name
    key: Key
    """The Ed25519 key that signs rosters. A coordinator's key also signs its tasks and ledger."""
    nodes: list[NodeKeys] = Field(max_length=MAX_NODES)

    @property
    def fingerprint(self) -> str:
        """A short hash of the card, for people to compare over another channel."""
        return _hash(self)[:32]


class Version(Document):
    """One version of the roster, with the signatures that put it in force."""

    number: int = Field(ge=1)
    previous: str
    """The id of the version before. In the first version, a random string."""
    coordinator: Card | None
    """None in a federation that only gossips."""
    second_server: Card | None = Field(None, exclude_if=lambda card: card is None)
    """If there is one, members hide their updates, with masks that only its first node can undo."""
    organisations: list[Card] = Field(min_length=1)
    signatures: dict[Name, str] = Field(default_factory=dict)

    @property
    def id(self) -> str:
        """The hash of everything but the signatures. This is what organisations sign."""
        return _hash(self.model_copy(update={"signatures": {}}))

    @property
    def quorum(self) -> int:
        """The number of this version's organisations that must sign the next version."""
        return quorum(len(self.organisations))

    @property
    def coordinator_key(self) -> str | None:
        return self.coordinator.key if self.coordinator else None

    @property
    def second_server_key(self) -> str | None:
        """The public key with which members agree their masks."""
        return self.second_server.nodes[0].link if self.second_server else None

    def check(self, before: "Version | None", *, signed: bool = True) -> None:
        """Raise ``RefusedError`` unless this version is a valid successor of ``before``.

        ``before`` is None for the first version. With ``signed=False``, no quorum is required.
        """
        number = before.number + 1 if before else 1
        if self.number != number or (before and self.previous != before.id):
            raise RefusedError(f"version {number} does not follow the one before it")
        if before and self.coordinator_key != before.coordinator_key:
            raise RefusedError(f"version {number} has another coordinator")
        if before and self.second_server != before.second_server:
            raise RefusedError(f"version {number} has another second server")
        _require_distinct(self.organisations)
        if self.second_server:
            if not (self.coordinator and self.second_server.nodes):
                raise RefusedError("a second server needs a coordinator, and a node of its own")
            _require_distinct([self.second_server, self.coordinator])
            _require_distinct([self.second_server, *self.organisations])
        voters = before if before else self  # the first version is signed by its own members
        if signed and len(self.signers(voters)) < voters.quorum:
            raise RefusedError(f"version {number} lacks {voters.quorum} valid signatures")

    def keys(self) -> dict[str, list[str]]:
        """Return the signing keys of each organisation's nodes, by the organisation's name."""
        return {card.name: [node.signing for node in card.nodes] for card in self.organisations}

    def signature(self, key: Signer) -> str:
        """Return the signature with which ``key`` approves this version."""
        return key.sign("roster", self.id)

    def signed(self, name: str, key: Signer) -> "Version":
        """Return a copy that the organisation ``name`` has signed with ``key``."""
        return self.with_signature(name, self.signature(key))

    def with_signature(self, name: str, signature: str) -> "Version":
        """Return a copy with one more signature, which is not checked here."""
        return self.model_copy(update={"signatures": self.signatures | {name: signature}})

    def signers(self, voters: "Version") -> list[str]:
        """Return the organisations of ``voters`` whose signature on this version is valid."""
        version_id = self.id
        return [
            card.name
            for card in voters.organisations
            if card.name in self.signatures
            and is_signed(card.key, "roster", version_id, self.signatures[card.name])
        ]


class Roster(Document):
    """Every version that has come into force, and any proposal for the next."""

    format: Literal[1] = 1
    versions: list[Version]
    proposal: Version | None = None
    """The next version, while it gathers signatures. It has no effect until it has a quorum."""

    @property
    def latest(self) -> Version:
        """The version in force."""
        return self.versions[-1]

    @property
    def id(self) -> str:
        """The first version's id, which identifies the federation."""
        return self.versions[0].id

    @property
    def voters(self) -> Version:
        """The version whose organisations sign the proposal. A first version signs itself."""
        assert self.proposal is not None, "only a proposal has voters"
        return self.latest if self.versions else self.proposal

    def changes(self) -> list[tuple[Card, str]]:
        """Pair each card with what the proposal does to it: "joins", "leaves", "new keys" or ""."""
        old = {card.name: card for card in self.latest.organisations} if self.versions else {}
        new = {card.name: card for card in (self.proposal or self.latest).organisations}
        changes = []
        for name, card in (old | new).items():
            if name not in new:
                change = "leaves"
            elif name not in old:
                change = "joins"
            elif old[name] != new[name]:
                change = "new keys"
            else:
                change = ""
            changes.append((card, change))
        return changes

    def check(self) -> None:
        """Raise ``RefusedError`` unless each version, and any proposal, follows the one before."""
        before = None
        for version in self.versions:
            version.check(before)
            before = version
        if self.proposal:
            self.proposal.check(before, signed=False)

    def versions_after(self, known: "Roster") -> list[Version]:
        """Return the versions that this roster adds to ``known``. Refuse a rollback or a fork."""
        if self.id != known.id:
            raise RefusedError("it is another federation's roster")
        known_number = known.latest.number
        if self.latest.number < known_number:
            raise RefusedError(
                f"it is at version {self.latest.number}, and version {known_number} is in force"
            )
        # This roster may not have been checked yet, so it may be shorter than its numbers say.
        too_short = len(self.versions) < known_number
        if too_short or self.versions[known_number - 1].id != known.latest.id:
            raise RefusedError(f"its version {known_number} is not the one in force")
        return self.versions[known_number:]

    def with_proposal(self, organisations: Sequence[Card]) -> "Roster":
        """Return a copy that proposes these organisations as the next version.

        This replaces any current proposal, and drops the signatures that it had gathered.
        """
        _require_distinct(organisations)
        base = self.proposal or self.latest
        changes: dict[str, Any] = {"organisations": list(organisations), "signatures": {}}
        if not self.proposal:
            changes |= {"number": base.number + 1, "previous": base.id}
        return Roster(versions=self.versions, proposal=base.model_copy(update=changes))

    def signed(self, name: str, key: Signer) -> "Roster":
        """Return a copy whose proposal the organisation ``name`` has signed with ``key``."""
        assert self.proposal is not None, "only a proposal is signed"
        return self.with_signature(name, self.proposal.signature(key))

    def with_signature(self, name: str, signature: str) -> "Roster":
        """Return a copy with one more signature, which may bring the proposal into force."""
        assert self.proposal is not None, "only a proposal is signed"
        proposal = self.proposal.with_signature(name, signature)
        if len(proposal.signers(self.voters)) >= self.voters.quorum:
            return Roster(versions=[*self.versions, proposal])
        return Roster(versions=self.versions, proposal=proposal)


def quorum(n: int) -> int:
    """Return ``⌊(n + f)/2⌋ + 1``, where ``f`` is the largest number below a third of ``n``."""
    f = (n - 1) // 3
    return (n + f) // 2 + 1


def _require_distinct(cards: Sequence[Card]) -> None:
    """Refuse a repeated name or key. One key under two names would vote twice, or send twice."""
    seen: set[str] = set()
    for card in cards:
        identifiers = [card.name.lower(), card.key]
        for node in card.nodes:
            identifiers += [node.signing, node.link]
        for identifier in identifiers:
            if identifier in seen:
                raise RefusedError(f"the name or a key of {card.name} is there twice")
            seen.add(identifier)


def _hash(document: Document) -> str:
    return digest(json.dumps(document.model_dump(), sort_keys=True).encode())
