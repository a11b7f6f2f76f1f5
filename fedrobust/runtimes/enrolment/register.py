"""The host's side of enrolment: its record of invitations, and the roster proposals that follow.

An organisation is first *invited*. When it has sent its card, it is an *applicant*. It is then
*proposed* in a version of the roster, and is a *member* once a quorum has signed that version. The
host only collects the signatures, and cannot admit anyone by itself.
"""

import hmac
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedrobust import files
from fedrobust.errors import InputError, RefusedError, quote
from fedrobust.identity import certificates, documents
from fedrobust.identity.keyring import link_key, read_card, read_organisation_key
from fedrobust.identity.roster import NAME_PATTERN, Card, Document, Name, Roster, Version
from fedrobust.identity.signing import digest, is_signed
from fedrobust.runtimes.enrolment.invitations import Invitation, require_unexpired
from fedrobust.runtimes.enrolment.messages import Application, Signature
from fedrobust.runtimes.job import Job
from fedrobust.runtimes.plans import RowSummary

_MIN_FOUNDERS = 2


class Entry(Document):
    """The host's record of one invitation, in ``invitations/NAME.json``."""

    format: Literal[1] = 1
    name: Name
    line: str
    """Only the hash of the invitation's line, so that whoever reads this file cannot apply."""
    expires: int
    application: Application | None = None
    """Set once the invitation has been used."""
    second_server: bool = Field(False, exclude_if=lambda value: not value)


