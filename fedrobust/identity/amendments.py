"""Create and change a roster file: the steps behind the ``fedrobust roster`` commands.

``propose``, ``admit``, ``revoke`` and ``rotate`` each write a proposal to the file. The proposal
comes into force once a quorum of organisations has called ``sign``. Each of these functions returns
the roster that it wrote.
"""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedrobust.errors import InputError, RefusedError, quote, suggest
from fedrobust.identity import documents
from fedrobust.identity.keyring import read_card, read_organisation_key
from fedrobust.identity.roster import Card, Roster, Version
from fedrobust.identity.signed_rosters import SignedRosters
from fedrobust.outputs import require_writable


def propose(
    path: Path, coordinator: Path | None, cards: Sequence[Path], second_server: Path | None = None
) -> Roster:
    """Write a new roster file that proposes the owners of ``cards`` as the first members."""
    if path.exists():
        raise InputError(f"{path} exists. Change it with admit or revoke, or name another file.")
    require_writable(path)
    members = [read_card(card) for card in cards]
    first_version = Version(
        number=1,
        previous=secrets.token_hex(16),
        coordinator=read_card(coordinator) if coordinator else None,
        second_server=read_card(second_server) if second_server else None,
        organisations=members,
    )
    return _write_proposal(path, Roster(versions=[], proposal=first_version), members)


def admit(path: Path, card_path: Path) -> Roster:
    """Propose that the card's organisation joins."""
    roster = documents.read_roster(path, in_force=False)
    cards = _newest_cards(roster)
    card = read_card(card_path)
    if card.name in cards:
        raise InputError(f"{card.name} is in {path} already. For new keys, use `roster rotate`.")
    return _write_proposal(path, roster, [*cards.values(), card])


def revoke(path: Path, name: str) -> Roster:
    """Propose that the named organisation leaves."""
    roster = documents.read_roster(path, in_force=False)
    cards = _newest_cards(roster)
    _require_member(name, cards, path)
    if len(cards) == 1:
        raise InputError(f"{name} is the last organisation in {path}. Admit another first.")
    del cards[name]
    return _write_proposal(path, roster, list(cards.values()))


def rotate(path: Path, card_path: Path) -> Roster:
    """Propose that this card replaces its organisation's current card."""
    card = read_card(card_path)
    roster = documents.read_roster(path, in_force=False)
    cards = _newest_cards(roster)
    _require_member(card.name, cards, path)
    if cards[card.name] == card:
        raise InputError(f"{path} has these keys already. Run `org init` on a new folder.")
    cards[card.name] = card
    return _write_proposal(path, roster, list(cards.values()))


def sign(path: Path, key_path: Path, *, replace: bool = False) -> Roster:
    """Add an organisation's signature to the proposal.

    If there is no proposal, the signature is added to the latest version, where it does no harm.
    With ``replace``, the key may sign although it has signed another proposal for this version.
    """
    roster = documents.read_roster(path, in_force=False)
    key = read_organisation_key(key_path)
    if roster.proposal is None:
        # Treat the latest version as a proposal. It has its quorum, so signing enacts it again.
        roster = Roster(versions=roster.versions[:-1], proposal=roster.latest)
    assert roster.proposal is not None

    voter_keys = {card.name: card.key for card in roster.voters.organisations}
    if voter_keys.get(key.name) != key.signer.public:
        raise InputError(
            f"{key_path} has no vote on this version of {path}. Only those of the version before "
            "sign, each with the key that it had then."
        )
    signed_rosters = SignedRosters(key_path)
    if signed_rosters.has_rival(roster.proposal) and not replace:
        raise InputError(
            f"{key_path} has signed another proposal for version {roster.proposal.number}, and two "
            "can fork the roster. Nothing was signed. If that one is in force, propose this change "
            "again on it. If all the others confirm that it was withdrawn, give --replace."
        )

    roster = roster.signed(key.name, key.signer)
    signed_rosters.record_signature(roster)
    documents.write(path, roster)
    return roster


def _newest_cards(roster: Roster) -> dict[str, Card]:
    """Return the proposal's cards by name, or the latest version's if there is no proposal."""
    version = roster.proposal or roster.latest
    return {card.name: card for card in version.organisations}


def _require_member(name: str, cards: Mapping[str, Card], path: Path) -> None:
    if name not in cards:
        raise InputError(f"{path} has no organisation {quote(name)}. {suggest(name, cards)}")


def _write_proposal(path: Path, roster: Roster, cards: Sequence[Card]) -> Roster:
    """Propose ``cards`` as the whole membership, and write the roster to ``path``."""
    for card in cards:
        if not card.nodes:
            raise InputError(f"{card.name}'s card has no node. It must run `org init --nodes 1`.")
    try:
        roster = roster.with_proposal(cards)
        roster.check()
    except RefusedError as refusal:
        raise InputError(f"No roster can be made, since {refusal}. Check the cards.") from None
    documents.write(path, roster)
    return roster
