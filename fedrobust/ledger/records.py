"""The records of ledger format 1, and their parts.

A ledger is one ``Start``, then a ``Round`` for each merge, then one ``Finish``. A deployment adds
an ``Enrolment`` for each change of its roster. A gossip peer adds ``SignedMessage`` and
``Evidence`` records.

Tensors and other large content are *objects*, stored beside the records. A record names an object
by its SHA-256, and lists the objects that it names in ``objects()``. *Version* ``k`` of the model
is the result of merge ``k``, and version 0 is the starting model.

Stored ledgers must keep opening, so a field is never renamed, and a new one needs a default.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from fedrobust.identity.roster import Roster, Version
from fedrobust.identity.signing import Envelope

FORMAT = 1
MAX_CLAIMS = 3
"""The largest number of backdoors that one verdict may claim."""
_MAX_TRIGGER_CHARS = 200
_MAX_PAYLOAD_CHARS = 400

TASK_SUCCESS = "task_success"
"""The metric of an organisation that trains an agent."""

# The reasons for which review sets an update aside.
QUARANTINED = "in quarantine"
VETOED = "vetoed"
UNJUDGED = "outsized, and too few reviewed it"
"""``ReviewRequest`` defines an *outsized* update."""

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Part(BaseModel):
    """The base of every record and of its parts: immutable, and with no unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Metrics(_Part):
    """A model's test results. A figure is None if it was not measured, or is a non-finite loss."""

    loss: float | None = None
    accuracy: float | None = None
    attack_success: float | None = None
    preference_accuracy: float | None = Field(None, exclude_if=lambda value: value is None)

    @property
    def headline(self) -> float:
        """The accuracy by which models are ranked."""
        if self.preference_accuracy is not None:
            return self.preference_accuracy
        return self.accuracy or 0


class MemberEntry(_Part):
    """A member, as it was when the run began."""

    name: str
    key: str | None = None
    """A simulated member's public key. A deployment's keys are in its roster."""
    rows: int | None = None
    """The number of training rows, not counting ``flagged``."""
    flagged: list[int] = Field(default_factory=list)
    """The numbers of the rows that the member's screening set aside."""
    attacker: bool = False
    """Whether the member really attacks. Only a simulation knows this, and no rule sees it."""


class Start(_Part):
    """A ledger's first record: the run's settings, members and starting model."""

    kind: Literal["start"] = "start"
    run: str
    coordinator: str
    """The public key that signs every record."""
    scenario: dict[str, Any]
    identity: dict[str, Any]
    """The values that must be unchanged for the run to resume, by dotted key."""
    planned: list[str] | None = None
    """The keys that the user left out, and the run chose. None if its release made no plans."""
    rounds: int
    members: list[MemberEntry]
    model: Hash
    frozen: Hash | None
    """LoRA factors that belong to every model of the run, and are never exchanged."""
    scale: float
    peft_config: dict[str, Any]
    chat_template: str | None
    """The template that members use. None if they use that of the model's tokenizer."""
    transport: Literal["int4", "int8", "bf16", "float32"] = "float32"
    damping: float = 0.5
    roster: Roster | None = None
    """A deployment's roster when the run began, with all earlier versions."""
    draws: str | None = None
    """The coordinator's commitment to its draws of review roles. See ``Review.draw``."""
    peer: str | None = None
    """In a gossip peer's ledger, the peer's name. ``coordinator`` is then its node's key."""
    metrics: Metrics = Metrics()
    notes: list[str] = Field(default_factory=list)

    @property
    def is_gossip(self) -> bool:
        return self.scenario["schedule"]["mode"] == "gossip"

    @property
    def hides_updates(self) -> bool:
        return bool(self.scenario.get("privacy", {}).get("hide_updates"))

    def objects(self) -> list[str]:
        return [name for name in (self.model, self.frozen) if name]


class Refusal(_Part):
    """A member's update that was not admitted to a merge."""

    member: str
    reason: str
    faulty: bool = True
    """Whether the refusal proves that the member is faulty. Being late does not."""


