"""The checks of ``fedrobust verify``: a run folder's signatures, objects and outputs.

Reading a ``History`` has already checked the hash chain. ``problems`` checks the rest, and each
``_check_*`` function yields one sentence for each problem that it finds. This module also names the
outputs that a run writes beside its ledger.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedrobust.errors import RefusedError, quote
from fedrobust.identity.roster import quorum
from fedrobust.identity.signing import Envelope, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import Duty, Round, Start
from fedrobust.ledger.retention import pruned_merges, retained
from fedrobust.ledger.store import DamagedError

SUMMARY = "summary.json"
ADAPTER = "adapter"
PERSONAL = "personal"
BASELINES = "baselines"

_Keys = Mapping[str, Sequence[str]]
"""The public keys of each organisation's nodes, by the organisation's name."""


def folder_name(member: str) -> str:
    """Return the name of a member's folder. Characters unsafe in a path are escaped as in a URL."""
    unsafe = r'[\x00-\x1f/\\:*?"<>|%]|^\.'
    return re.sub(unsafe, lambda match: f"%{ord(match[0]):02X}", member) or "%"


def problems(history: History, *, pruned: bool) -> Iterator[str]:
    """Yield all that is wrong with a run folder. ``pruned`` excuses missing objects and outputs."""
    yield from _check_roster(history)
    if history.start.is_gossip:
        yield from _check_gossip_signatures(history)
        yield from _check_decision(history)
    else:
        yield from _check_updates(history)
    yield from _check_reviews(history)
    yield from _check_summary(history)
    yield from _check_outputs(history, pruned=pruned)
    yield from _check_objects(history, pruned=pruned)


def _check_roster(history: History) -> Iterator[str]:
    """Check a deployment's roster, and that it lists the key that signed the ledger."""
    start = history.start
    roster = history.roster
    if roster is None or start.roster is None:
        return
    try:
        roster.check()
    except RefusedError as refusal:
        yield f"The run's roster is not valid: {refusal}."
    first_version = start.roster.latest
    if start.peer:
        is_listed = start.coordinator in first_version.keys().get(start.peer, [])
    else:
        is_listed = start.coordinator == first_version.coordinator_key
    if not is_listed:
        yield "The ledger is not signed by the coordinator or the peer that its roster names."


def _check_updates(history: History) -> Iterator[str]:
    """Check that each update was made for its round, and signed under that round's roster."""
    start = history.start
    keys = start.roster.latest.keys() if start.roster else _simulated_keys(start)
    roster_after_merge = dict(history.enrolments)
    last_sequence: dict[str, int] = {}
    for number, record in enumerate(history.rounds, 1):
        if number - 1 in roster_after_merge:
            keys = roster_after_merge[number - 1].keys()
        for name, envelope in record.updates.items():
            fits_round = (
                last_sequence.get(name, 0) < envelope.sequence <= number
                and envelope.run == start.run
                and envelope.organisation == name
                and envelope.base == history.model_at(envelope.sequence - 1)
            )
            if not fits_round:
                yield f"Round {number}: the update of {quote(name)} was made for another round."
            elif not envelope.is_signed_by(keys.get(name, ())):
                yield f"Round {number}: {quote(name)} did not sign the update recorded as theirs."
            last_sequence[name] = envelope.sequence


def _check_reviews(history: History) -> Iterator[str]:
    """Check that roles were drawn as promised, and that each verdict is its member's."""
    start = history.start
    keys_ever_listed = _simulated_keys(start)
    roster = history.roster
    if roster:
        for version in roster.versions:
            for name, node_keys in version.keys().items():
                keys_ever_listed.setdefault(name, []).extend(node_keys)

    promised_hash = start.draws
    for record in history.rounds:
        if record.review is None:
            continue
        if not start.is_gossip and digest(record.review.draw.encode()) != promised_hash:
            yield f"Round {record.number}: its roles were not drawn as the coordinator promised."
        promised_hash = record.review.draw
        for duty in record.review.duties:
            if duty.verdict is None or duty.member not in keys_ever_listed:
                continue
            if not _verdict_is_signed(duty, record, start.run, keys_ever_listed[duty.member]):
                yield f"Round {record.number}: {quote(duty.member)} did not sign its verdict."


def _verdict_is_signed(duty: Duty, record: Round, run: str, keys: Sequence[str]) -> bool:
    if duty.envelope is None or duty.verdict is None:
        return False
    return (
        duty.envelope.run_id == run
        and duty.envelope.sequence == record.sequence
        and duty.envelope.payload == digest(duty.verdict.model_dump_json().encode())
        and duty.envelope.is_signed_by(keys)
    )


