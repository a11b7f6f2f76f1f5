"""The newcomer's side of enrolment: from an invitation to a member's folder.

``Applicant.enrol`` shows the job to the member, makes its keys, applies, waits until the members
have admitted it, and writes the files that its node needs. The secret keys never leave this
machine: only the card, which holds the public ones, is sent, with a few figures about the rows.
"""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fedrobust import files
from fedrobust.errors import InputError, RefusedError, quote
from fedrobust.identity import certificates, documents, keyring
from fedrobust.identity.keyring import OrganisationKey
from fedrobust.identity.roster import Card, Roster, Version
from fedrobust.ledger.stored_settings import MAX_LENGTH
from fedrobust.progress import Log
from fedrobust.runtimes import sockets
from fedrobust.runtimes.enrolment import messages
from fedrobust.runtimes.enrolment.client import DeskClient, context_trusting, fetch_authorities
from fedrobust.runtimes.enrolment.invitations import Invitation, require_unexpired
from fedrobust.runtimes.enrolment.messages import Application, Standing, Terms
from fedrobust.runtimes.https import LinkLostError
from fedrobust.runtimes.job import JOB_FILE, Job
from fedrobust.runtimes.node.rows import MemberRows
from fedrobust.runtimes.node.settings import (
    KEYS,
    MEMBER_FILE,
    PEER_FILE,
    ROSTER,
    SECOND_SERVER_FILE,
    MemberFile,
    NodeFile,
    PeerFile,
    SecondServerFile,
    find_settings_file,
)
from fedrobust.runtimes.plans import RowSummary, keys_left_out
from fedrobust.settings import (
    explicit_settings,
    validate,
    with_overrides,
    with_settings,
    write_toml,
)
from fedrobust.training.revisions import FOLDER_REVISION_PREFIX, revision_of

_POLL_SECONDS = 1.0
_START_ADAPTER = "start-adapter"
"""The folder, inside a peer's, for its copy of the host's ``model.adapter``."""


class Consent(Protocol):
    """Asks the member whether to go on. Each method raises ``InputError`` if the answer is no."""

    def to_terms(self, job: Job, revision: str, others: list[str], rows: int | None) -> None:
        """Ask about the job and the other members, before anything of the member's is sent.

        ``rows`` is the number of its rows, if the host will be told that.
        """

    def to_roster(self, roster: Roster) -> None:
        """Ask about the roster's fingerprints, before the member signs it or takes part."""


