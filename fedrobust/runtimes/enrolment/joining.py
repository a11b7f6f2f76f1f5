"""From an invitation to a member's folder. Its keys are made here, and only its card is sent."""

import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fedrobust import files
from fedrobust.errors import InputError, RefusedError, quote
from fedrobust.identity import certificates, documents, keyring
from fedrobust.identity.keyring import OrganisationKey
from fedrobust.identity.roster import Card, Roster
from fedrobust.progress import Log
from fedrobust.runtimes import sockets
from fedrobust.runtimes.enrolment import messages
from fedrobust.runtimes.enrolment.client import DeskClient, authorities, trusting
from fedrobust.runtimes.enrolment.invitations import Invitation, require_unexpired
from fedrobust.runtimes.enrolment.messages import Application, Standing, Terms
from fedrobust.runtimes.https import LostError
from fedrobust.runtimes.job import JOB_FILE, Job
from fedrobust.runtimes.node.rows import OwnRows
from fedrobust.runtimes.node.settings import (
    KEYS,
    MEMBER_FILE,
    PEER_FILE,
    ROSTER,
    MemberFile,
    PeerFile,
    own_file,
)
from fedrobust.settings import given, overridden, validate, write_toml
from fedrobust.training.revisions import FOLDER, revision_of

_POLL_SECONDS = 1.0


class Consent(Protocol):
    """Puts a question to the member. Each raises ``InputError`` if the answer is no."""

    def to_terms(self, job: Job, revision: str, others: list[str]) -> None:
        """Before anything of the member's is sent."""

    def to_roster(self, roster: Roster) -> None:
        """Before it signs, or takes part."""


