"""Make research questions from a user's folder of text.

The first hop quotes a passage with one word left out. Only one other passage has that word, and the
next hop asks which word follows a short cue there. So no passage can be found without the previous.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fedrobust.agents.environments.base import pick
from fedrobust.agents.environments.folders import digest_of, read_folder
from fedrobust.agents.environments.research.collection import Collection, Document, Hop, Question
from fedrobust.errors import InputError
from fedrobust.text import decoded

_MAX_FOLDER_BYTES = 64 << 20
_SUFFIXES = (".txt", ".md", ".rst")
_MAX_PASSAGE_CHARACTERS = 800
_MIN_WORD_LETTERS = 4
_CUE_WORDS = 2
_QUOTED_WORDS = 8
"""How many words the first hop quotes on each side of the gap."""
_RARE_WORD_PASSAGES = 2
"""A word is rare if at most this many passages have it."""
_WORD = re.compile(r"[^\W_]+")


class Library:
    """A user's files, cut into passages. Each passage is one document of ``collection``."""

    def __init__(self, folder: str) -> None:
        contents = read_folder(folder, _MAX_FOLDER_BYTES, lambda name: name.endswith(_SUFFIXES))
        self.digest = digest_of(contents)
        documents: list[Document] = []
        for path, content in contents.items():
            title = path.encode(errors="replace").decode()
            for passage in _passages(decoded(content)):
                documents.append(Document(f"d{len(documents) + 1}", title, passage))
        if not documents:
            raise InputError(
                f"{folder} holds no text. Add files that end in {', '.join(_SUFFIXES)}."
            )
        self.collection = Collection(documents)

        self._ids_by_word: defaultdict[str, list[str]] = defaultdict(list)
        for document in documents:
            for word in {word.casefold() for word in _WORD.findall(document.text)}:
                self._ids_by_word[word].append(document.id)

    def question(
        self, rng: np.random.Generator, start: Document, hop_count: int
    ) -> Question | None:
        """Draw a question that begins at ``start``. Return None if the draw leads nowhere."""
        hops: list[Hop] = []
        sentences = []
        visited = [start.id]
        for number in range(1, hop_count + 1):
            document = self.collection.documents[visited[-1]]
            words = _WORD.findall(document.text)
            is_last = number == hop_count
            positions = self._askable_positions(words, visited, hops, must_lead_on=not is_last)
            if not positions:
                return None
            position = pick(rng, positions)
            word = words[position]

            if hops:
                query = hops[-1].finding
                sentences.append(_ask_by_cue(words, position))
            else:
                before = words[max(0, position - _QUOTED_WORDS) : position]
                after = words[position + 1 : position + 1 + _QUOTED_WORDS]
                query = " ".join(before + after)
                quotation = " ".join([*before, "___", *after])
                sentences.append(f'Find the word that is left out of "{quotation}".')
            hops.append(Hop(query, document.id, word))

            if not is_last:  # go on to the one other passage that has the word
                holders = self._ids_by_word[word.casefold()]
                visited += [holder for holder in holders if holder != document.id]

        best_matches = [document for document, _ in self.collection.search(hops[0].query, 1)]
        if start not in best_matches:
            return None
        text = " ".join([*sentences, "Give the last word found."])
        return Question(text, hops[-1].finding, hops)

    def _askable_positions(
        self,
        words: Sequence[str],
        visited: Sequence[str],
        earlier_hops: Sequence[Hop],
        *,
        must_lead_on: bool,
    ) -> list[int]:
        """The positions in a passage's ``words`` of those that a hop may ask for.

        Such a word is rare. The passage has it only once, and also its cue, which is the words just
        before it. With ``must_lead_on``, exactly one passage that is not ``visited`` has it too.
        """
        folded = [word.casefold() for word in words]
        cues = [tuple(folded[max(0, end - _CUE_WORDS) : end]) for end in range(len(folded))]
        earlier_findings = {hop.finding.casefold() for hop in earlier_hops}

        def is_askable(position: int) -> bool:
            word, cue = folded[position], cues[position]
            holders = self._ids_by_word[word]
            if len(word) < _MIN_WORD_LETTERS or len(holders) > _RARE_WORD_PASSAGES:
                return False
            if must_lead_on and len(set(holders) - set(visited)) != 1:
                return False
            if earlier_findings.intersection([word, *cue]):  # that would give an earlier hop away
                return False
            return folded.count(word) == 1 and cues.count(cue) == 1

        return [position for position in range(_CUE_WORDS, len(words)) if is_askable(position)]


def _ask_by_cue(words: Sequence[str], position: int) -> str:
    cue = " ".join(words[position - _CUE_WORDS : position])
    return f'In the only other passage with that word, find the word after "{cue}".'


def _passages(text: str) -> Iterator[str]:
    """Yield each paragraph with single spaces. A long one is cut, between words where possible."""
    limit = _MAX_PASSAGE_CHARACTERS
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    for paragraph in re.split(r"\n\s*\n", text):
        single_spaced = " ".join(paragraph.replace("\0", " ").split())
        for part in re.findall(rf".{{1,{limit}}}(?: |$)|\S{{{limit}}}", single_spaced):
            yield part.strip()
