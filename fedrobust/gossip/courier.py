"""What a peer sends. It says what it has and wants, and gives others what they lack."""

import math
from collections.abc import Iterable
from dataclasses import replace

from fedrobust.gossip.agreement import Agreement
from fedrobust.gossip.codec import MAX_LISTED
from fedrobust.gossip.journal import Journal
from fedrobust.gossip.messages import Blob, Message, RosterNews, Status, Update
from fedrobust.gossip.pace import Step
from fedrobust.gossip.panel import verdicts_for
from fedrobust.gossip.register import Register
from fedrobust.gossip.shelf import Shelf
from fedrobust.membership.envelope import Envelope

_MOST_RECEIPTS = 16


class Courier:
    def __init__(
        self, journal: Journal, register: Register, shelf: Shelf, agreement: Agreement, retry: float
    ) -> None:
        self._journal, self._register, self._shelf = journal, register, shelf
        self._agreement, self._retry = agreement, retry
        self.outbox: list[tuple[str, Message]] = []
        self.heard: dict[str, float] = {}
        self.finished: set[str] = set()
        """Those who have said that they hold the agreed adapter."""
        self._sent: dict[tuple[str, str], float] = {}
        self._asked, self._told, self._turn = -math.inf, object(), 0

    def send(self, names: Iterable[str], message: Message, now: float) -> None:
        """Data goes once in a ``retry``, so that small requests cannot draw many large answers."""
        match message:
            case Update(envelope):
                what = envelope.signature
            case Blob(item) | RosterNews(item):
                what = str(item)
            case _:
                what = ""
        for name in names:
            if not what or now >= self._sent.get((name, what), -math.inf) + self._retry:
                self._sent[name, what] = now
                self.outbox.append((name, message))

    def answer(self, sender: str, theirs: Status, own: Status, now: float) -> None:
        register, agreement = self._register, self._agreement
        if theirs.standing and theirs.standing.done:
            self.finished.add(sender)
        news = [*register.news_for(theirs), *agreement.news_for(theirs.standing)]
        if (agreement.done or register.is_behind(theirs)) and not theirs.reply:
            news.append(replace(own, reply=True))
        news += verdicts_for(self._journal, theirs.hearing)
        wanted = filter(register.counts, theirs.wants)
        news += filter(None, (self._shelf.ask(sender, name, theirs.wants[name]) for name in wanted))
        news += [Blob(name, data) for name in theirs.missing if (data := agreement.adapter(name))]
        for message in news:
            self.send([sender], message, now)

    def ask(self, step: Step, own: Status, now: float) -> None:
        """Tell every neighbour of a change, and after each ``retry`` those that it is waiting for.

        One neighbour, in turn, is asked for what the silent ones have not sent.
        """
        missing, done = self._agreement.missing()[:MAX_LISTED], self._agreement.done
        changed = self._told != (state := (step.number, own, missing))
        if not changed and now < self._asked + self._retry:
            return
        self._told, self._asked, self._turn = state, now, self._turn + 1
        self._sent = {key: at for key, at in self._sent.items() if now < at + self._retry}
        lacking = [n for n in step.neighbours if self._shelf.step_of(n) < step.number and not done]
        known = [name for name in step.neighbours if name in self.heard]
        recent = [name for name in known if now - self.heard[name] <= 2 * self._retry]
        helper = helpers[self._turn % len(helpers)] if (helpers := recent or known) else None
        overdue = step.trained is not None and now >= step.trained + self._retry
        relayed = [name for name in lacking if overdue and name not in recent][: MAX_LISTED - 1]
        for place, name in enumerate(step.neighbours):
            awaited = step.trained is not None and (name in lacking or name == helper)
            due = awaited or own.standing or own.hearing
            if changed or (due and not (done and name in self.finished)):
                wanted = [name] * (name in lacking) + relayed * (name == helper)
                status = replace(
                    own,
                    wants=dict.fromkeys(wanted, step.number),
                    missing=missing if name == helper else (),
                    receipts=own.receipts or (self._receipts(place) if changed else ()),
                )
                self.outbox.append((name, status))

    def _receipts(self, place: int) -> list[Envelope]:
        """Some of the headers that it last merged. If there are many, each gets others."""
        merges = self._journal.history.rounds
        seen = list(merges[-1].updates.values()) if merges else []
        count = min(_MOST_RECEIPTS, len(seen))
        return [seen[(place * count + i) % len(seen)] for i in range(count)]
