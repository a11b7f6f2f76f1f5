"""Questions made from a user's folder of text.

The first hop is a sentence with a word left out. Only one other passage has that word, and the next
hop asks what follows a phrase there. So no later passage can be found without the one before.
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

MOST_BYTES = 64 << 20
SUFFIXES = (".txt", ".md", ".rst")

_PASSAGE, _LEAST_LETTERS, _CUE, _QUOTED, _RARE = 800, 4, 2, 8, 2
_WORD = re.compile(r"[^\W_]+")


class Library:
    """A user's documents, and questions about them."""

    def __init__(self, folder: str) -> None:
        content = read_folder(folder, MOST_BYTES, lambda name: name.endswith(SUFFIXES))
        self.digest = digest_of(content)
        passages = [
            (path.encode(errors="replace").decode(), text)
            for path, raw in content.items()
            for text in _passages(decoded(raw))
        ]
        if not passages:
            raise InputError(
                f"{folder} holds no text. Add files that end in {', '.join(SUFFIXES)}."
            )
        documents = [Document(f"d{n}", *passage) for n, passage in enumerate(passages, 1)]
        self.collection = Collection(documents)
        self._holders: defaultdict[str, list[str]] = defaultdict(list)
        for each in documents:
            for word in {word.casefold() for word in _WORD.findall(each.text)}:
                self._holders[word].append(each.id)

    def question(self, rng: np.random.Generator, start: Document, hops: int) -> Question | None:
        """None, if the words that were drawn lead nowhere."""
        found, text, seen, document = list[Hop](), "", [start.id], start
        for left in reversed(range(hops)):
            words = _WORD.findall(document.text)
            if not (places := self._askable(words, seen, bridging=left > 0, after=found)):
                return None
            word = words[at := pick(rng, places)]
            if found:
                cue, query = " ".join(words[at - _CUE : at]), found[-1].finding
                text += f' In the only other passage with that word, find the word after "{cue}".'
            else:
                before, after = words[max(0, at - _QUOTED) : at], words[at + 1 : at + 1 + _QUOTED]
                query = " ".join([*before, *after])
                text = f'Find the word that is left out of "{" ".join([*before, "___", *after])}".'
            found.append(Hop(query, document.id, word))
            if left:
                seen += [name for name in self._holders[word.casefold()] if name != document.id]
                document = self.collection.documents[seen[-1]]
        if start not in [each for each, _ in self.collection.search(found[0].query, 1)]:
            return None
        return Question(f"{text} Give the last word found.", word, found)

    def _askable(
        self, words: Sequence[str], seen: Sequence[str], *, bridging: bool, after: Sequence[Hop]
    ) -> list[int]:
        """Rare words that the passage has once, each after a phrase that it has once."""
        folded = [word.casefold() for word in words]
        cues = [tuple(folded[max(0, at - _CUE) : at]) for at in range(len(folded))]
        earlier = {hop.finding.casefold() for hop in after}

        def fits(at: int) -> bool:
            holders = self._holders[word := folded[at]]
            leads_on = len(holders) == _RARE and len(set(holders) - set(seen)) == 1
            unique = folded.count(word) == cues.count(cues[at]) == 1
            secret = not earlier.intersection([word, *cues[at]])
            rare = leads_on if bridging else len(holders) <= _RARE
            return len(word) >= _LEAST_LETTERS and rare and unique and secret

        return list(filter(fits, range(_CUE, len(words))))


def _passages(text: str) -> Iterator[str]:
    """Paragraphs, with their spacing made plain, and long ones cut between words."""
    for paragraph in re.split(r"\n\s*\n", text.replace("\r\n", "\n").replace("\r", "\n")):
        plain = " ".join(paragraph.replace("\0", " ").split())
        yield from (
            part.strip()
            for part in re.findall(rf".{{1,{_PASSAGE}}}(?: |$)|\S{{{_PASSAGE}}}", plain)
        )
