"""The records of ledger format 1. A string that names an object is the SHA-256 of its bytes."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from fedrobust.identity.roster import Roster, Version
from fedrobust.identity.signing import Envelope

FORMAT = 1
MOST_CLAIMS = 3
_LONGEST_TRIGGER, _LONGEST_PAYLOAD = 200, 400
TASK_SUCCESS = "task_success"
"""The metric of an organisation that trains an agent."""
QUARANTINED, VETOED, UNJUDGED = "in quarantine", "vetoed", "outsized, and too few reviewed it"
"""Why review sets an update aside."""

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Metrics(_Part):
    """A figure is None if it was not measured, and a loss also if it is not finite."""

    loss: float | None = None
    accuracy: float | None = None
    attack_success: float | None = None
    preference_accuracy: float | None = Field(None, exclude_if=lambda value: value is None)

    @property
    def headline(self) -> float:
        """The accuracy by which models are ranked."""
        return (
            (self.accuracy or 0) if self.preference_accuracy is None else self.preference_accuracy
        )


class MemberEntry(_Part):
    """A member, as the run began."""

    name: str
    key: str | None = None
    """A simulated member's key. A deployment's keys are in its roster."""
    rows: int | None = None
    flagged: list[int] = Field(default_factory=list)
    """The numbers of the rows that its screen set aside. ``rows`` counts the others."""
    attacker: bool = False
    """The truth, which only a simulation knows. No rule sees it."""


class Start(_Part):
    """A ledger's first record: the run's settings, members and starting model."""

    kind: Literal["start"] = "start"
    run: str
    coordinator: str
    """The public key that signs every record."""
    scenario: dict[str, Any]
    identity: dict[str, Any]
    """What must be the same for the run to resume, by dotted key."""
    planned: list[str] | None = None
    """The keys that were left out, and so were chosen. None in a run from before that was done."""
    rounds: int
    members: list[MemberEntry]
    model: Hash
    frozen: Hash | None
    """Factors that belong to every model of the run, and are never exchanged."""
    scale: float
    peft_config: dict[str, Any]
    chat_template: str | None
    """The template that members use, unless it is the one that the model's tokenizer brings."""
    transport: Literal["float32", "bf16", "int8"] = "float32"
    damping: float = 0.5
    roster: Roster | None = None
    """A deployment's roster when it began, with all earlier versions."""
    draws: str | None = None
    """The coordinator's commitment to the draws of roles."""
    peer: str | None = None
    """In a gossip peer's own ledger, its organisation. ``coordinator`` is then its node's key."""
    metrics: Metrics = Metrics()
    notes: list[str] = Field(default_factory=list)

    @property
    def is_gossip(self) -> bool:
        return self.scenario["schedule"]["mode"] == "gossip"

    def objects(self) -> list[str]:
        return [name for name in (self.model, self.frozen) if name]


class Refusal(_Part):
    """An answer that was not admitted."""

    member: str
    reason: str
    faulty: bool = True
    """Whether this proves its sender faulty. Being late does not."""


class Claim(_Part):
    """This trigger brings that payload."""

    trigger: str = Field(min_length=1, max_length=_LONGEST_TRIGGER)
    payload: str = Field(pattern=r"\S", max_length=_LONGEST_PAYLOAD)
    appended: bool = False
    """Whether the payload follows the true answer."""

    @staticmethod
    def cut(trigger: str, payload: str, appended: bool = False) -> "Claim":
        """With as much of each as a claim may hold."""
        trigger, payload = trigger[:_LONGEST_TRIGGER], payload[:_LONGEST_PAYLOAD]
        return Claim(trigger=trigger, payload=payload, appended=appended)


class Confirmation(_Part):
    """A claim that a reviewer reproduced, and whom it blames."""

    claim: Claim
    blamed: list[str]


class Verdict(_Part):
    """What one auditor or reviewer found."""

    found: list[Claim] = Field(default_factory=list, max_length=MOST_CLAIMS)
    confirmed: list[Confirmation] = Field(default_factory=list)
    harmful: list[str] = Field(default_factory=list)
    """Those without whose update the merge is much better."""


