"""``RecordedRound``: one merge in a run that has a ledger, with its review and its record.

A coordinator and a gossip peer each open one for every merge:

    recorded = RecordedRound(history, rule)
    recorded.admit(name, envelope, payload)     # for each update
    recorded.close(seed, policy, keys)          # merges, and may open recorded.session
    ...                                         # carry the session's messages until it is over
    decision = recorded.conclude()              # for the caller to store

Replay and rollback open a stored merge again, with ``RecordedRound.stored``. The merge itself is
the work of ``pipeline.py``.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fedrobust import memory
from fedrobust.aggregation import chain
from fedrobust.aggregation.engine import FILTER_STATE
from fedrobust.aggregation.origin import Origin
from fedrobust.aggregation.rounding import Rounding
from fedrobust.errors import InputError, RefusedError, TooFewError
from fedrobust.federation.pipeline import Result, RoundPipeline
from fedrobust.federation.review_policy import MergeUnderReview, ReviewPolicy
from fedrobust.federation.server_step import merge_step
from fedrobust.federation.versions import remainder_at
from fedrobust.hiding.merging import AskSecondServer, HiddenUpdates
from fedrobust.hiding.second_server import Request
from fedrobust.identity.signing import Envelope, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import QUARANTINED, UNJUDGED, VETOED, Refusal, Round
from fedrobust.lora.state_dicts import Tensors, decode, encode
from fedrobust.lora.transports import checked_notes, unpack
from fedrobust.lora.vector import Vector, with_prefix_removed
from fedrobust.member.methods import method_for
from fedrobust.review.contributions import apply_step, running_sum
from fedrobust.review.session import ReviewSession

_REPLY = "method reply/"
"""The prefix under which a method's reply to members is stored, with the rule's state."""


@dataclass(frozen=True)
class Decision:
    """The result of a round, ready to be stored in the ledger."""

    record: Round
    objects: list[bytes]
    """The encoded tensors that the record names by their hashes, other than the updates."""
    model: bytes
    """The next version of the model. It is also one of ``objects``."""


@dataclass(frozen=True)
class _Outcome:
    """The parts of a decision that depend on whether the rule could run."""

    model: bytes
    state: Tensors
    record_fields: dict[str, Any]
    rounding_objects: dict[str, bytes] = field(default_factory=dict)
    """If the model was rounded, the record's ``unrounded`` and ``patch``."""