def _check_summary(history: History) -> Iterator[str]:
    """Compare ``summary.json`` with the ledger.

    A ledger that has lost its last records is still a valid chain. The head that the summary names
    reveals the loss.
    """
    path = history.store.folder / SUMMARY
    try:
        stored = json.loads(path.read_bytes())
        stored_head = stored["head"]
        stored_final = stored["final"]
    except FileNotFoundError:
        return
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        yield f"{path} is not a run's summary."
        return
    if stored_head not in history.heads:
        yield f"{path} names a head that the ledger lacks, so the ledger has lost records."
        return
    expected = history.summary()
    organisations_differ = (
        stored_head == expected["head"]
        and "organisations" in stored
        and stored["organisations"] != expected["organisations"]
    )
    if stored_final != expected["final"] or organisations_differ:
        yield f"{path} gives other results than the ledger."


def _check_outputs(history: History, *, pruned: bool) -> Iterator[str]:
    """Check a finished run's adapters against the hashes in its last record."""
    if history.finish is None:
        return
    folder = history.store.folder
    if (folder / ADAPTER).exists():
        yield from _check_files(folder / ADAPTER, history.finish.adapter)

    for member, result in history.finish.organisations.items():
        if result.personal is None:
            continue
        is_required = result.personal.model is not None and not pruned
        if is_required or (folder / PERSONAL).exists():
            yield from _check_files(folder / PERSONAL / folder_name(member), result.personal.files)

    for path in (folder / SUMMARY, folder / ADAPTER):
        if not pruned and not path.exists():
            yield f"{path} is missing. Run the same command again to restore it."


def _check_files(folder: Path, hashes: Mapping[str, str]) -> Iterator[str]:
    for name, expected in hashes.items():
        path = folder / Path(name).name
        if not (path.is_file() and digest(path.read_bytes()) == expected):
            yield f"{path} is not what the run wrote. Run the same command again to restore it."


def _check_objects(history: History, *, pruned: bool) -> Iterator[str]:
    """Check the hash of each object that is there, and that none is missing without an excuse."""
    required = set() if pruned else retained(history, pruned_merges(history))
    for name in sorted(retained(history, pruned=0)):
        try:
            if history.store.has(name) or name in required:
                history.store.get(name)
        except DamagedError as damage:
            yield str(damage)


def _check_gossip_signatures(history: History) -> Iterator[str]:
    """Check the signature of every update, signed message and proof in a gossip ledger.

    A simulation's ledger lists one key for each member, so attackers' other keys go unchecked.
    """
    envelopes = {message.envelope for message in history.signed_messages}
    for record in history.rounds:
        merges = record.swarm.peers.values() if record.swarm else [record]
        for merge in merges:
            envelopes.update(merge.updates.values())
    for proof in history.evictions().values():
        envelopes.update(proof)

    start = history.start
    key_sets = _keys_by_roster_version(history)
    for envelope in sorted(envelopes, key=lambda item: (item.sequence, item.organisation)):
        name = envelope.organisation
        if start.roster is None and (name not in key_sets[0] or envelope.node != 0):
            continue
        if not any(_node_signed(envelope, start.run, keys) for keys in key_sets):
            yield f"Step {envelope.sequence}: {quote(name)} did not sign what is recorded."


def _check_decision(history: History) -> Iterator[str]:
    """Check that a quorum, under some version of the roster, committed to the agreed adapter."""
    if history.decision is None:
        return
    run = history.start.run
    first_vote = history.decision.envelopes[0]
    votes = [
        vote
        for vote in history.decision.envelopes
        if vote.run == f"{run}/commit"
        and vote.node == 0
        and vote.sequence == first_vote.sequence
        and vote.payload == first_vote.payload
    ]
    for keys in _keys_by_roster_version(history):
        voters = {vote.organisation for vote in votes if _node_signed(vote, run, keys)}
        if len(voters) >= quorum(len(keys)):
            return
    yield "No quorum has signed the agreed adapter."


def _node_signed(envelope: Envelope, run: str, keys: _Keys) -> bool:
    """Return whether the envelope belongs to ``run``, and the node that it names signed it."""
    node_keys = keys.get(envelope.organisation, ())
    if envelope.run_id != run or envelope.node >= len(node_keys):
        return False
    return envelope.is_signed_by([node_keys[envelope.node]])


def _keys_by_roster_version(history: History) -> list[_Keys]:
    """Return the members' keys under each version of the roster that was in force in the run."""
    roster = history.roster
    if roster is None or history.start.roster is None:
        return [_simulated_keys(history.start)]
    first_number = history.start.roster.latest.number
    return [version.keys() for version in roster.versions[first_number - 1 :]]


def _simulated_keys(start: Start) -> dict[str, list[str]]:
    """Return the keys of a simulation, which has no roster and records one for each member."""
    return {member.name: [member.key or ""] for member in start.members}