@dataclass
class Applicant:
    """``keys`` are for its file, with absolute paths. In gossip, others dial it at ``address``."""

    invitation: Invitation
    folder: Path
    keys: Mapping[str, Any]
    address: str | None
    consent: Consent
    log: Log

    def enrol(self) -> Path:
        """Returns its file, once a quorum has admitted it. A second call goes on from the first."""
        try:
            if (file := own_file(self.folder)).is_file():
                self._pinned(documents.read_roster(self.folder / ROSTER))
                return file
            if not (self.folder / KEYS).exists():
                require_unexpired(self.invitation.expires)
            return self._enrol()
        except RefusedError as refusal:
            raise InputError(f"The invitation is refused: {refusal}. Ask for a new one.") from None
        except LostError as error:
            raise InputError(
                f"Cannot reach {self.invitation.address} ({error}). Ask whether `fedrobust serve` "
                "is running there. `fedrobust doctor INVITATION` says which step fails."
            ) from None

    def _enrol(self) -> Path:
        invitation, company, proxy = (
            self.invitation,
            self.keys.get("authority"),
            self.keys.get("proxy"),
        )
        pem = authorities(invitation, company and Path(company), proxy)
        with closing(DeskClient(invitation.address, trusting(pem), proxy)) as desk:
            applied = self._resumed(desk)
            standing = applied or desk.ask(invitation)
            job = self._job(standing.terms)
            keys = self._checked_keys(job)
            self.consent.to_terms(job, standing.terms.revision, self._others(standing))
            card = keyring.initialise(self.folder / KEYS, invitation.name, None)
            if not applied:
                desk.ask(
                    invitation, messages.APPLICATION, Application(card=card, address=self.address)
                )
            message = (
                f"{card.name} has applied. Tell the others its fingerprint: {card.fingerprint}"
            )
            self.log("applied", message, fingerprint=card.fingerprint)
            roster, addresses = self._admitted(desk, card)
        documents.write(self.folder / ROSTER, roster)
        if pem:
            files.write_bytes(self.folder / certificates.AUTHORITY, pem.encode())
            keys["authority"] = certificates.AUTHORITY
        if gossip := job.schedule.mode == "gossip":
            write_toml(self.folder / JOB_FILE, given(job))
            names = roster.latest.keys().keys() - {card.name}
            keys["peers"] = {name: own for name, own in addresses.items() if name in names}
        write_toml(file := self.folder / (PEER_FILE if gossip else MEMBER_FILE), keys)
        return file

    def _resumed(self, desk: DeskClient) -> Standing | None:
        with suppress(RefusedError):
            if (self.folder / KEYS / keyring.CARD).exists():
                return desk.ask(self._key())
        return None

    def _key(self) -> OrganisationKey:
        return keyring.read_organisation_key(self.folder / KEYS)

    def _job(self, terms: Terms) -> Job:
        """The host can name no path on this machine."""
        name, local = self.keys.get("model.name", terms.model), terms.revision.startswith(FOLDER)
        if local and ("model.name" not in self.keys or revision_of(name, None) != terms.revision):
            raise InputError(
                f"The federation trains the model in a folder, {quote(terms.model)}, whose weights "
                f"hash to {terms.revision}. Get a copy, and name it with --model."
            )
        keys = {key: value for key, value in terms.keys.items() if not key.startswith("server")}
        if adapter := keys.get("model.adapter"):
            keys["model.adapter"] = f"start-{Path(str(adapter)).name}"
        keys |= {"model.name": name} | ({} if local else {"model.revision": terms.revision})
        job = validate(Job, overridden({}, keys), self.invitation.address)
        if (job.schedule.mode == "gossip") != (self.invitation.coordinator is None):
            raise RefusedError("the federation's schedule has changed since it was made")
        return job

    def _checked_keys(self, job: Job) -> dict[str, Any]:
        """Bad settings or rows must not cost the invitation."""
        keys: dict[str, Any] = {"model.name": job.model.name, "model.revision": job.model.revision}
        schema: type[MemberFile | PeerFile] = MemberFile
        if job.schedule.mode == "gossip":
            listen = self.address and sockets.listening_for(self.address)
            keys |= {"desk": self.invitation.address, "listen": listen}
            schema, later = PeerFile, {"peers": {"any": self.invitation.address}}
        else:
            keys["coordinator"], later = self.invitation.address, {}
        keys |= self.keys
        settings = validate(schema, overridden({}, keys | later), "join")
        OwnRows(settings.data, lambda *_, **__: None, settings.agent.environments)
        return keys

    def _others(self, standing: Standing) -> list[str]:
        roster = standing.roster and self._pinned(standing.roster)
        listed = (roster.proposal or roster.latest).keys() if roster else {}
        names = {*listed, *standing.applicants, *standing.awaited}
        return sorted(names - {self.invitation.name})

    def _pinned(self, roster: Roster) -> Roster:
        try:
            self.invitation.require_pinned(roster)
        except RefusedError as refusal:
            raise InputError(
                f"The roster for {self.folder} cannot be used: {refusal}. Name another folder, or "
                "ask the invitation's sender."
            ) from None
        return roster

    def _admitted(self, desk: DeskClient, card: Card) -> tuple[Roster, dict[str, str]]:
        key, told, agreed = self._key(), "", ""
        while True:
            try:
                standing = desk.ask(key)
                roster = standing.roster and self._pinned(standing.roster)
                if roster and roster.versions and card in roster.latest.organisations:
                    if agreed != roster.latest.id:
                        self.consent.to_roster(Roster(versions=roster.versions))
                    return Roster(versions=roster.versions), standing.addresses
                founding = roster.proposal if roster and not roster.versions else None
                if roster and founding and card in founding.organisations:
                    if agreed != founding.id:
                        self.consent.to_roster(roster)
                        agreed = founding.id
                    if card.name not in founding.signatures:
                        desk.sign(key, founding)
                        continue
                news = _waiting_for(standing, card)
            except LostError as error:
                news = f"No link to {desk.address} ({error})."
            if told != (told := news):
                self.log("waiting", news)
            time.sleep(_POLL_SECONDS)


def _waiting_for(standing: Standing, card: Card) -> str:
    if (roster := standing.roster) is None:
        return f"Waiting for {', '.join(standing.awaited) or 'more organisations'} to join."
    if not roster.proposal or card not in roster.proposal.organisations:
        return "Waiting for the members to decide on an earlier change to the roster."
    missing = roster.voters.quorum - len(roster.proposal.signers(roster.voters))
    how = "run `fedrobust approve`" if roster.versions else "sign the roster"
    return f"Waiting for {missing} more member(s) to {how}."