@dataclass
class Applicant:
    """An organisation that holds an invitation."""

    invitation: Invitation
    folder: Path
    """The member's folder, which is to be made."""
    overrides: Mapping[str, Any]
    """Settings for the member's file, by dotted key. Paths are absolute."""
    address: str | None
    """In gossip, where other peers can dial it, if they can."""
    consent: Consent
    log: Log

    def enrol(self) -> Path:
        """Join the federation, and return the member's or the peer's file.

        This waits until the host is up, and then until a quorum has admitted the organisation. If
        it is stopped, another call goes on from where it was.
        """
        try:
            settings_file = find_settings_file(self.folder)
            if settings_file.is_file():  # it has enrolled already
                self._require_pinned(documents.read_roster(self.folder / ROSTER))
                return settings_file
            return self._apply_once_host_is_up()
        except RefusedError as refusal:
            raise InputError(f"The invitation is refused: {refusal}. Ask for a new one.") from None

    def _apply_once_host_is_up(self) -> Path:
        last_news = None
        while True:
            if not (self.folder / KEYS).exists():
                require_unexpired(self.invitation.expires)
            try:
                return self._apply_and_wait()
            except LinkLostError as error:
                news = (
                    f"Waiting for `fedrobust serve` to answer at {self.invitation.address} "
                    f"({error}). If it is running, `fedrobust doctor INVITATION` says what fails."
                )
            if news != last_news:
                self.log("waiting", news)
                last_news = news
            time.sleep(_POLL_SECONDS)

    def _apply_and_wait(self) -> Path:
        invitation = self.invitation
        proxy = self.overrides.get("proxy")
        company = self.overrides.get("authority")
        authorities = fetch_authorities(invitation, Path(company) if company else None, proxy)

        with closing(DeskClient(invitation.address, context_trusting(authorities), proxy)) as desk:
            earlier_application = self._find_earlier_application(desk)
            if invitation.second_server:
                return self._become_second_server(desk, authorities, bool(earlier_application))
            standing = earlier_application or desk.ask(invitation)
            job = self._job_from(standing.terms)
            member_keys, settings = self._checked_member_keys(job)
            # A bad file is found before applying, so that it does not use the invitation up.
            rows = MemberRows(settings.data, _discard_log, settings.agent.environments).train
            tells_of_rows = bool(rows) and settings.shares_figures
            self.consent.to_terms(
                job,
                standing.terms.revision,
                self._other_names(standing),
                len(rows) if tells_of_rows else None,
            )

            summary = RowSummary.of(rows, settings.model.device) if tells_of_rows else None
            card = self._apply(desk, summary, has_applied=bool(earlier_application))
            roster, admission = self._wait_for_admission(desk, card)
            if job.privacy.hide_updates and not roster.latest.second_server:
                raise RefusedError("its terms hide updates, but its roster has no second server")

            if job.schedule.mode == "gossip" and job.model.adapter:
                max_bytes = settings.policy.max_megabytes * 1_000_000
                adapter = desk.adapter_files(self._read_key(), standing.terms, max_bytes)
                files.write_all(self.folder / job.model.adapter, adapter)

        # The member's file is written last, since it marks the enrolment as complete.
        member_keys |= self._store_trust(roster, authorities)
        settings_file = self.folder / MEMBER_FILE
        if job.schedule.mode == "gossip":
            settings_file = self.folder / PEER_FILE
            # The plan may fill in only what the terms that were agreed to have left open.
            plan = admission.terms.plan
            planned = {key: plan[key] for key in keys_left_out(job) if key in plan}
            planned.pop(MAX_LENGTH, None)  # in the file, it would bind a peer that has long rows
            job = with_settings(job, planned, invitation.address)
            write_toml(self.folder / JOB_FILE, explicit_settings(job))
            others = roster.latest.keys().keys() - {card.name}
            member_keys["peers"] = {
                name: address for name, address in admission.addresses.items() if name in others
            }
        write_toml(settings_file, member_keys)
        return settings_file

    def _become_second_server(self, desk: DeskClient, authorities: str, has_applied: bool) -> Path:
        """A second server has no rows and no model, and so no terms to agree to."""
        keys = {"coordinator": self.invitation.address, **self.overrides}
        validate(SecondServerFile, with_overrides({}, keys), "join")
        card = self._apply(desk, summary=None, has_applied=has_applied)
        roster, _ = self._wait_for_admission(desk, card)
        write_toml(self.folder / SECOND_SERVER_FILE, keys | self._store_trust(roster, authorities))
        return self.folder / SECOND_SERVER_FILE

    def _apply(self, desk: DeskClient, summary: RowSummary | None, *, has_applied: bool) -> Card:
        """Make the organisation's keys, and send the public ones unless the desk has them."""
        card = keyring.initialise(self.folder / KEYS, self.invitation.name, nodes=None)
        if not has_applied:
            application = Application(card=card, address=self.address, summary=summary)
            desk.ask(self.invitation, messages.APPLICATION, application)
        message = f"{card.name} has applied. Tell the others its fingerprint: {card.fingerprint}"
        self.log("applied", message, fingerprint=card.fingerprint)
        return card

    def _store_trust(self, roster: Roster, authorities: str) -> dict[str, str]:
        """Write the roster and any authorities. Returns the settings that must name them."""
        documents.write(self.folder / ROSTER, roster)
        if not authorities:
            return {}
        files.write_bytes(self.folder / certificates.AUTHORITY, authorities.encode())
        return {"authority": certificates.AUTHORITY}

    def _find_earlier_application(self, desk: DeskClient) -> Standing | None:
        """Return the desk's answer, if it knows this organisation's key from an earlier call."""
        if not (self.folder / KEYS / keyring.CARD).exists():
            return None
        try:
            return desk.ask(self._read_key())
        except RefusedError:
            return None

    def _read_key(self) -> OrganisationKey:
        return keyring.read_organisation_key(self.folder / KEYS)

    def _job_from(self, terms: Terms) -> Job:
        """Turn the host's terms into a job, in which the host can name no path on this machine."""
        model_name = self.overrides.get("model.name", terms.model)
        is_model_in_folder = terms.revision.startswith(FOLDER_REVISION_PREFIX)
        if is_model_in_folder and (
            "model.name" not in self.overrides
            or revision_of(model_name, revision=None) != terms.revision
        ):
            raise InputError(
                f"The federation trains the model in a folder, {quote(terms.model)}, whose weights "
                f"hash to {terms.revision}. Get a copy, and name it with --model."
            )

        keys = {key: value for key, value in terms.keys.items() if not key.startswith("server")}
        if keys.get("model.adapter"):
            keys["model.adapter"] = _START_ADAPTER
        keys["model.name"] = model_name
        if not is_model_in_folder:
            keys["model.revision"] = terms.revision
        job = validate(Job, with_overrides({}, keys), self.invitation.address)

        was_invited_to_gossip = self.invitation.coordinator is None
        if (job.schedule.mode == "gossip") != was_invited_to_gossip:
            raise RefusedError("the federation's schedule has changed since it was made")
        return job

    def _checked_member_keys(self, job: Job) -> tuple[dict[str, Any], NodeFile]:
        """Return the keys for the member's file, and the settings that they make."""
        host = self.invitation.address
        keys: dict[str, Any] = {"model.name": job.model.name, "model.revision": job.model.revision}
        settings: NodeFile
        if job.schedule.mode == "gossip":
            keys["desk"] = host
            keys["listen"] = sockets.listen_address_for(self.address) if self.address else None
            keys |= self.overrides
            stand_in_peers = {"peers": {"any": host}}  # the real ones come with admission
            settings = validate(PeerFile, with_overrides({}, keys | stand_in_peers), "join")
        else:
            keys["coordinator"] = host
            keys |= self.overrides
            settings = validate(MemberFile, with_overrides({}, keys), "join")
        return keys, settings

    def _other_names(self, standing: Standing) -> list[str]:
        """Return the other organisations that are members, have applied or are invited."""
        names = {*standing.applicants, *standing.awaited}
        roster = standing.roster
        if roster:
            self._require_pinned(roster)
            names.update(card.name for card in (roster.proposal or roster.latest).organisations)
        return sorted(names - {self.invitation.name, standing.second_server})

    def _require_pinned(self, roster: Roster) -> None:
        try:
            self.invitation.require_pinned(roster)
        except RefusedError as refusal:
            raise InputError(
                f"The roster for {self.folder} cannot be used: {refusal}. Name another folder, or "
                "ask the invitation's sender."
            ) from None

    def _wait_for_admission(self, desk: DeskClient, card: Card) -> tuple[Roster, Standing]:
        """Poll the desk until ``card`` is in the roster. Return the roster and the last answer.

        A founder signs the first version on the way. A later newcomer has no vote, and only waits.
        """
        key = self._read_key()
        agreed_version_id = None
        last_news = None
        while True:
            try:
                standing = desk.ask(key)
                roster = standing.roster
                if roster:
                    self._require_pinned(roster)

                if roster and _is_admitted(card, roster, standing):
                    in_force = Roster(versions=roster.versions)
                    if agreed_version_id != in_force.latest.id:
                        self.consent.to_roster(in_force)
                    return in_force, standing

                founding = _founding_proposal(roster)
                if roster and founding and card in founding.organisations:
                    if agreed_version_id != founding.id:
                        self.consent.to_roster(roster)
                        agreed_version_id = founding.id
                    if card.name not in founding.signatures:
                        desk.sign(key, founding)
                        continue
                news = _describe_wait(standing, card)
            except LinkLostError as error:
                news = f"No link to {desk.address} ({error})."

            if news != last_news:
                self.log("waiting", news)
                last_news = news
            time.sleep(_POLL_SECONDS)