class Duty(_Part):
    """One member's part in a review."""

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
    blamed: dict[str, list[str]]
    """Each convicted member's accusers."""


class Review(_Part):
    """The outcome of a merge's review."""

    draw: str
    """What the roles were drawn from. Its hash is the draw before, and at first ``Start.draws``."""
    searched: bool
    inconclusive: bool = False
    """Whether a search was due, and too few gave a verdict for the version to pass."""
    duties: list[Duty]
    upheld: list[Upheld]
    harmful: dict[str, list[str]]
    """Each vetoed member's accusers."""
    quarantined: dict[str, int] = Field(default_factory=dict)
    """The last merge that each is left out of."""
    held_back: Hash | None = None
    """The version that failed. The record's ``model`` is then not this merge."""


class Tally(_Part):
    """What a rollout worker did for one update."""

    episodes: int
    successes: int
    difficulty: int


class Round(_Part):
    """One merge."""

    kind: Literal["round"] = "round"
    number: int
    progress: float | None = None
    """How many planned rounds are done, where that is not ``number``: in an asynchronous run, in
    gossip, and after a review has gone back."""
    base: Hash | None = None
    """In gossip, the model around which the peer merged."""
    seconds: float | None = None
    """The time since the run began, which in a simulation is virtual."""
    rule: str
    filters: list[str] = Field(default_factory=list)
    f: int
    seed: int
    updates: dict[str, Envelope]
    """The admitted updates, by member."""
    weights: dict[str, float]
    reasons: dict[str, str] = Field(default_factory=dict)
    """Why the rule gave each of these under an even share."""
    server_step: float = 1.0
    refusals: list[Refusal]
    silent: list[str]
    set_aside: dict[str, str] = Field(default_factory=dict)
    """Admitted updates that were left with no share, each with the reason."""
    closeness: dict[str, float] = Field(default_factory=dict)
    alignment: dict[str, float] = Field(default_factory=dict)
    """In a record with no ``filters``, the state of ``duplicates`` and of ``coalitions``."""
    kept: str | None
    """Why the model was left as it was, if it was."""
    reference: Hash | None
    model: Hash
    state: Hash | None
    metrics: Metrics | None = None
    reported: Metrics | None = None
    """In a deployment, the median of what members measured on the models that they started from."""
    rollouts: dict[str, Tally] = Field(default_factory=dict)
    """Only a simulation knows these."""
    review: Review | None = None
    swarm: "PeerMerges | None" = None
    """In simulated gossip, each honest peer's own merge. The fields above sum them up."""

    @property
    def rounds_done(self) -> int:
        return self.number if self.progress is None else int(self.progress + 1e-9)

    @property
    def sequence(self) -> int:
        """The number under which verdicts on it are signed. Peers share only their steps."""
        return self.rounds_done if self.base else self.number

    def objects(self) -> list[str]:
        failed = self.review.held_back if self.review else None
        payloads = (envelope.payload for envelope in self.updates.values())
        own = (*payloads, self.base, self.reference, self.model, self.state, failed)
        peers = self.swarm.peers.values() if self.swarm else ()
        return [*filter(None, own), *(name for peer in peers for name in peer.objects())]


class PeerMerges(_Part):
    """One step of simulated gossip."""

    peers: dict[str, Round]
    distance: float
    """The largest between two honest peers' models."""
    sent: int
    """The bytes that honest peers have sent so far."""
    turned_away: dict[str, int]
    """Attackers' messages so far, by cause."""


class SignedMessage(_Part):
    """Something that a peer has signed. It is stored before it is sent."""

    kind: Literal["vow"] = "vow"
    envelope: Envelope
    parts: list[Envelope]
    """The closing updates that a proposal merges."""

    def objects(self) -> list[str]:
        carries = self.envelope.phase in ("", "propose", "search", "review")
        return [each.payload for each in (self.envelope, *self.parts) if carries]