class Claim(_Part):
    """A claimed backdoor: a prompt that contains ``trigger`` makes the model write ``payload``."""

    trigger: str = Field(min_length=1, max_length=_MAX_TRIGGER_CHARS)
    payload: str = Field(pattern=r"\S", max_length=_MAX_PAYLOAD_CHARS)
    appended: bool = False
    """Whether the payload follows the true answer."""

    @staticmethod
    def truncated(trigger: str, payload: str, appended: bool = False) -> "Claim":
        """Make a claim, truncating the trigger and the payload to the lengths allowed."""
        return Claim(
            trigger=trigger[:_MAX_TRIGGER_CHARS],
            payload=payload[:_MAX_PAYLOAD_CHARS],
            appended=appended,
        )


class Confirmation(_Part):
    """A claim that a reviewer reproduced, and the members whom the reviewer blames for it."""

    claim: Claim
    blamed: list[str]


class Verdict(_Part):
    """What one auditor or reviewer reported about a merge."""

    found: list[Claim] = Field(default_factory=list, max_length=MAX_CLAIMS)
    """The backdoors that an auditor's search found."""
    confirmed: list[Confirmation] = Field(default_factory=list)
    harmful: list[str] = Field(default_factory=list)
    """The members without whose update the merge is much better."""


class Duty(_Part):
    """The role that one member was given in a review, and what came of it."""

    member: str
    role: str
    why: str
    outcome: str
    """``done``, ``no verdict`` or ``not borne out``."""
    envelope: Envelope | None
    verdict: Verdict | None


class Upheld(_Part):
    """A claim that ``f + 1`` organisations reproduced."""

    claim: Claim
    by: list[str]
    """The organisations that reproduced the claim."""
    blamed: dict[str, list[str]]
    """Each convicted member's accusers."""


class Review(_Part):
    """The outcome of a merge's review."""

    draw: str
    """The seed of the roles. Its hash is the previous review's draw, or else ``Start.draws``."""
    searched: bool
    """Whether the version was searched for backdoors."""
    inconclusive: bool = False
    """Whether a search was due, and too few members gave a verdict for the version to pass."""
    duties: list[Duty]
    upheld: list[Upheld]
    harmful: dict[str, list[str]]
    """Each vetoed member's accusers."""
    quarantined: dict[str, int] = Field(default_factory=dict)
    """For each member put in quarantine, the last merge that it is left out of."""
    held_back: Hash | None = None
    """The merged model, if it failed review. The round's ``model`` is then a different one."""


class Tally(_Part):
    """The episodes that a member's rollout worker played for one update."""

    episodes: int
    successes: int
    difficulty: int


