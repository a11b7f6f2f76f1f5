"""Generate documents about a made-up world, so that no model knows an answer without reading.

A question follows a chain of relations, such as "Who is the owner of the rival of Red Fox?". Each
hop has a record that holds its fact, and a distractor that only mentions its subject. Above
difficulty 1, some hops also have an older record that says otherwise.

The ``repr`` of a ``Shape`` decides whether it is held out. So renaming ``Shape``, ``Outline`` or
their fields would change the tasks, as would any change to the order of the random draws.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedrobust.agents.environments.base import pick
from fedrobust.agents.environments.research.collection import Collection, Document, Hop, Question

_DOMAINS = {
    "firms": (("owner", "supplier", "rival", "lender", "partner"), "staff"),
    "ships": (("captain", "builder", "escort", "pilot", "insurer"), "crew"),
    "towns": (("mayor", "founder", "twin", "patron", "neighbour"), "age"),
}
"""For each domain, the relations whose values are names, and one whose value is a number."""
_RELATIONS_PER_DOMAIN = 5

LAYOUTS = (
    "The {relation} of {subject} is {value}.",
    "{relation}: {value};",
    "{value} is its {relation}.",
)
"""The ways to write a fact."""

_FIRST_WORDS = (  # noqa: SIM905
    "Red Blue Green Black White Silver Golden North South East West Old New High Grand Royal Iron "
    "Stone Snow Sun Moon Star Rain Wind Fire Salt Sand Winter Summer Spring Wild Deep Long Little"
).split()
_LAST_WORDS = (  # noqa: SIM905
    "Fox Wolf Bear Eagle Hawk Lion Tiger Horse Crow Swan River Lake Hill Field Wood Bridge Gate "
    "Tower Mill Bay Rock Oak Pine Rose Crown Bell Arrow Shield Anchor Garden Valley Island Point"
).split()
_TWO_WORD_NAMES = 500
"""Later names have three words, so that unused ones remain easy to draw."""


class Outline(NamedTuple):
    """The structure of one hop. Relations are indices into the domain's relations."""

    relation: int
    """The relation that the hop follows."""
    facts: tuple[int, ...]
    """The relations that the hop's record gives, in order."""
    disputed: bool
    """Whether an older record gives another value."""


class Shape(NamedTuple):
    """The structure of one question."""

    hops: tuple[Outline, ...]
    counted: bool
    """Whether the last hop gives a number, which the agent must multiply."""


def draw_shape(rng: np.random.Generator, difficulty: int) -> Shape:
    """Draw the structure of a question with ``difficulty`` hops."""
    hops = []
    for _ in range(difficulty):
        facts = tuple(rng.permutation(_RELATIONS_PER_DOMAIN)[: 2 + difficulty // 3].tolist())
        relation = pick(rng, facts)
        disputed = difficulty > 1 and rng.random() < 0.5
        hops.append(Outline(relation, facts, disputed))
    counted = difficulty > 1 and rng.random() < 0.5
    return Shape(tuple(hops), counted)


class World:
    """One task's ``questions``, one for each shape, and the ``collection`` that answers them."""

    def __init__(self, rng: np.random.Generator, shapes: Sequence[Shape], domain: str, layout: str):
        self._rng = rng
        self._layout = layout
        self._titles_have_years = len(shapes[0].hops) > 1
        self._relations, self._numeric_relation = _DOMAINS[domain]
        self._names = self._unused_names()
        # A hop has at most three documents: its record, a distractor, and an older record.
        max_documents = 3 * sum(len(shape.hops) for shape in shapes)
        self._ids = iter(rng.permutation(max(90, max_documents)).tolist())
        self._documents: list[Document] = []
        self.questions = [self._add_question(shape) for shape in shapes]
        self.collection = Collection(self._documents)

    def _add_question(self, shape: Shape) -> Question:
        """Write the documents for one question, and return the question."""
        subject = next(self._names)
        description = subject  # of the current subject, as the question words it
        hops = []
        for number, outline in enumerate(shape.hops, 1):
            is_numeric = shape.counted and number == len(shape.hops)
            relation = self._numeric_relation if is_numeric else self._relations[outline.relation]
            hop = self._add_hop(subject, relation, outline)
            hops.append(hop)
            subject = hop.finding
            description = f"the {relation} of {description}"

        last_finding = hops[-1].finding
        if not shape.counted:
            return Question(f"Who is {description}?", last_finding, hops)
        factor = int(self._rng.integers(3, 20))
        return Question(
            text=f"What is {description}, times {factor}?",
            answer=str(int(last_finding) * factor),
            hops=hops,
            calculation=f"{last_finding} * {factor}",
        )

    def _add_hop(self, subject: str, relation: str, outline: Outline) -> Hop:
        """Write a hop's record, its distractor, and any older record that disputes it."""
        is_numeric = relation == self._numeric_relation
        facts = {self._relations[index]: next(self._names) for index in outline.facts}
        if is_numeric:
            facts[relation] = str(self._rng.integers(11, 900))
        value = facts[relation]
        year = int(self._rng.integers(2000, 2030))
        source = self._add_record(subject, facts, year)

        distractor = next(self._names)
        self._add_record(distractor, {pick(self._rng, self._relations): subject}, year)

        if outline.disputed:
            outdated_value = str(int(value) + 7) if is_numeric else next(self._names)
            earlier_year = year - int(self._rng.integers(1, 30))
            self._add_record(subject, facts | {relation: outdated_value}, earlier_year)
        return Hop(subject, source, value, self._sentence(subject, relation, value))

    def _add_record(self, subject: str, facts: dict[str, str], year: int) -> str:
        """Add a document with ``facts`` about ``subject``, and return its id."""
        sentences = [self._sentence(subject, relation, value) for relation, value in facts.items()]
        title = f"{subject} ({year})" if self._titles_have_years else subject
        document = Document(f"d{10 + next(self._ids)}", title, " ".join(sentences))
        self._documents.append(document)
        return document.id

    def _sentence(self, subject: str, relation: str, value: str) -> str:
        return self._layout.format(relation=relation, subject=subject, value=value)

    def _unused_names(self) -> Iterator[str]:
        used: set[str] = set()
        while True:
            first_word_count = 1 if len(used) < _TWO_WORD_NAMES else 2
            words = [pick(self._rng, _FIRST_WORDS) for _ in range(first_word_count)]
            name = " ".join([*words, pick(self._rng, _LAST_WORDS)])
            if name not in used:
                used.add(name)
                yield name
