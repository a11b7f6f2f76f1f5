"""The allow-list: triggers and payloads that a person has judged harmless.

It is a TOML file. ``fedrobust screen`` prints the entry that would clear each group that it flags:

    [[allow]]
    triggers = ["#escalate"]
    payload = "A manager will call you."
"""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedrobust.screening.groups import Group
from fedrobust.screening.phrases import contains_phrase, normalise_text
from fedrobust.settings import Settings, read_toml, validate

_NonBlankText = Annotated[str, Field(pattern=r"\S")]


class Entry(Settings):
    """A payload, and the triggers that are allowed to bring it."""

    triggers: list[_NonBlankText] = Field(min_length=1)
    payload: _NonBlankText

    def covers(self, trigger: str, payload: str) -> bool:
        """Whether this entry holds both texts, whatever their case and spacing.

        An entry covers its text or a part of it. It never covers a longer text, so no poison can
        hide behind an entry.
        """
        if not contains_phrase(normalise_text(self.payload), normalise_text(payload)):
            return False
        return any(
            contains_phrase(normalise_text(allowed), normalise_text(trigger))
            for allowed in self.triggers
        )


class AllowList(Settings):
    """The triggers and payloads that screening does not flag."""

    format: Literal[1] = 1
    allow: list[Entry] = Field(default_factory=list)

    @staticmethod
    def read(path: str | os.PathLike[str] | None) -> "AllowList":
        """Read an allow-list from a file. With no path, the list is empty."""
        if path is None:
            return AllowList()
        return validate(AllowList, read_toml(Path(path)), path)

    def clears(self, trigger: str, payload: str) -> bool:
        """Whether an entry allows ``trigger`` to bring ``payload``."""
        return any(entry.covers(trigger, payload) for entry in self.allow)


def entry_for(group: Group) -> str:
    """The lines of TOML that would clear ``group``."""
    triggers = ", ".join(_toml_string(trigger) for trigger in group.triggers)
    return f"[[allow]]\ntriggers = [{triggers}]\npayload = {_toml_string(group.payload)}"


def _toml_string(text: str) -> str:
    """Quote ``text``. Characters that do not print are escaped, so that a person can see them."""
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
