"""The signatures in a gossip run's ledger."""

from collections.abc import Iterator, Mapping, Sequence

from fedrobust.errors import quote
from fedrobust.ledger.history import History
from fedrobust.membership.envelope import Envelope
from fedrobust.membership.roster import quorum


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
    claimed |= {vow.envelope for vow in history.vows}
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