class Register:
    """Reads and writes the host's invitations and its roster.

    It keeps nothing in memory, and changes the files under a lock, since ``fedrobust invite`` and
    a running ``fedrobust serve`` share them.
    """

    def __init__(self, job: Job) -> None:
        self._server = job.server
        self._is_gossip = job.schedule.mode == "gossip"
        self._hides_updates = job.privacy.hide_updates
        self._folder = Path(job.server.invitations)
        self._roster_path = Path(job.server.roster)
        self._key = read_organisation_key(Path(job.server.key))
        self._founding_nonce = digest(self._key.signer.sign("founding", "").encode())[:32]
        """Goes into the roster's first version, so that invitations can name that in advance."""

    # Questions.

    @property
    def roster(self) -> Roster | None:
        """The roster on disk, which may be only a proposal. None before the first proposal."""
        if not self._roster_path.exists():
            return None
        return documents.read_roster(self._roster_path, in_force=False)

    def is_founded(self) -> bool:
        """Whether the roster's first version is in force."""
        roster = self.roster
        return roster is not None and bool(roster.versions)

    def entries(self) -> list[Entry]:
        return [_read_entry(path) for path in sorted(self._folder.glob("*.json"))]

    def awaited(self) -> list[str]:
        """Return the names of those whose invitations are unused and still valid."""
        now = time.time()
        return [
            entry.name for entry in self.entries() if not entry.application and entry.expires >= now
        ]

    def applicants(self, roster: Roster | None) -> list[Card]:
        """Return the cards of those who have applied, and have never been in ``roster``."""
        members = _members(roster)
        cards = [
            entry.application.card
            for entry in self.entries()
            if entry.application and not entry.second_server
        ]
        return [
            card
            for card in cards
            if card.name not in members and not _was_ever_member(card, roster)
        ]

    def invited_second_server(self) -> str | None:
        """Return the name of whoever is invited to run the second server."""
        return next((entry.name for entry in self.entries() if entry.second_server), None)

    def second_server(self) -> Card | None:
        """Return the second server's card: the roster's, or else that of whoever has applied."""
        roster = self.roster
        if roster:
            return (roster.proposal or roster.latest).second_server
        for entry in self.entries():
            if entry.second_server and entry.application:
                return entry.application.card
        return None

    def summaries(self, version: Version) -> list[RowSummary]:
        """Return what the members in that version of the roster have told of their rows."""
        names = _cards_by_name(version)
        return [
            entry.application.summary
            for entry in self.entries()
            if entry.name in names and entry.application and entry.application.summary
        ]

    def is_member(self, name: str) -> bool:
        return name in _members(self.roster)

    def standings(self) -> dict[str, str]:
        """Return how far each organisation has got with joining, in words."""
        roster = self.roster
        awaited = self.awaited()
        standings = {}
        for entry in self.entries():
            if not entry.application:
                standings[entry.name] = "invited" if entry.name in awaited else "expired"
        for card in self.applicants(roster):
            standings[card.name] = "has applied"
        if second_server := self.second_server():
            standings[second_server.name] = "second server"
        if roster and roster.proposal:
            for name in roster.proposal.signers(roster.voters):
                standings[name] = "has signed"
        for name in _members(roster):
            standings[name] = "member"
        return standings

    def authority(self) -> bytes | None:
        """Return the ``ca.crt`` beside the server's certificate. None with a public authority."""
        path = Path(self._server.certificate).with_name(certificates.AUTHORITY)
        if self._server.public_ca or not path.is_file():
            return None
        return path.read_bytes()

    def card_of(self, name: str) -> Card | None:
        """Return the card of a member, an applicant or the second server. An ex-member has none."""
        second_server = self.second_server()
        if second_server and second_server.name == name:
            return second_server
        roster = self.roster
        members = _members(roster)
        if name in members:
            return members[name]
        entry = self._find_entry(name)
        if entry and entry.application and not _was_ever_member(entry.application.card, roster):
            return entry.application.card
        return None

    def check_invitation(self, line: str) -> Entry:
        """Return an invitation's entry. Raises ``RefusedError`` unless it can still be used."""
        try:
            entry = self._find_entry(Invitation.parse(line).name)
        except InputError:
            entry = None
        if not entry or not hmac.compare_digest(entry.line, digest(line.encode())):
            raise RefusedError("it has been altered, withdrawn or replaced")
        if entry.application:
            raise RefusedError("it has been used")
        require_unexpired(entry.expires)
        return entry

    # What the host does, with ``fedrobust invite``.

    def invite(
        self, names: Sequence[str], valid_seconds: float, *, second_server: bool = False
    ) -> list[Invitation]:
        """Make an invitation for each name. It replaces any unused one in the same name."""
        address = self._server.address
        if not address:
            raise InputError("Invitations need server.address: the HOST:PORT that members dial.")
        with self._locked():
            roster = self.roster
            authority = self.authority()
            self._require_names_free(names, roster)
            if second_server:
                self._require_second_server_wanted(names)
            founding = roster.id if roster and roster.versions else self._founding_nonce
            invitations = [
                Invitation(
                    name=name,
                    address=address,
                    expires=int(time.time() + valid_seconds),
                    secret=secrets.token_urlsafe(16),
                    authority=digest(authority) if authority else None,
                    coordinator=None if self._is_gossip else self._key.signer.public,
                    founding=founding,
                    second_server=second_server,
                )
                for name in names
            ]
            for invitation in invitations:
                line_hash = digest(invitation.line.encode())
                entry = Entry(
                    name=invitation.name,
                    line=line_hash,
                    expires=invitation.expires,
                    second_server=second_server,
                )
                self._write_entry(entry)
        return invitations

    def withdraw(self, names: Sequence[str]) -> None:
        """Forget these invitations, and any proposal to admit those who answered them."""
        with self._locked():
            roster = self.roster
            for name in names:
                if name in _members(roster):
                    raise InputError(f"{name} is a member. Use `fedrobust roster revoke`.")
                if roster and roster.versions and _is_second_server(name, roster.latest):
                    raise InputError(
                        f"{name} is the second server. Another one needs a new federation."
                    )
                if not self._find_entry(name):
                    raise InputError(f"There is no invitation for {quote(name)}. Check the name.")
            for name in names:
                self._entry_path(name).unlink(missing_ok=True)

            if roster is None or roster.proposal is None:
                return
            proposed = [*roster.proposal.organisations, roster.proposal.second_server]
            if any(card and card.name in names for card in proposed):
                if roster.versions:
                    documents.write(self._roster_path, Roster(versions=roster.versions))
                else:
                    self._roster_path.unlink()

    # What the desk does, for organisations' requests.

    def apply(self, line: str, application: Application) -> None:
        """Record an application, which uses its invitation up, or raise ``RefusedError``."""
        with self._locked():
            entry = self.check_invitation(line)
            card = application.card
            if card.name != entry.name or not card.nodes:
                raise RefusedError(f"it is for {entry.name}, whose card must list a node")
            try:
                for node in card.nodes:
                    link_key(node)
            except ValueError:
                raise RefusedError("the card holds something that is not a key") from None
            self._require_distinct(card)
            self._write_entry(entry.model_copy(update={"application": application}))

    def propose(self, min_founders: int) -> list[Card]:
        """Propose a version of the roster for waiting applicants, and return their cards.

        The first version is proposed when all who are invited have applied, and they are at least
        ``min_founders``. Each later one adds one applicant. An open proposal is never changed, so
        that nobody is asked to sign two for one version.
        """
        with self._locked():
            roster = self.roster
            if roster and roster.proposal:
                return []
            applicants = self.applicants(roster)
            if not applicants:
                return []

            if roster:
                newcomer = applicants[0]
                proposed = roster.with_proposal([*roster.latest.organisations, newcomer])
                documents.write(self._roster_path, proposed)
                return [newcomer]

            if self.awaited() or len(applicants) < max(min_founders, _MIN_FOUNDERS):
                return []
            second_server = self.second_server()
            if self._hides_updates and not second_server:
                return []
            host = None if self._is_gossip else read_card(Path(self._server.key).parent)
            first = Version(
                number=1,
                previous=self._founding_nonce,
                coordinator=host,
                second_server=second_server,
                organisations=applicants,
            )
            documents.write(self._roster_path, Roster(versions=[], proposal=first))
            return applicants

    def sign(self, name: str, sent: Signature) -> None:
        """Add an organisation's signature to the proposal, which may bring that into force."""
        with self._locked():
            roster = self.roster
            if roster and any(version.id == sent.version for version in roster.versions):
                return  # the version has come into force meanwhile, and needs no more signatures
            if not (roster and roster.proposal and roster.proposal.id == sent.version):
                raise RefusedError("that proposal has been withdrawn")
            voter = _cards_by_name(roster.voters).get(name)
            if not voter or not is_signed(voter.key, "roster", sent.version, sent.signature):
                raise RefusedError("the signature is not that of a member with a vote")
            documents.write(self._roster_path, roster.with_signature(name, sent.signature))

    def _require_distinct(self, card: Card) -> None:
        """Refuse a card that shares its name or a key with a member's or an applicant's."""
        roster = self.roster
        others = _cards_by_name(roster.proposal or roster.latest) if roster else {}
        others |= {applicant.name: applicant for applicant in self.applicants(roster)}
        if second_server := self.second_server():
            others[second_server.name] = second_server
        everyone = [card, *others.values()]
        draft = Version(number=1, previous="", coordinator=None, organisations=everyone)
        draft.check(None, signed=False)

    def _require_second_server_wanted(self, names: Sequence[str]) -> None:
        if not self._hides_updates:
            raise InputError(
                "Only a federation that hides its updates has a second server. Set "
                "privacy.hide_updates = true in its file, before any member joins."
            )
        if self.roster:
            raise InputError(
                "The second server is in the first roster, and that has been drawn up. To hide "
                "updates, or to change the second server, found a new federation."
            )
        if len(names) > 1:
            raise InputError("There is one second server. Name one.")
        invited = self.invited_second_server()
        if invited and invited != names[0]:
            raise InputError(f"There is one second server, {invited}. To change it, --withdraw it.")
        if self._key.name.lower() == names[0].lower():
            raise InputError("Another organisation than the host must run the second server.")

    def _require_names_free(self, names: Sequence[str], roster: Roster | None) -> None:
        """Raise ``InputError`` for a name that is invalid or taken. Case does not matter."""
        why_taken = {name.lower(): "is a member already" for name in _members(roster)}
        for card in self.applicants(roster):
            why_taken[card.name.lower()] = "has applied. To invite it afresh, first use --withdraw"
        if second_server := self.second_server():
            why_taken[second_server.name.lower()] = "is the second server"
        for name in names:
            if not re.fullmatch(NAME_PATTERN, name):
                raise InputError(
                    f"{quote(name)} cannot be a name. Use up to 64 of A–Z, 0–9, . _ and -"
                )
            if name.lower() in why_taken:
                raise InputError(f"{name} {why_taken[name.lower()]}.")
            why_taken[name.lower()] = "is named twice"

    def _find_entry(self, name: str) -> Entry | None:
        """Return the entry for ``name``, which may be untrusted text, if there is one."""
        if not re.fullmatch(NAME_PATTERN, name) or not self._entry_path(name).exists():
            return None
        return _read_entry(self._entry_path(name))

    def _write_entry(self, entry: Entry) -> None:
        documents.write(self._entry_path(entry.name), entry)

    def _entry_path(self, name: str) -> Path:
        return self._folder / f"{name.lower()}.json"

    def _locked(self) -> AbstractContextManager[None]:
        return files.locked(self._folder / ".lock")


def _read_entry(path: Path) -> Entry:
    return documents.read(Entry, path, "a record of an invitation")


def _cards_by_name(version: Version) -> dict[str, Card]:
    return {card.name: card for card in version.organisations}


def _members(roster: Roster | None) -> dict[str, Card]:
    """Return the cards in the version that is in force, if one is."""
    return _cards_by_name(roster.latest) if roster and roster.versions else {}


def _is_second_server(name: str, version: Version) -> bool:
    return version.second_server is not None and version.second_server.name == name


def _was_ever_member(card: Card, roster: Roster | None) -> bool:
    """Whether the card's key is in any version that has been in force."""
    versions = roster.versions if roster else []
    return any(card.key == member.key for version in versions for member in version.organisations)
