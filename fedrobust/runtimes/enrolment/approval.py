"""``fedrobust approve``: a member sees the roster proposal at the host's desk, and signs it."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fedrobust.errors import InputError, RefusedError
from fedrobust.identity import documents
from fedrobust.identity.keyring import read_organisation_key
from fedrobust.identity.roster import Roster, Version
from fedrobust.identity.signed_rosters import SignedRosters
from fedrobust.runtimes import sockets
from fedrobust.runtimes.enrolment.client import DeskClient
from fedrobust.runtimes.enrolment.messages import Standing
from fedrobust.runtimes.https import LinkLostError
from fedrobust.runtimes.node.settings import MemberFile, PeerFile


def approve(
    settings: MemberFile | PeerFile,
    key_path: Path | None,
    ask_consent: Callable[[Roster, bool], None],
) -> tuple[Roster, bool]:
    """Sign any open proposal, and bring the member's roster file up to date.

    Args:
        key_path: The organisation's key, if it is not beside the node's.
        ask_consent: Raises if the member will not sign. It is given the roster with the proposal,
            and whether the member has signed another proposal for the same version.

    Returns:
        The desk's latest roster, and whether the member has signed just now.
    """
    if not settings.host:
        raise InputError("This peer's file names no desk. Use `fedrobust roster sign`.")
    roster_path = Path(settings.roster)
    trust = sockets.client_context(settings.authority)
    key_path = key_path or Path(settings.key).parent
    known = documents.read_roster(roster_path)
    key = read_organisation_key(key_path)
    signed_before = SignedRosters(key_path)

    try:
        with closing(DeskClient(settings.host, trust, settings.proxy)) as desk:
            roster = _checked_roster(desk.ask(key), known)
            proposal = roster.proposal
            if proposal is None:
                # A proposal that the member has signed stays on file until its version is decided.
                is_same_version = known.latest.id == roster.latest.id
                documents.write(roster_path, known if is_same_version else roster)
                return roster, False
            if key.name in proposal.signers(roster.voters):
                documents.write(roster_path, roster)
                return roster, False

            has_signed_rival = signed_before.has_rival(proposal) or _holds_signed_rival(
                known, proposal, key.name
            )
            ask_consent(roster, has_signed_rival)
            # The signature is on the member's disk before anyone else has it.
            signed_roster = roster.signed(key.name, key.signer)
            signed_before.record_signature(signed_roster)
            documents.write(roster_path, signed_roster)
            roster = _checked_roster(desk.sign(key, proposal), roster)
    except RefusedError as refusal:
        raise InputError(f"Nothing was approved at {settings.host}: {refusal}.") from None
    except LinkLostError as error:
        raise InputError(
            f"Cannot reach {settings.host} ({error}). `fedrobust doctor DIR` says which step fails."
        ) from None

    if roster.latest.number >= proposal.number:  # the proposal has come into force
        documents.write(roster_path, roster)
    return roster, True


def _checked_roster(standing: Standing, known: Roster) -> Roster:
    """Return the desk's roster, if it is validly signed and follows from the ``known`` one."""
    roster = standing.roster
    if not roster or not roster.versions:
        raise RefusedError("it has no roster in force")
    roster.check()
    roster.versions_after(known)  # refuses a rollback or a fork
    return roster


def _holds_signed_rival(known: Roster, proposal: Version, name: str) -> bool:
    """Whether a member's roster file holds another proposal for this version, which it signed."""
    earlier = known.proposal
    if earlier is None or known.latest.id != proposal.previous:
        return False
    return earlier.id != proposal.id and name in earlier.signatures
