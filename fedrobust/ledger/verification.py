"""Check a run folder's signatures, objects and outputs against its ledger."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedrobust.errors import RefusedError, quote
from fedrobust.identity.roster import quorum
from fedrobust.identity.signing import Envelope, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.retention import pruned_merges, retained
from fedrobust.ledger.store import DamagedError

SUMMARY = "summary.json"
ADAPTER, PERSONAL, BASELINES = "adapter", "personal", "baselines"


def folder_name(member: str) -> str:
    """A member's name, with whatever a path could not hold spelled as in a URL."""
    unsafe = r'[\x00-\x1f/\\:*?"<>|%]|^\.'
    return re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", member) or "%"


def problems(history: History, *, pruned: bool) -> Iterator[str]:
    """What is wrong beyond the chain, which reading checked. ``pruned`` excuses missing objects."""
    yield from _rosters(history)
    yield from gossip_problems(history) if history.start.is_gossip else _updates(history)
    yield from _reviews(history)
    yield from _summary(history, history.store.folder / SUMMARY)
    if history.finish and (history.store.folder / ADAPTER).exists():
        yield from _files(history.store.folder / ADAPTER, history.finish.adapter)
    yield from _personal(history, history.store.folder / PERSONAL, pruned=pruned)
    for path in (history.store.folder / name for name in (SUMMARY, ADAPTER)):
        if history.finish and not pruned and not path.exists():
            yield f"{path} is missing. Run the same command again to restore it."
    required = retained(history, pruned_merges(history))
    for name in sorted(retained(history, 0)):
        try:
            if history.store.has(name) or (name in required and not pruned):
                history.store.get(name)
        except DamagedError as damage:
            yield str(damage)


def _rosters(history: History) -> Iterator[str]:
    try:
        if roster := history.roster:
            roster.check()
    except RefusedError as refusal:
        yield f"The run's roster is not valid: {refusal}."
    if first := history.start.roster and history.start.roster.latest:
        peer = history.start.peer
        keepers = first.keys().get(peer, []) if peer else [first.coordinator_key]
        if history.start.coordinator not in keepers:
            yield "The ledger is not signed by the coordinator or the peer that its roster names."


def _updates(history: History) -> Iterator[str]:
    start, changes, last = history.start, dict(history.enrolments), dict[str, int]()
    keys = {member.name: [member.key or ""] for member in start.members}
    keys = start.roster.latest.keys() if start.roster else keys
    for number, record in enumerate(history.rounds, 1):
        keys = changes[number - 1].keys() if number - 1 in changes else keys
        for name, sent in record.updates.items():
            new = last.get(name, 0) < sent.sequence <= number
            expected = new and (start.run, name, history.model_at(sent.sequence - 1))
            if (sent.run, sent.organisation, sent.base) != expected:
                yield f"Round {number}: the update of {quote(name)} was made for another round."
            elif not sent.is_signed_by(keys.get(name, ())):
                yield f"Round {number}: {quote(name)} did not sign the update recorded as theirs."
            last[name] = sent.sequence


def _reviews(history: History) -> Iterator[str]:
    start, roster, last = history.start, history.roster, history.start.draws
    keys = {member.name: [member.key or ""] for member in start.members}
    for version in roster.versions if roster else ():
        keys |= {name: [*keys.get(name, ()), *own] for name, own in version.keys().items()}
    for record, review in ((each, each.review) for each in history.rounds if each.review):
        if not start.is_gossip and digest(review.draw.encode()) != last:
            yield f"Round {record.number}: its roles were not drawn as the coordinator promised."
        last = review.draw
        for duty in (each for each in review.duties if each.verdict and each.member in keys):
            sent, said = duty.envelope, duty.verdict and duty.verdict.model_dump_json().encode()
            place = start.run, record.sequence, digest(said or b"")
            if not (
                sent
                and (sent.run.partition("/")[0], sent.sequence, sent.payload) == place
                and sent.is_signed_by(keys[duty.member])
            ):
                yield f"Round {record.number}: {quote(duty.member)} did not sign its verdict."


def _personal(history: History, folder: Path, *, pruned: bool) -> Iterator[str]:
    if not history.finish or (pruned and not folder.exists()):
        return
    for member, result in history.finish.organisations.items():
        if result.personal and (result.personal.model or folder.exists()):
            yield from _files(folder / folder_name(member), result.personal.files)


def _files(folder: Path, hashes: Mapping[str, str]) -> Iterator[str]:
    for name, expected in hashes.items():
        path = folder / Path(name).name
        if not (path.is_file() and digest(path.read_bytes()) == expected):
            yield f"{path} is not what the run wrote. Run the same command again to restore it."


def _summary(history: History, path: Path) -> Iterator[str]:
    """A chain cut short is still a chain. The head that the summary kept gives it away."""
    try:
        summary = json.loads(path.read_bytes())
        head, final = summary["head"], summary["final"]
    except FileNotFoundError:
        return
    except (OSError, ValueError, RecursionError, KeyError, TypeError):
        yield f"{path} is not a run's summary."
        return
    if head not in history.heads:
        yield f"{path} names a head that the ledger lacks, so the ledger has lost records."
    elif final != (own := history.summary())["final"] or (
        head == own["head"]
        and summary.get("organisations", own["organisations"]) != own["organisations"]
    ):
        yield f"{path} gives other results than the ledger."


def gossip_problems(history: History) -> Iterator[str]:
    """A simulation's ledger has one key for each member, so attackers' others go unchecked."""
    start, roster = history.start, history.roster
    electorates: list[Mapping[str, Sequence[str]]] = [
        {m.name: [m.key or ""] for m in start.members}
    ]
    if roster and start.roster:
        electorates = [each.keys() for each in roster.versions[start.roster.latest.number - 1 :]]

    def is_signed(sent: Envelope, keys: Mapping[str, Sequence[str]]) -> bool:
        own = keys.get(sent.organisation, ())[sent.node : sent.node + 1]
        return sent.run.partition("/")[0] == start.run and sent.is_signed_by(own)

    merges = [m for r in history.rounds for m in (r.swarm.peers.values() if r.swarm else [r])]
    claimed = {sent for merge in merges for sent in merge.updates.values()}
    claimed |= {stored.envelope for stored in history.signed_messages}
    claimed |= {sent for pair in history.evictions().values() for sent in pair}
    for sent in sorted(claimed, key=lambda sent: (sent.sequence, sent.organisation)):
        known = roster or (sent.organisation in electorates[0] and not sent.node)
        if known and not any(is_signed(sent, keys) for keys in electorates):
            yield f"Step {sent.sequence}: {quote(sent.organisation)} did not sign what is recorded."
    if decision := history.decision:
        first = decision.envelopes[0]
        place = f"{start.run}/commit", 0, first.sequence, first.payload
        votes = [v for v in decision.envelopes if (v.run, v.node, v.sequence, v.payload) == place]
        if not any(
            len({vote.organisation for vote in votes if is_signed(vote, keys)}) >= quorum(len(keys))
            for keys in electorates
        ):
            yield "No quorum has signed the agreed adapter."
