"""Share the training rows out among members."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fedrobust import seeds
from fedrobust.data.rows import RULES
from fedrobust.data.samples import Sample
from fedrobust.data.shapes import tidy
from fedrobust.errors import InputError, quote, suggest
from fedrobust.simulation.scenario.settings import MemberSettings
from fedrobust.training.metrics import are_labels, words_of

Shares = list[list[Sample]]

_TOPICS, _TOPIC_DIMENSIONS, _TOPIC_CHARACTERS = 10, 20, 500


def partition(
    rows: Sequence[Sample], members: MemberSettings, seed: int, rules: int = RULES
) -> dict[str, list[Sample]]:
    """Each member's rows, by its name. Every row goes to one member, and each member gets some."""
    if len(rows) < members.count:
        raise InputError(
            f"There are {len(rows)} training rows for {members.count} members. "
            "Lower members.count, or add rows."
        )
    rng = seeds.generator(seed, "partition")
    shuffled = [rows[i] for i in rng.permutation(len(rows))]
    names = names_of(members)
    if members.partition == "iid":
        shares = [shuffled[start :: members.count] for start in range(members.count)]
    elif members.column is None and rules > 2 and not are_labels([row.answer for row in rows]):
        shares = _dirichlet(_topics(shuffled), members, rng)
    elif members.partition == "dirichlet" or members.column is None:
        shares = _dirichlet(_kinds(shuffled, members.column), members, rng)
    else:
        shares, held = _by_kind(_kinds(shuffled, members.column), members.count)
        if members.names and sorted([name] for name in members.names) == sorted(held):
            return {name: shares[held.index([name])] for name in members.names}
        names = [
            f"{name} ({', '.join(kinds)[:60]})" for name, kinds in zip(names, held, strict=True)
        ]
    for share in shares:
        if not share:
            share.append(max(shares, key=len).pop())
    return dict(zip(members.names or names, shares, strict=True))


def names_of(members: MemberSettings) -> list[str]:
    return members.names or [f"member-{number}" for number in range(1, members.count + 1)]


def _kinds(rows: Sequence[Sample], column: str | None) -> dict[str, list[Sample]]:
    kinds = defaultdict(list)
    for row in rows:
        if column is not None and tidy(column) not in row.columns:
            hint = suggest(tidy(column), row.columns)
            raise InputError(f"members.column: a row has no column {quote(column)}. {hint}")
        kinds[row.answer if column is None else str(row.columns[tidy(column)])].append(row)
    return dict(sorted(kinds.items()))


def _topics(rows: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Free text has no labels, so rows are clustered by their words, as in FedNLP (Lin, 2022)."""
    # scikit-learn is slow to import
    from sklearn.cluster import KMeans
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import normalize
    from threadpoolctl import threadpool_limits

    def words(row: Sample) -> list[str]:
        return ["", *words_of(f"{row.prompt[:_TOPIC_CHARACTERS]} {row.answer[:_TOPIC_CHARACTERS]}")]

    vectors = TfidfVectorizer(analyzer=words, sublinear_tf=True, max_features=20_000).fit_transform(
        rows
    )
    # With one thread, sums are taken in one order, so a run finds the same topics when it resumes.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if min(vectors.shape) > _TOPIC_DIMENSIONS:
            vectors = normalize(
                TruncatedSVD(_TOPIC_DIMENSIONS, random_state=0).fit_transform(vectors)
            )
        found = KMeans(min(_TOPICS, len(rows)), n_init=3, random_state=0).fit_predict(vectors)
    topics = defaultdict(list)
    for row, topic in zip(rows, found, strict=True):
        topics[str(topic)].append(row)
    return topics


def _dirichlet(
    kinds: dict[str, list[Sample]], members: MemberSettings, rng: np.random.Generator
) -> Shares:
    """Hsu et al., 2019: each kind of row is spread by its own draw from a Dirichlet."""
    shares: Shares = [[] for _ in range(members.count)]
    for rows in kinds.values():
        chances = rng.dirichlet(np.full(members.count, members.alpha))
        for row, owner in zip(rows, rng.choice(members.count, len(rows), p=chances), strict=True):
            shares[owner].append(row)
    return shares


def _by_kind(kinds: dict[str, list[Sample]], count: int) -> tuple[Shares, list[list[str]]]:
    """Kinds are dealt out like cards, largest first. Spare members split a kind between them."""
    order = sorted(kinds, key=lambda kind: -len(kinds[kind]))
    if count <= len(order):
        held = [order[start::count] for start in range(count)]
        return [[row for kind in own for row in kinds[kind]] for own in held], held
    held = [[order[member % len(order)]] for member in range(count)]
    shares = []
    for member, (kind,) in enumerate(held):
        sharers = len(range(member % len(order), count, len(order)))
        shares.append(kinds[kind][member // len(order) :: sharers])
    return shares, held
