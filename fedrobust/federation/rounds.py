"""``RecordedRound``: the pipeline on a run's ledger, with review and the record that it leaves.

A coordinator and a gossip peer each open one for a merge. Replay and rollback open stored ones.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fedrobust import memory
from fedrobust.aggregation import chain
from fedrobust.aggregation.engine import FILTER_STATE
from fedrobust.aggregation.origin import Origin
from fedrobust.errors import RefusedError, TooFewError
from fedrobust.federation.pipeline import Result, RoundPipeline
from fedrobust.federation.review_policy import MergeUnderReview, ReviewPolicy
from fedrobust.federation.server_step import merge_step
from fedrobust.identity.signing import Envelope, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import QUARANTINED, UNJUDGED, VETOED, Refusal, Round
from fedrobust.lora.state_dicts import decode, encode, unpack
from fedrobust.lora.vector import Vector
from fedrobust.review.contributions import moved, running_sum
from fedrobust.review.session import ReviewSession


@dataclass(frozen=True)
class Decision:
    """A merge's record, and the objects that it names."""

    record: Round
    objects: list[bytes]
    model: bytes


class RecordedRound:
    """Call ``admit`` for each update, then ``close``, carry any ``session``'s messages until it
    waits for nobody, and store what ``conclude`` returns.

    Args:
        rule: With the ``f`` of all who take part.
        own: In gossip, the peer whose ledger this is.
        version: The version that is merged around, if not the latest.
    """

    def __init__(
        self,
        history: History,
        rule: chain.Chain,
        own: str | None = None,
        version: int | None = None,
    ) -> None:
        self._history, self._own, start = history, own, history.start
        self._version = len(history.rounds) if version is None else version
        self._base = history.model_at(self._version)
        self._start, state = decode(self.model), remembered(history, self._version, rule)
        self.pipeline = RoundPipeline.around(
            rule, self._start, start.scale, state=state, damping=start.damping, own=own
        )
        self.pipeline.server_step = merge_step(history, rule)
        self.updates: dict[str, Envelope] = {}
        """The admitted. Their payloads are in the store."""
        self.session: ReviewSession | None = None

    @property
    def model(self) -> bytes:
        """The version that is merged around. It is read each time, so a merge need not hold it."""
        return self._history.store.get(self._base)

    @classmethod
    def stored(cls, history: History, number: int) -> Self:
        """Merge ``number`` as it was before its rule ran."""
        record, get = history.rounds[number - 1], history.store.get
        rule = chain.rule(record.rule, f=record.f, filters=record.filters)
        again = cls(history, rule, history.start.peer, number - 1)
        again.pipeline.reference = decode(get(record.reference)) if record.reference else None
        for name, envelope in record.updates.items():
            again.admit(name, envelope, get(envelope.payload))
        return again

    def admit(self, name: str, envelope: Envelope, payload: bytes) -> str | None:
        """Returns why it was refused, if it was. The caller has checked the envelope."""
        history = self._history
        # A peer measures every update from its own model, so none is stale.
        staleness = 0 if self._own else self._version + 1 - envelope.sequence
        origin = decode(history.store.get(envelope.base)) if staleness else self._start
        try:
            sent = unpack(history.start.transport, origin, payload)
        except RefusedError as refusal:
            return self.pipeline.rejected.setdefault(name, str(refusal))
        self.pipeline.admit(name, sent, origin=origin, staleness=staleness)
        if name in self.pipeline.admitted:
            history.store.put(envelope.payload, payload)
            self.updates[name] = envelope
        return self.pipeline.rejected.get(name)

    def withdraw(self, name: str) -> None:
        for answers in (self.updates, self.pipeline.admitted, self.pipeline.rejected):
            answers.pop(name, None)

    def close(
        self,
        seed: int,
        policy: ReviewPolicy | None,
        keys: Mapping[str, Sequence[str]],
        *,
        shortfall: str | None = None,
        excused: Collection[Refusal] = (),
        **fields: Any,
    ) -> Decision:
        """Merge, unless there is a ``shortfall``, and open the review if one is needed.

        ``fields`` are the record's. Reviewers are drawn only now, when the updates are signed.
        """
        pipeline, self._policy = self.pipeline, policy
        self._shortfall, self._seed = shortfall, seed
        faults = [
            Refusal(member=name, reason=why) for name, why in sorted(pipeline.rejected.items())
        ]
        self._fields = fields | {"refusals": [*faults, *excused]}
        self._decision = decision = self._decide({})
        if policy:
            self.session = policy.convene(
                MergeUnderReview(
                    decision.record,
                    decision.model,
                    {} if decision.record.kept else self._norms(),
                    pipeline.steps,
                    lambda names: self._decide(dict.fromkeys(names, VETOED)).model,
                ),
                keys,
            )
        return decision

    def conclude(self) -> Decision:
        """The merge as its review leaves it. A version with a backdoor is held back.

        If members are convicted, a server runs the rounds since the last version that passed again
        without them. Peers cannot go back together, so each takes their steps out of its model.
        """
        decision, history = self._decision, self._history
        if not (self.session and self._policy):
            return decision
        review, convicted, holds = self._policy.judge(self.session, decision.record)
        left_out = dict.fromkeys(self.session.unjudged, UNJUDGED)
        if left_out := left_out | dict.fromkeys(review.harmful, VETOED):
            decision = self._decide(left_out)
        record, model, clean = decision.record, decision.model, history.last_passed
        changes: dict[str, Any] = {}
        if holds and convicted and self._own:
            model = without(history, clean, convicted, model, (self, record))
        elif holds:
            model = history.store.get(history.model_at(clean))
            again = f", and went back to version {clean}" * bool(convicted)
            then = remembered(history, clean, self.pipeline.rule)
            decision.objects.append(state := encode(then))
            changes = {
                "kept": f"Review found a backdoor in version {record.number}, held it back{again}.",
                "state": digest(state) if then else None,
                "weights": {},
                "reasons": {},
                "progress": history.progress_at(clean) if convicted else record.progress,
            }
        review = review.model_copy(update={"held_back": record.model if holds else None})
        record = record.model_copy(update=changes | {"review": review, "model": digest(model)})
        return Decision(record, [*decision.objects, model], model)

    def merge_as(self, record: Round, excluded: Collection[str] = ()) -> Result:
        """Run the filters and the rule as ``record`` says that they ran, less ``excluded``."""
        by_filters = tuple(f"{name}: " for name in record.filters)
        aside = {n: why for n, why in record.set_aside.items() if not why.startswith(by_filters)}
        aside |= dict.fromkeys(excluded, VETOED)
        return self.pipeline.merge(record.seed, aside, record.server_step)

    def _decide(self, left_out: Mapping[str, str]) -> Decision:
        pipeline, names, own = self.pipeline, sorted(self.updates), self._own
        held = self._history.quarantined() if self._policy else ()
        excluded = dict.fromkeys(held, QUARANTINED) | dict(left_out)
        excluded = {name: excluded[name] for name in names if name in excluded and name != own}
        outcome: dict[str, Any]
        try:
            if self._shortfall:
                raise TooFewError(self._shortfall)
            result = pipeline.merge(self._seed, excluded)
        except TooFewError as error:
            sent = self.updates.get(own or "")
            model = self._history.store.get(sent.payload) if sent else self.model
            state = pipeline.state
            outcome = {"weights": {}, "set_aside": excluded, "kept": str(error)}
        else:
            memory.release(sum(tensor.nbytes for tensor in result.merged.values()))
            model, state = encode(result.merged), result.state
            outcome = {
                "weights": dict(zip(names, result.weights, strict=True)),
                "reasons": {
                    n: why for n, why in result.reasons.items() if n not in result.set_aside
                },
                "set_aside": result.set_aside,
                "server_step": result.server_step,
                "kept": None,
            }
        named = {"reference": pipeline.reference, "state": state}
        objects = {key: encode(tensors) for key, tensors in named.items() if tensors}
        record = Round(
            number=self._version + 1,
            base=self._base if own else None,
            rule=str(pipeline.rule),
            filters=list(pipeline.rule.filters),
            f=pipeline.f,
            seed=self._seed,
            updates={name: self.updates[name] for name in names},
            model=digest(model),
            **{key: digest(objects[key]) if key in objects else None for key in named},
            **outcome,
            **self._fields,
        )
        return Decision(record, [*objects.values(), model], model)

    def _norms(self) -> dict[str, float]:
        return dict(zip(self.pipeline.heard, self.pipeline.space().norms().tolist(), strict=False))