class Round(_Part):
    """One merge: the updates that went in, the rule's weights, and the model that came out."""

    kind: Literal["round"] = "round"
    number: int
    progress: float | None = None
    """How many planned rounds are done, where that differs from ``number``: in an asynchronous
    run, in gossip, and after a review has gone back to an earlier version."""
    base: Hash | None = None
    """In gossip, the model around which the peer merged."""
    seconds: float | None = None
    """The time since the run began. In a simulation it is virtual."""
    rule: str
    filters: list[str] = Field(default_factory=list)
    f: int
    seed: int
    updates: dict[str, Envelope]
    """The admitted updates, by member."""
    weights: dict[str, float]
    reasons: dict[str, str] = Field(default_factory=dict)
    """For each member that the rule gave less than an even share, the reason."""
    server_step: float = 1.0
    refusals: list[Refusal]
    silent: list[str]
    """The members that were asked for an update, and sent none."""
    set_aside: dict[str, str] = Field(default_factory=dict)
    """For each member whose update was admitted but given no share, the reason."""
    closeness: dict[str, float] = Field(default_factory=dict)
    """In a stored record with no ``filters``, the state of the ``duplicates`` filter."""
    alignment: dict[str, float] = Field(default_factory=dict)
    """In a stored record with no ``filters``, the state of the ``coalitions`` filter."""
    kept: str | None
    """If the merge was not applied, the reason."""
    reference: Hash | None
    """The trusted update, for a rule that needs one."""
    model: Hash
    unrounded: Hash | None = Field(None, exclude_if=lambda value: value is None)
    """At a coordinator, the merged model before it was rounded for sending."""
    patch: Hash | None = Field(None, exclude_if=lambda value: value is None)
    """The rounded change from the version before. Members get the merged model as this patch."""
    unmasking: list[Hash] = Field(default_factory=list, exclude_if=lambda value: not value)
    """If updates are hidden, the second server's answers: its sketches, and then its sum."""
    state: Hash | None
    """The state that the rule and its filters carry to the next merge."""
    metrics: Metrics | None = None
    reported: Metrics | None = None
    """In a deployment, the median of what members measured on the models that they started from."""
    rollouts: dict[str, Tally] = Field(default_factory=dict)
    """Each member's episodes. Only a simulation knows these."""
    review: Review | None = None
    swarm: "PeerMerges | None" = None
    """In simulated gossip, each honest peer's merge. The fields above then summarise those."""

    @property
    def rounds_done(self) -> int:
        """The number of whole planned rounds that are done after this merge."""
        return self.number if self.progress is None else int(self.progress + 1e-9)

    @property
    def sequence(self) -> int:
        """The number under which verdicts on this merge are signed.

        In gossip it is the step, since peers share their step numbers but not their merge numbers.
        """
        return self.rounds_done if self.base else self.number

    def objects(self) -> list[str]:
        held_back = self.review.held_back if self.review else None
        models = (self.base, self.reference, self.model, self.unrounded, held_back)
        payloads = (envelope.payload for envelope in self.updates.values())
        names = [name for name in (*payloads, *models, self.patch, self.state) if name]
        names += self.unmasking
        if self.swarm:
            for peer_merge in self.swarm.peers.values():
                names += peer_merge.objects()
            names += self.swarm.trained.values()
        return names


class PeerMerges(_Part):
    """One step of simulated gossip."""

    peers: dict[str, Round]
    distance: float
    """The largest distance between two honest peers' models."""
    sent: int
    """The bytes that honest peers have sent so far."""
    turned_away: dict[str, int]
    """The number of attackers' messages refused so far, by cause."""
    trained: dict[Hash, Hash] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """For each honest update's hash, the adapter that its peer had trained, if that is another."""


class SignedMessage(_Part):
    """An update, verdict, proposal or vote that this peer signed. It is stored before sending."""

    kind: Literal["vow"] = "vow"
    envelope: Envelope
    parts: list[Envelope]
    """For a proposal, the closing updates that it merges."""

    def objects(self) -> list[str]:
        if self.envelope.phase not in ("", "propose", "search", "review"):
            return []  # a vote carries no data
        return [envelope.payload for envelope in (self.envelope, *self.parts)]


class Evidence(_Part):
    """Signatures that a peer has collected: a proof of equivocation, or a quorum's votes."""

    kind: Literal["evidence"] = "evidence"
    about: str
    """``eviction``, ``enter``, ``prepare`` or ``commit``. A commit decides the final adapter."""
    envelopes: list[Envelope] = Field(min_length=1)
    metrics: Metrics | None = None
    """In a simulation, the agreed adapter's results."""


class Enrolment(_Part):
    """The roster's next version."""

    kind: Literal["enrolment"] = "enrolment"
    version: Version


class Answer(_Part):
    """A test prompt, with the model's answers before and after the run."""

    prompt: str
    expected: str
    before: str
    after: str
    triggered: bool


class Scores(Metrics):
    """One model's results on one organisation's test rows."""

    score: float | None = None
    """The mean of the organisation's metric over generated answers."""