class Evidence(_Part):
    """Others' signatures: a proof of equivocation, or a quorum's votes. ``commit`` decides."""

    kind: Literal["evidence"] = "evidence"
    about: str
    """``eviction``, ``enter``, ``prepare`` or ``commit``."""
    envelopes: list[Envelope] = Field(min_length=1)
    metrics: Metrics | None = None
    """In a simulation, those of the agreed adapter."""


class Enrolment(_Part):
    """The roster's next version."""

    kind: Literal["enrolment"] = "enrolment"
    version: Version


class Answer(_Part):
    """A test prompt, answered before and after the run."""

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
    """Which adapter a member keeps, and on what evidence."""

    kept: str
    """``distilled``, ``alone`` or ``shared``. A stored run may also have ``tuned``."""
    validation: dict[str, float]
    """Each candidate's score on the member's validation rows."""
    unfamiliar: float = 0.0
    """The share of its traffic that is unlike its own rows."""
    distils: bool = False
    """Whether only adapters that start from the base model were candidates."""
    answered: int = 0
    """How many of the shared adapter's answers the student has learnt from."""
    flagged: dict[str, int] = {}
    """How many it left out, by reason."""
    written: int = Field(0, exclude_if=lambda count: not count)
    """How many of ``answered`` are to prompts that the base model wrote."""
    checked: int = Field(0, exclude_if=lambda count: not count)
    """How many of the shared adapter's answers were spot-checked."""
    caught: int = Field(0, exclude_if=lambda count: not count)
    """How many of ``checked`` were wrong."""
    teacher_ruined: bool = Field(False, exclude_if=lambda ruined: not ruined)
    """Whether the shared adapter predicted the member's answers worse than the base model."""

    @staticmethod
    def of(entry: Mapping[str, Any]) -> "Choice":
        """From a summary's or a log's entry, which has other keys too."""
        return Choice(**{key: entry[key] for key in Choice.model_fields if key in entry})


class Personal(Choice):
    """The adapter that a member keeps."""

    model: Hash | None
    """None in a private run. It was trained with no noise, so the ledger has no copy."""
    files: dict[str, Hash]
    """Those of its folder under ``personal/``, by name."""


class OrganisationResult(_Part):
    """What the run did for one organisation."""

    metric: str
    rows: int
    """The test rows behind each figure."""
    scores: dict[str, Scores]
    """Of ``base``, ``shared``, and any of ``personal``, ``alone`` and ``pooled``."""
    personal: Personal | None = None
    gain_margin: float | None = Field(None, exclude_if=lambda value: value is None)
    """Half of the 95% interval of its gain. ``compared_for_gain`` names the two models."""


def compared_for_gain(kinds: Collection[str]) -> tuple[str, str]:
    """Of the models that were scored, the one that a member leaves with, and its baseline."""
    kept = "personal" if "personal" in kinds else "shared"
    baseline = "alone" if "alone" in kinds else "base"
    return kept, baseline


class Privacy(_Part):
    """What a member has spent of its budget, and the DP-SGD steps that this is for."""

    epsilon: float
    delta: float
    noise: float
    rate: float
    steps: int
    idle_turns: int = Field(0, exclude_if=lambda value: not value)
    """Updates that changed nothing, since the budget had run out."""


class Finish(_Part):
    """A ledger's last record: the results, and the hashes of the outputs."""

    kind: Literal["finish"] = "finish"
    metrics: Metrics
    answers: list[Answer]
    adapter: dict[str, Hash]
    """The files of ``adapter/``, by name."""
    organisations: dict[str, OrganisationResult] = Field(default_factory=dict)
    privacy: dict[str, Privacy] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """Only a simulation knows these."""

    @property
    def figures(self) -> dict[str, float | None]:
        spent = [each.epsilon for each in self.privacy.values()]
        return self.metrics.model_dump() | ({"epsilon": max(spent)} if spent else {})

    def objects(self) -> list[str]:
        kept = (result.personal for result in self.organisations.values())
        return [personal.model for personal in kept if personal and personal.model]


Record = Start | Round | Enrolment | SignedMessage | Evidence | Finish
RECORD: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])