class RecordedRound:
    """Collects signed updates for one merge, and makes the ledger's record of that merge.

    Args:
        history: The run's ledger.
        rule: The aggregation rule, with its ``f`` set for all the members that take part.
        peer: In gossip, the name of the peer whose ledger this is.
        version: The version that the merge starts from. By default it is the latest.
        ask_second_server: If the run hides its updates, the way to its second server.
    """

    # ``close`` sets these.
    _seed: int
    _policy: ReviewPolicy | None
    _shortfall: str | None
    _record_fields: dict[str, Any]
    _unreviewed: Decision

    def __init__(
        self,
        history: History,
        rule: chain.Chain,
        peer: str | None = None,
        version: int | None = None,
        ask_second_server: AskSecondServer | None = None,
    ) -> None:
        self._history = history
        self._peer = peer
        self._version = len(history.rounds) if version is None else version
        self._base_hash = history.model_at(self._version)
        self._base = decode(self.model)
        self._method_name = None if peer else method_of(history)
        self.pipeline = RoundPipeline.around(
            rule,
            self._base,
            history.start.scale,
            state=stored_rule_state(history, self._version, rule),
            damping=history.start.damping,
            peer=peer,
            server_step=merge_step(history, rule),
            remainder=remainder_at(history, self._version, flat=rule.flat),
            notes={} if self._method_name else None,
        )
        # A gossip peer rounds what it publishes, and not its own model.
        self.rounding = Rounding("float32" if peer else history.start.transport, rule.flat)
        self.updates: dict[str, Envelope] = {}
        """The envelopes of the admitted updates, by member. Their payloads are in the store."""
        self.session: ReviewSession | None = None
        """The merge's review, if ``close`` has opened one."""
        self.hidden: HiddenUpdates | None = None
        if ask_second_server:
            self.hidden = HiddenUpdates(
                history.start.run,
                self._version + 1,
                self._base_hash,
                Origin(self._base, history.start.scale, flat=rule.flat),
                history.store.get,
                ask_second_server,
            )

    @property
    def model(self) -> bytes:
        """The encoded version that the merge starts from. It is read each time, to save memory."""
        return self._history.store.get(self._base_hash)

    # Collecting updates

    def admit(self, name: str, envelope: Envelope, payload: bytes) -> str | None:
        """Check and store an update. Returns why it was refused, or None if it was admitted.

        The caller has already checked the envelope.
        """
        history = self._history
        # A gossip peer measures every update from its own model, so no update is stale.
        staleness = 0 if self._peer else self._version + 1 - envelope.sequence
        origin = decode(history.store.get(envelope.base)) if staleness else self._base
        try:
            if self._peer:  # a patch would mean something else at each peer, so it is malformed
                update = decode(payload)
            else:
                update = unpack(history.start.transport, origin, payload)
            if self.pipeline.notes is not None:
                self.pipeline.notes[name] = checked_notes(origin, decode(payload))
        except RefusedError as refusal:
            return self.pipeline.rejected.setdefault(name, str(refusal))
        self.pipeline.admit(name, update, origin=origin, staleness=staleness)
        if name in self.pipeline.admitted:
            history.store.put(envelope.payload, payload)
            self.updates[name] = envelope
        return self.pipeline.rejected.get(name)

    def admit_share(
        self, name: str, envelope: Envelope, payload: bytes, keys: Sequence[str] | None
    ) -> str | None:
        """Like ``admit``, for a hidden update. It reaches the pipeline when the round closes."""
        assert self.hidden is not None, "the run hides its updates"
        try:
            self.hidden.receive(name, payload, keys)
        except RefusedError as refusal:
            return self.pipeline.rejected.setdefault(name, str(refusal))
        self._history.store.put(envelope.payload, payload)
        self.updates[name] = envelope
        return None

    def open_sketches(self, seed: int, roster_size: int) -> list[str]:
        """Admit the hidden updates whose sketches are sound. Returns those that came too late.

        Raises ``TooFewError`` if the second server gives no sketches.
        """
        hidden = self.hidden
        assert hidden is not None, "the run hides its updates"
        faults = hidden.open_sketches(seed, sorted(self.updates))
        late = [name for name in self.updates if name not in (*hidden.sketches, *faults)]
        for name in [*faults, *late]:
            self.withdraw(name)
        self.pipeline.rejected |= faults
        for name in self.updates:
            self.pipeline.admit_hidden(name)
        self.pipeline.hidden_space = partial(hidden.space, roster_size=roster_size)
        return late

    def withdraw(self, name: str) -> None:
        """Forget a member's answer, whether it was admitted or refused."""
        self.updates.pop(name, None)
        self.pipeline.admitted.pop(name, None)
        self.pipeline.rejected.pop(name, None)

    # Merging

    def close(
        self,
        seed: int,
        policy: ReviewPolicy | None,
        keys: Mapping[str, Sequence[str]],
        *,
        shortfall: str | None = None,
        excused: Collection[Refusal] = (),
        **record_fields: Any,
    ) -> Decision:
        """Merge the updates, and open a review if one is due. Returns the merge before review.

        Reviewers are drawn only now, when the updates have been signed.

        Args:
            seed: Seeds the rule's random draws.
            policy: Decides on review. With None, there is no review and no quarantine.
            keys: The public keys of each member that may take part in a review.
            shortfall: A reason not to merge. If there is one, the round keeps its model.
            excused: Refusals to record that prove no fault in their senders.
            record_fields: Further fields of the ledger's record.
        """
        self._seed = seed
        self._policy = policy
        self._shortfall = shortfall
        faults = [
            Refusal(member=name, reason=reason)
            for name, reason in sorted(self.pipeline.rejected.items())
        ]
        self._record_fields = record_fields | {"refusals": [*faults, *excused]}

        decision = self._decide(left_out={})
        self._unreviewed = decision
        if policy:
            merge = MergeUnderReview(
                record=decision.record,
                model=decision.model,
                norms={} if decision.record.kept else self._update_norms(),
                steps=self.pipeline.steps,
                merge_without=self._model_without,
            )
            self.session = policy.convene(merge, keys)
        return decision

    def _decide(self, left_out: Mapping[str, str]) -> Decision:
        """Merge, with no weight for the members in ``left_out`` or in quarantine."""
        pipeline = self.pipeline
        excluded = self._excluded_members(left_out)
        if self._shortfall:
            outcome = self._keep_model(self._shortfall, excluded)
        else:
            try:
                outcome = self._run_rule(excluded)
            except TooFewError as error:
                outcome = self._keep_model(str(error), excluded)

        reference = encode(pipeline.reference) if pipeline.reference else None
        state = encode(outcome.state) if outcome.state else None
        unmasking = self.hidden.answers if self.hidden else []
        record = Round(
            number=self._version + 1,
            base=self._base_hash if self._peer else None,
            rule=str(pipeline.rule),
            filters=list(pipeline.rule.filters),
            f=pipeline.f,
            seed=self._seed,
            updates={name: self.updates[name] for name in sorted(self.updates)},
            model=digest(outcome.model),
            reference=digest(reference) if reference else None,
            state=digest(state) if state else None,
            unmasking=[digest(answer) for answer in unmasking],
            **{name: digest(content) for name, content in outcome.rounding_objects.items()},
            **outcome.record_fields,
            **self._record_fields,
        )
        objects = [encoded for encoded in (reference, state, outcome.model) if encoded]
        objects += [*outcome.rounding_objects.values(), *unmasking]
        return Decision(record, objects, outcome.model)

    def _excluded_members(self, left_out: Mapping[str, str]) -> dict[str, str]:
        """The senders that get no weight, each with the reason. A peer never excludes itself."""
        quarantined = self._history.quarantined() if self._policy else ()
        reasons = dict.fromkeys(quarantined, QUARANTINED) | dict(left_out)
        return {
            name: reasons[name]
            for name in sorted(self.updates)
            if name in reasons and name != self._peer
        }

    def _run_rule(self, excluded: Mapping[str, str]) -> _Outcome:
        """Merge the updates, or raise ``TooFewError``."""
        result = self.pipeline.merge(self._seed, excluded)
        memory.release(sum(tensor.nbytes for tensor in result.merged.values()))
        reasons = {
            name: reason for name, reason in result.reasons.items() if name not in result.set_aside
        }
        record_fields = {
            "weights": dict(zip(sorted(self.updates), result.weights, strict=True)),
            "reasons": reasons,
            "set_aside": result.set_aside,
            "server_step": result.server_step,
            "kept": None,
        }
        state = result.state | self._combine_notes(result)
        rounded = self.rounding.round(self._base, result.merged)
        if rounded is None:
            return _Outcome(encode(result.merged), state, record_fields)
        objects = {"unrounded": encode(rounded.unrounded), "patch": rounded.patch}
        return _Outcome(encode(rounded.adapter), state, record_fields, objects)

    def _combine_notes(self, result: Result) -> dict[str, Tensor]:
        """The reply of the run's method to the notes that count, under the keys of the state."""
        all_notes = self.pipeline.notes
        if not self._method_name or all_notes is None:
            return {}
        counted = [name for name in sorted(self.updates) if name not in result.set_aside]
        reply = method_for(self._method_name).combine(
            {name: all_notes[name] for name in counted},
            reply_at(self._history, self._version),
            len(self._history.start.members),
        )
        return {_REPLY + key: tensor for key, tensor in reply.items()}

    def _keep_model(self, reason: str, excluded: Mapping[str, str]) -> _Outcome:
        """Do without a merge. A gossip peer keeps its own update, and a server the last version."""
        if self._peer in self.updates:
            model = self._history.store.get(self.updates[self._peer].payload)
        else:
            model = self.model
        record_fields = {"weights": {}, "set_aside": excluded, "kept": reason}
        return _Outcome(model, self.pipeline.state, record_fields)

    def _model_without(self, names: Collection[str]) -> bytes:
        return self._decide(dict.fromkeys(names, VETOED)).model

    def _update_norms(self) -> dict[str, float]:
        norms = self.pipeline.space().norms().tolist()  # any anchor comes last, and is left off
        return dict(zip(self.pipeline.admitted_members, norms, strict=False))

    # Applying the review

    def conclude(self) -> Decision:
        """The final decision, once any review is over.

        Updates that the review has vetoed, or has left unjudged, get no weight. A merge with a
        backdoor is held back: the record names it, but the run goes on from another model.
        """
        decision = self._unreviewed
        if not self.session or not self._policy:
            return decision
        judgement = self._policy.judge(self.session, decision.record)
        review = judgement.review

        left_out = dict.fromkeys(self.session.unjudged, UNJUDGED)
        left_out |= dict.fromkeys(review.harmful, VETOED)
        if left_out:
            decision = self._decide(left_out)

        if judgement.holds_back:
            review = review.model_copy(update={"held_back": decision.record.model})
            if self._peer and judgement.convicted:
                decision = self._undo_steps(decision, judgement.convicted)
            else:
                decision = self._go_back(decision, repeat_rounds=bool(judgement.convicted))

        record = decision.record.model_copy(
            update={"review": review, "model": digest(decision.model)}
        )
        return Decision(record, decision.objects, decision.model)

    def _undo_steps(self, decision: Decision, convicted: Collection[str]) -> Decision:
        """Take the convicted members' steps out of a gossip peer's model.

        A peer does this in place of repeating rounds, since peers cannot go back together.
        """
        history = self._history
        this_merge = (self, decision.record)
        model = model_without_members(
            history, history.last_passed_version, convicted, decision.model, this_merge
        )
        return Decision(decision.record, [*decision.objects, model], model)

    def _go_back(self, decision: Decision, *, repeat_rounds: bool) -> Decision:
        """Return to the last version that passed, and to the rule's state at that version.

        With ``repeat_rounds``, the run's progress goes back too. The rounds since that version are
        then run again, while the convicted members are in quarantine.
        """
        history = self._history
        last_passed = history.last_passed_version
        model = history.store.get(history.model_at(last_passed))
        state = stored_rule_state(history, last_passed, self.pipeline.rule)
        encoded_state = encode(state)

        reason = f"Review found a backdoor in version {decision.record.number}, held it back"
        progress = decision.record.progress
        if repeat_rounds:
            reason += f", and went back to version {last_passed}"
            progress = history.progress_at(last_passed)
        changes: dict[str, Any] = {
            "kept": f"{reason}.",
            "state": digest(encoded_state) if state else None,
            "weights": {},
            "reasons": {},
            "progress": progress,
        }
        record = decision.record.model_copy(update=changes)
        return Decision(record, [*decision.objects, encoded_state, model], model)

    # Running a stored merge again

    @classmethod
    def stored(cls, history: History, number: int) -> Self:
        """Rebuild the stored merge ``number``, with its updates admitted and not yet merged."""
        record = history.rounds[number - 1]
        rule = chain.rule(record.rule, f=record.f, filters=record.filters)
        if history.start.hides_updates:
            return cls._stored_hidden(history, record, rule)
        rebuilt = cls(history, rule, history.start.peer, number - 1)
        if record.reference:
            rebuilt.pipeline.reference = decode(history.store.get(record.reference))
        for name, envelope in record.updates.items():
            rebuilt.admit(name, envelope, history.store.get(envelope.payload))
        return rebuilt

    @classmethod
    def _stored_hidden(cls, history: History, record: Round, rule: chain.Chain) -> Self:
        """The stored answers stand in for the second server, so only the stored weights work."""
        answers = iter(record.unmasking)

        def ask(_: Request) -> bytes:
            return history.store.get(next(answers, ""))

        rebuilt = cls(history, rule, version=record.number - 1, ask_second_server=ask)
        for name, envelope in record.updates.items():
            rebuilt.admit_share(name, envelope, history.store.get(envelope.payload), keys=None)
        rebuilt.open_sketches(record.seed, history.member_count_at(record.number))
        return rebuilt

    def merge_as(self, record: Round, excluded: Collection[str] = ()) -> Result:
        """Merge as ``record`` says it was done, but with no weight for the ``excluded`` members."""
        # The filters run again. So take from the record only those that review set aside.
        filter_prefixes = tuple(f"{name}: " for name in record.filters)
        set_aside = {
            name: reason
            for name, reason in record.set_aside.items()
            if not reason.startswith(filter_prefixes)
        }
        set_aside |= dict.fromkeys(excluded, VETOED)
        return self.pipeline.merge(record.seed, set_aside, record.server_step)


