"""Changes to a roster file. Each is a proposal until a quorum has signed it."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from fedrobust.errors import InputError, RefusedError, quote, suggest
from fedrobust.identity import documents
from fedrobust.identity.keyring import read_card, read_organisation_key
from fedrobust.identity.roster import Card, Roster, Version
from fedrobust.identity.signed_rosters import SignedRosters
from fedrobust.outputs import require_writable


def propose(path: Path, coordinator: Path | None, cards: Sequence[Path]) -> Roster:
    if path.exists():
        raise InputError(f"{path} exists. Change it with admit or revoke, or name another file.")
    require_writable(path)
    members = [read_card(card) for card in cards]
    first = Version(
        number=1,
        previous=secrets.token_hex(16),
        coordinator=read_card(coordinator) if coordinator else None,
        organisations=members,
    )
    return _proposed(path, Roster(versions=[], proposal=first), members)


def admit(path: Path, card_path: Path) -> Roster:
    (roster, cards), card = _read(path), read_card(card_path)
    if card.name in cards:
        raise InputError(f"{card.name} is in {path} already. For new keys, use `roster rotate`.")
    return _proposed(path, roster, [*cards.values(), card])


def revoke(path: Path, name: str) -> Roster:
    roster, cards = _read(path, name)
    if len(cards) == 1:
        raise InputError(f"{name} is the last organisation in {path}. Admit another first.")
    return _proposed(path, roster, [card for card in cards.values() if card.name != name])


def rotate(path: Path, card_path: Path) -> Roster:
    roster, cards = _read(path, (card := read_card(card_path)).name)
    if cards[card.name] == card:
        raise InputError(f"{path} has these keys already. Run `org init` on a new folder.")
    return _proposed(path, roster, list((cards | {card.name: card}).values()))


def sign(path: Path, key_path: Path, *, replace: bool = False) -> Roster:
    """A roster that has just come into force takes more signatures too, which do no harm.

    With ``replace``, the key may sign although it has signed another proposal for this version.
    """
    roster, key = documents.read_roster(path, in_force=False), read_organisation_key(key_path)
    if roster.proposal is None:
        roster = Roster(versions=roster.versions[:-1], proposal=roster.latest)
    if (key.name, key.signer.public) not in [(c.name, c.key) for c in roster.voters.organisations]:
        raise InputError(
            f"{key_path} has no vote on this version of {path}. Only those of the version before "
            "sign, each with the key that it had then."
        )
    assert roster.proposal is not None
    signed = SignedRosters(key_path)
    if signed.has_rival(roster.proposal) and not replace:
        raise InputError(
            f"{key_path} has signed another proposal for version {roster.proposal.number}, and two "
            "can fork the roster. Nothing was signed. If that one is in force, propose this change "
            "again on it. If all the others confirm that it was withdrawn, give --replace."
        )
    roster = roster.signed(key.name, key.signer)
    signed.note(roster)
    documents.write(path, roster)
    return roster


def _read(path: Path, member: str | None = None) -> tuple[Roster, dict[str, Card]]:
    roster = documents.read_roster(path, in_force=False)
    cards = {card.name: card for card in (roster.proposal or roster.latest).organisations}
    if member is not None and member not in cards:
        raise InputError(f"{path} has no organisation {quote(member)}. {suggest(member, cards)}")
    return roster, cards


def _proposed(path: Path, roster: Roster, cards: Sequence[Card]) -> Roster:
    for card in (card for card in cards if not card.nodes):
        raise InputError(f"{card.name}'s card has no node. It must run `org init --nodes 1`.")
    try:
        roster = roster.proposing(cards)
    except RefusedError as refusal:
        raise InputError(f"No roster can be made, since {refusal}. Check the cards.") from None
    documents.write(path, roster)
    return roster
