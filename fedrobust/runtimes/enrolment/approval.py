"""``approve``: a member signs the proposal that the desk holds, after seeing it."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity import documents
from fedrobust.identity.keyring import read_organisation_key
from fedrobust.identity.roster import Roster
from fedrobust.identity.signed_rosters import SignedRosters
from fedrobust.runtimes import sockets
from fedrobust.runtimes.enrolment.client import DeskClient
from fedrobust.runtimes.enrolment.messages import Standing
from fedrobust.runtimes.https import LostError
from fedrobust.runtimes.node.settings import MemberFile, PeerFile


def approve(
    settings: MemberFile | PeerFile, key_path: Path | None, consent: Callable[[Roster, bool], None]
) -> tuple[Roster, bool]:
    """Returns the latest roster, which replaces the member's own, and whether it signed.

    ``consent`` is also told whether the member has signed another proposal for that version.
    """
    if not settings.host:
        raise InputError("This peer's file names no desk. Use `fedrobust roster sign`.")
    path, trust = Path(settings.roster), sockets.client_context(settings.authority)
    key_path = key_path or Path(settings.key).parent
    known, key = documents.read_roster(path), read_organisation_key(key_path)
    signed = SignedRosters(key_path)
    try:
        with closing(DeskClient(settings.host, trust, settings.proxy)) as desk:
            roster = _following(known, desk.ask(key))
            proposal = roster.proposal
            if proposal is None or key.name in proposal.signers(roster.voters):
                documents.write(path, roster if proposal else _remembering(known, roster))
                return roster, False
            before = known.proposal if known.latest.id == roster.latest.id else None
            rival = before and before.id != proposal.id and key.name in before.signatures
            consent(roster, signed.has_rival(proposal) or bool(rival))
            signed.note(roster.signed(key.name, key.signer))
            documents.write(path, roster.signed(key.name, key.signer))
            roster = _following(roster, desk.sign(key, proposal))
    except RefusedError as refusal:
        raise InputError(f"Nothing was approved at {settings.host}: {refusal}.") from None
    except LostError as error:
        raise InputError(
            f"Cannot reach {settings.host} ({error}). `fedrobust doctor DIR` says which step fails."
        ) from None
    if roster.latest.number >= proposal.number:
        documents.write(path, roster)
    return roster, True


def _following(known: Roster, standing: Standing) -> Roster:
    if not (roster := standing.roster) or not roster.versions:
        raise RefusedError("it has no roster in force")
    roster.check()
    roster.after(known)
    return roster


def _remembering(known: Roster, roster: Roster) -> Roster:
    """A proposal that the member has signed stays on file until that version is decided."""
    return known if known.latest.id == roster.latest.id else roster