def method_of(history: History) -> str | None:
    """The run's ``train.method``."""
    return history.start.scenario.get("train", {}).get("method")


def reply_at(history: History, version: int) -> dict[str, Tensor]:
    """What the run's method sends to members with ``version``. Most methods send nothing."""
    state_hash = history.rounds[version - 1].state if version else None
    if not state_hash or not method_of(history):
        return {}
    return with_prefix_removed(decode(history.store.get(state_hash)), _REPLY)


def stored_rule_state(history: History, version: int, rule: chain.Chain) -> dict[str, Tensor]:
    """Load the state that ``rule`` and its filters had at ``version``.

    The state is empty if another rule made that version.
    """
    if version == 0:
        return {}
    record = history.rounds[version - 1]
    if record.rule != str(rule):
        return {}
    state = decode(history.store.get(record.state)) if record.state else {}
    # A stored run may hold these two filters' state in the record itself.
    in_record = {"duplicates": record.closeness, "coalitions": record.alignment}
    for filter_name, values_by_pair in in_record.items():
        for pair, value in values_by_pair.items():
            state[f"{FILTER_STATE}{filter_name}/{pair}"] = torch.tensor(value)
    return state


def model_without_members(
    history: History,
    since: int,
    names: Collection[str],
    model: bytes,
    *unstored_merges: tuple[RecordedRound, Round],
) -> bytes:
    """Correct ``model``, as if the merges after version ``since`` had left out ``names``.

    Each of those merges is made again with and without these members, and the differences are added
    to ``model``. No member trains again. ``unstored_merges`` are later ones, not yet in the ledger.
    """
    if history.start.hides_updates:
        raise InputError(
            "This run hid its updates, so no member can be taken out of its merges. Go back to an "
            "earlier version with --to."
        )
    ledger = next(iter(history.peer_histories().values()))  # in simulated gossip, the first peer's
    scale = history.start.scale
    flat = any(record.rule.startswith("flat:") for record in ledger.rounds)
    # This is a generator, so that the stored merges are loaded one at a time.
    stored_merges = (
        (RecordedRound.stored(ledger, record.number), record)
        for record in ledger.lineage(since)
        if not record.kept
    )
    correction: Vector | None = None
    for recorded, record in itertools.chain(stored_merges, unstored_merges):
        if record.kept or record.updates.keys().isdisjoint(names):
            continue
        as_merged = Origin(recorded.merge_as(record).merged, scale, flat=flat)
        difference = as_merged.step_to(recorded.merge_as(record, names).merged)
        correction = running_sum(correction, difference)
    if correction is None:
        return model
    latest = ledger.rounds[-1] if ledger.rounds else None
    if latest and latest.unrounded and not latest.kept and latest.model == digest(model):
        model = ledger.store.get(latest.unrounded)  # a huge step leaves a huge rounding error
    return apply_step(model, correction, scale)