def _is_admitted(card: Card, roster: Roster, standing: Standing) -> bool:
    """Whether ``card`` is in the roster, and any run has taken up a version that lists it."""
    if roster.versions and card == roster.latest.second_server:
        return True
    if not roster.versions or card not in roster.latest.organisations:
        return False
    versions_in_run = roster.versions[: standing.version_in_run]
    return any(card in version.organisations for version in versions_in_run)


def _founding_proposal(roster: Roster | None) -> Version | None:
    """Return the roster's first version, while it is still gathering signatures."""
    if roster is None or roster.versions:
        return None
    return roster.proposal


def _describe_wait(standing: Standing, card: Card) -> str:
    """Say what the admission of ``card`` is waiting for."""
    roster = standing.roster
    if roster is None:
        awaited = ", ".join(standing.awaited) or "more organisations"
        return f"Waiting for {awaited} to join."
    if roster.versions and card in roster.latest.organisations:
        return "Waiting for the coordinator to take up the new roster."
    proposal = roster.proposal
    if not proposal or card not in (*proposal.organisations, proposal.second_server):
        return "Waiting for the members to decide on an earlier change to the roster."
    missing = roster.voters.quorum - len(proposal.signers(roster.voters))
    action = "run `fedrobust approve`" if roster.versions else "sign the roster"
    return f"Waiting for {missing} more member(s) to {action}."


def _discard_log(event: str, message: str, **fields: object) -> None:
    """Log nothing. The node reads the rows again when it starts, and logs its notes then."""