def remembered(history: History, version: int, rule: chain.Chain) -> dict[str, Tensor]:
    """The state that ``version`` left for ``rule`` and its filters. Another rule starts afresh."""
    if not version or (record := history.rounds[version - 1]).rule != str(rule):
        return {}
    state = decode(history.store.get(record.state)) if record.state else {}
    for name, pairs in {"duplicates": record.closeness, "coalitions": record.alignment}.items():
        state |= {f"{FILTER_STATE}{name}/{pair}": torch.tensor(own) for pair, own in pairs.items()}
    return state


def without(
    history: History,
    since: int,
    names: Collection[str],
    model: bytes,
    *more: tuple[RecordedRound, Round],
) -> bytes:
    """``model``, as if the merges after version ``since``, and ``more``, had left ``names`` out."""
    ledger = next(iter(history.ledgers().values()))
    lineage = (each for each in ledger.lineage(since) if not each.kept)
    stored = ((RecordedRound.stored(ledger, each.number), each) for each in lineage)
    scale, flat = history.start.scale, any(r.rule.startswith("flat:") for r in ledger.rounds)
    total: Vector | None = None
    for again, record in itertools.chain(stored, more):
        if not record.kept and record.updates.keys() & names:
            merged = Origin(again.merge_as(record).merged, scale, flat=flat)
            total = running_sum(total, merged.step_to(again.merge_as(record, names).merged))
    return moved(model, total, scale) if total else model