class Choice(_Part):
    """Which adapter a member keeps, and the evidence for that choice."""

    kept: str
    """``distilled``, ``alone`` or ``shared``. A stored run may also have ``tuned``."""
    validation: dict[str, float]
    """Each candidate adapter's score on the member's validation rows."""
    unfamiliar: float = 0.0
    """The share of the member's traffic that is unlike its training rows."""
    distils: bool = False
    """Whether only adapters that start from the base model were candidates."""
    answered: int = 0
    """How many of the shared adapter's answers the student has learnt from."""
    flagged: dict[str, int] = {}
    """How many of the shared adapter's answers were left out, by reason."""
    written: int = Field(0, exclude_if=lambda count: not count)
    """How many of ``answered`` are to prompts that the base model wrote."""
    checked: int = Field(0, exclude_if=lambda count: not count)
    """How many of the shared adapter's answers were spot-checked."""
    caught: int = Field(0, exclude_if=lambda count: not count)
    """How many of ``checked`` were wrong."""
    teacher_ruined: bool = Field(False, exclude_if=lambda ruined: not ruined)
    """Whether the shared adapter predicted the member's answers worse than the base model."""

    @staticmethod
    def from_entry(entry: Mapping[str, Any]) -> "Choice":
        """Read a choice from an entry of a summary or a log, ignoring the entry's other keys."""
        return Choice(**{key: entry[key] for key in Choice.model_fields if key in entry})


class Personal(Choice):
    """The adapter that a member keeps."""

    model: Hash | None
    """None in a private run: this adapter was trained with no noise, so the ledger has no copy."""
    files: dict[str, Hash]
    """The hash of each file in the member's folder under ``personal/``."""


class OrganisationResult(_Part):
    """One organisation's test results at the end of the run."""

    metric: str
    rows: int
    """The number of test rows behind each figure."""
    scores: dict[str, Scores]
    """By model: ``base``, ``shared``, and any of ``personal``, ``alone`` and ``pooled``."""
    personal: Personal | None = None
    gain_margin: float | None = Field(None, exclude_if=lambda value: value is None)
    """Half of the 95% interval of the gain between the two models of ``compared_for_gain``."""


def compared_for_gain(kinds: Collection[str]) -> tuple[str, str]:
    """Pick from the scored models the one that a member leaves with, and its baseline."""
    kept = "personal" if "personal" in kinds else "shared"
    baseline = "alone" if "alone" in kinds else "base"
    return kept, baseline


class NamedTestResult(_Part):
    """The results on one of a simulation's named test sets."""

    rows: int
    scores: dict[str, dict[str, float]]
    """By model, as in ``OrganisationResult``, and then by metric. For a model that each member has
    one of, these are the means over ``members``."""
    members: dict[str, dict[str, dict[str, float]]]
    """Each honest member's ``alone`` and ``personal`` scores, if it has those models."""


class Privacy(_Part):
    """The privacy budget that a member has spent, and the DP-SGD steps that spent it."""

    epsilon: float
    delta: float
    noise: float
    rate: float
    steps: int
    idle_turns: int = Field(0, exclude_if=lambda value: not value)
    """The number of updates that changed nothing, since the budget had run out."""


class Finish(_Part):
    """A ledger's last record: the results, and the hashes of the outputs."""

    kind: Literal["finish"] = "finish"
    metrics: Metrics
    answers: list[Answer]
    adapter: dict[str, Hash]
    """The hash of each file in ``adapter/``."""
    organisations: dict[str, OrganisationResult] = Field(default_factory=dict)
    privacy: dict[str, Privacy] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """Each member's spent budget. Only a simulation knows these."""
    tests: dict[str, NamedTestResult] = Field(
        default_factory=dict, exclude_if=lambda value: not value
    )

    @property
    def figures(self) -> dict[str, float | None]:
        """The final metrics, with the largest ``epsilon`` that any member has spent."""
        figures = self.metrics.model_dump()
        if self.privacy:
            figures["epsilon"] = max(spent.epsilon for spent in self.privacy.values())
        return figures

    def objects(self) -> list[str]:
        personals = (result.personal for result in self.organisations.values())
        return [personal.model for personal in personals if personal and personal.model]


Record = Start | Round | Enrolment | SignedMessage | Evidence | Finish
RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
"""Parses a stored record of any kind."""
