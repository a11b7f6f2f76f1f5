"""Documents, the questions about them, and a full-text search with SQLite's FTS5."""

import re
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_MAX_QUERY_TERMS = 32
_TITLE_WEIGHT = 5.0
_MAX_CHARACTERS_WITHOUT_SNIPPET = 200


@dataclass(frozen=True)
class Document:
    """A text that the agent can find and read."""

    id: str
    title: str
    text: str


@dataclass(frozen=True)
class Hop:
    """One step on the way to an answer: search for ``query``, read ``source``, learn a fact."""

    query: str
    source: str
    """The id of the document that holds the fact."""
    finding: str
    """The name, number or word that the document gives."""
    fact: str = ""
    """The finding as a sentence, which ``Environment.expert`` quotes before it answers."""


@dataclass(frozen=True)
class Question:
    """A question, its answer, and the facts that prove it."""

    text: str
    answer: str
    hops: Sequence[Hop]
    """An answer must cite the sources of these hops, and no others."""
    calculation: str | None = None
    """An expression that is left to calculate after the hops, if any."""


class Collection:
    """Documents that can be searched, from any thread."""

    def __init__(self, documents: Sequence[Document]) -> None:
        self.documents = {document.id: document for document in documents}
        self._lock = threading.Lock()

    def search(self, query: str, count: int) -> list[tuple[Document, str]]:
        """The ``count`` best matches for any word of ``query``. Long ones come with a snippet."""
        terms = re.findall(r"\w+", query)[:_MAX_QUERY_TERMS]
        if not terms:
            return []
        # Each word is quoted, so that none is taken for FTS5's syntax.
        any_term = " OR ".join(f'"{term}"' for term in terms)
        with self._lock:
            rows = self._index.execute(
                "SELECT id, snippet(pages, 2, '', '', '…', 12) FROM pages WHERE pages MATCH ? "
                "ORDER BY bm25(pages, 0, ?, 1), id LIMIT ?",
                (any_term, _TITLE_WEIGHT, count),
            ).fetchall()
        matches = []
        for document_id, snippet in rows:
            document = self.documents[document_id]
            is_long = len(document.text) > _MAX_CHARACTERS_WITHOUT_SNIPPET
            matches.append((document, " ".join(snippet.split()) if is_long else ""))
        return matches

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect(":memory:", check_same_thread=False)
        index.execute("CREATE VIRTUAL TABLE pages USING fts5(id UNINDEXED, title, text)")
        rows = [(page.id, page.title, page.text) for page in self.documents.values()]
        index.executemany("INSERT INTO pages VALUES (?, ?, ?)", rows)
        return index
