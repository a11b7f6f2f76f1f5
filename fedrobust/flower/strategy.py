"""A robust drop-in for Flower's FedAvg."""

import inspect
import logging
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from fedrobust import seeds
from fedrobust.aggregation import chain
from fedrobust.aggregation.admission import Layout
from fedrobust.errors import InputError, RefusedError, TooFewError
from fedrobust.federation.defence import Defence
from fedrobust.federation.pipeline import RoundPipeline
from fedrobust.federation.server_step import server_step
from fedrobust.flower.internals import outside_runtime, pulling_singly
from fedrobust.flower.records import is_idle, is_sound, median_metrics, sole_arrays, tensors_of
from fedrobust.flower.sampled import RememberedLengths
from fedrobust.lora.experts import check_expert_count, unstack_all
from fedrobust.lora.state_dicts import Tensors, factor_pairs

_LOG = logging.getLogger("flwr")


@dataclass(frozen=True)
class Evidence:
    """What one round decided, by node id."""

    weights: dict[int, float]
    rejected: dict[int, str]
    kept: str | None = None
    """Why the model was left as it was, if it was."""
    reasons: dict[int, str] = field(default_factory=dict)
    """Why each admitted node with under an even share has so little."""


class RobustStrategy(FedAvg):
    """FedAvg's sampling and messages, with admission and a robust rule in place of its mean.

    Arrays named as PEFT names them are merged as LoRA products, and any others as they are.
    A node that reports no examples has no weight. Other counts set none, and metrics are medians.

    Args:
        rule: What :func:`fedrobust.rule` takes or returns. Assign to ``rule`` to swap it. If None,
            the default rule, behind the filters that a run has by default. Where nodes are
            sampled, it also bounds updates by earlier ones, and the first round asks up to 7.
        f: How many nodes may be hostile. By default the most below a third.
        filters: Update filters to run before the rule.
        seed: Makes a rule's random draws repeat. Keep it from the nodes.
        reference_fn: For ``fltrust``: trains the round's arrays on data that the server trusts.
        experts: With LoRA on a mixture's experts, how many a layer has, as for ``aggregate``.
        options: Any of FedAvg's arguments.
    """

    def __init__(
        self,
        rule: chain.RuleLike = None,
        *,
        f: int | None = None,
        filters: Iterable[Any] = (),
        seed: int | None = None,
        reference_fn: Callable[[int, ArrayRecord], ArrayRecord] | None = None,
        experts: int | None = None,
        **options: Any,
    ) -> None:
        check_expert_count(experts)
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
            options[name] = options.get(name) or median_metrics
        super().__init__(**options)
        self._usual, self._seed = chain.rule(f=f, filters=filters), seed
        self.rule = rule
        self.evidence: dict[int, Evidence] = {}
        self._reference_fn, self._experts = reference_fn, experts
        self._arrays = ArrayRecord()
        self._asked: list[int] | None = None
        self._nodes = 0
        self._steps: list[float] = []

    @property
    def rule(self) -> chain.Chain:
        return self._rule

    @rule.setter
    def rule(self, rule: chain.RuleLike) -> None:
        usual, self._is_default = self._usual, rule is None
        self._rule = chain.rule(usual if rule is None else rule, f=usual.f, filters=usual.filters)
        self._state: Tensors = {}

    def summary(self) -> None:
        _LOG.info("\t├──> Rule: %r", self._rule)
        super().summary()

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **options: Any) -> Result:
        """As FedAvg's. If no round could merge, the result holds the initial arrays."""
        self._state, self.evidence, self._steps = {}, {}, []
        with outside_runtime(), pulling_singly(grid):
            result = super().start(grid, initial_arrays, *args, **options)
        result.arrays = result.arrays or initial_arrays
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        _refuse_central_noise()
        messages = list(super().configure_train(server_round, arrays, config, grid))
        self._nodes = len(list(grid.get_node_ids()))
        bound = self._bound(len(messages))
        if bound and not self._steps and 0 < len(messages) < bound.first_sample():
            usual, self.min_train_nodes = self.min_train_nodes, bound.first_sample()
            try:
                messages = list(super().configure_train(server_round, arrays, config, grid))
            finally:
                self.min_train_nodes = usual
        self._arrays, self._asked = arrays, [message.metadata.dst_node_id for message in messages]
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        contents = _first_replies(replies)
        members = sorted(contents if self._asked is None else self._asked)
        if not members:
            return None, None
        idle = [n for n in members if n in contents and is_idle(contents[n], self.weighted_by_key)]
        members = [node for node in members if node not in idle]
        parsed, rejected = {}, {}
        for node in contents.keys() & members:
            try:
                parsed[node] = unstack_all(sole_arrays(contents[node]), self._experts)
            except RefusedError as refusal:
                rejected[node] = str(refusal)
        try:
            pipeline = self._pipeline(server_round, members, parsed, rejected)
            rejected = {
                node: pipeline.rejected[node] for node in members if node in pipeline.rejected
            }
            secret = secrets.randbits(128) if self._seed is None else self._seed
            result = pipeline.merge(seeds.derive(secret, server_round))
            merged = pipeline.state_dict(result, parsed)
        except TooFewError as error:
            self._record(server_round, Evidence({}, rejected, str(error)))
            return None, None
        except RefusedError as refusal:
            kept = f"The updates cannot be merged rightly: {refusal}."
            self._record(server_round, Evidence({}, rejected, kept))
            return None, None
        self._state = result.state
        self._steps.append(result.server_step)
        weights = dict(zip(members, result.weights, strict=True)) | dict.fromkeys(idle, 0.0)
        reasons = result.reasons | dict.fromkeys(idle, "It reported no examples.")
        self._record(server_round, Evidence(weights, rejected, reasons=reasons))
        admitted = pipeline.heard
        order = self._arrays or sole_arrays(contents[admitted[0]])
        arrays = ArrayRecord({key: Array(merged[key].numpy()) for key in order})
        return arrays, self._metrics(self.train_metrics_aggr_fn, [contents[n] for n in admitted])

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._metrics(self.evaluate_metrics_aggr_fn, _first_replies(replies).values())

    def _pipeline(
        self, number: int, members: list[int], parsed: dict[int, Any], rejected: dict[int, str]
    ) -> RoundPipeline:
        base, flat = self._own(self._arrays) or None, self._rule.flat
        if not parsed:
            raise TooFewError("No node that has examples sent arrays that can be read.")
        try:
            layout = Layout.expected(list(parsed.values()), base, flat=flat)
        except InputError as disagreement:
            raise TooFewError(str(disagreement)) from None
        if base is not None:
            layout = replace(layout, max_rank=Layout.around(base, flat=flat).max_rank)
        rule = self._defended(len(members))
        pipeline = RoundPipeline(rule, layout, base, state=self._state, members=members)
        if base is not None and factor_pairs(base):  # the step was measured on LoRA alone
            pipeline.server_step = server_step(rule, self._steps)
        pipeline.rejected |= rejected
        for node, tensors in parsed.items():
            pipeline.admit(node, tensors)
        if self._reference_fn and rule.needs_reference:
            pipeline.reference = self._own(self._reference_fn(number, self._arrays))
        return pipeline

    def _defended(self, asked: int) -> chain.Chain:
        """The rule for a round that has ``asked`` so many nodes."""
        if not self._is_default:
            return self._rule
        rule = Defence().for_roster(self._rule, asked).rule
        bound = self._bound(asked)
        return replace(rule, mixers=[("lengths", bound), *rule.mixers]) if bound else rule

    def _bound(self, asked: int) -> RememberedLengths | None:
        f = min(self._rule.tolerated(self._nodes), (self._nodes - 1) // 2)
        is_needed = self._is_default and f > 0 and asked < self._nodes
        return RememberedLengths(self._nodes, f) if is_needed else None

    def _own(self, arrays: ArrayRecord) -> Tensors:
        try:
            return unstack_all(tensors_of(arrays), self._experts)
        except RefusedError as refusal:
            raise InputError(f"The server's own arrays cannot be used: {refusal}.") from None

    def _metrics(
        self,
        merge: Callable[[list[RecordDict], str], MetricRecord],
        contents: Iterable[RecordDict],
    ) -> MetricRecord | None:
        sound = [content for content in contents if is_sound(content, self.weighted_by_key)]
        try:
            return merge(sound, self.weighted_by_key) if sound else None
        except (LookupError, TypeError, ValueError) as error:
            _LOG.warning("The replies' metrics could not be merged: %r", error)
            return None

    def _record(self, server_round: int, evidence: Evidence) -> None:
        self.evidence[server_round] = evidence
        for node, reason in evidence.rejected.items():
            _LOG.warning("Refused node %d: %s", node, reason)
        for node, reason in evidence.reasons.items():
            _LOG.info("Node %d has weight %.3f. %s", node, evidence.weights[node], reason)
        if evidence.kept:
            _LOG.warning("Keeping the current model. %s", evidence.kept)


def _refuse_central_noise() -> None:
    """Flower's central-DP wrappers tell a strategy nothing of themselves, so it looks for one among
    its callers."""
    for frame in inspect.stack(0):
        caller = frame.frame.f_locals.get("self")
        if isinstance(caller, Strategy) and vars(caller).get("noise_multiplier"):
            raise InputError(
                f"{type(caller).__name__} sizes its noise for a mean of a fixed number of clients. "
                "Under RobustStrategy one client can move the result much further, so that ε would "
                "not hold. Add the noise at the clients, or wrap Flower's FedAvg."
            )


def _first_replies(replies: Iterable[Message]) -> dict[int, RecordDict]:
    """Each node's first reply. An error's text is not logged, since it can quote a node's data."""
    contents: dict[int, RecordDict] = {}
    for reply in replies:
        if reply.has_error():
            _LOG.warning(
                "Node %d failed, with code %d", reply.metadata.src_node_id, reply.error.code
            )
        elif contents.setdefault(reply.metadata.src_node_id, reply.content) is not reply.content:
            _LOG.warning("Refused a second reply from node %d", reply.metadata.src_node_id)
    return contents
