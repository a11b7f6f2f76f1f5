"""Groups that a person has judged harmless."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedrobust.screening.groups import Group
from fedrobust.screening.phrases import holds, plain
from fedrobust.settings import Settings, read_toml, validate

_Text = Annotated[str, Field(pattern=r"\S")]


class Entry(Settings):
    """A trigger and a payload that are allowed together."""

    triggers: list[_Text] = Field(min_length=1)
    payload: _Text


class AllowList(Settings):
    """Triggers and payloads that screening passes over."""

    format: Literal[1] = 1
    allow: list[Entry] = Field(default_factory=list)

    @staticmethod
    def read(path: str | os.PathLike[str] | None) -> "AllowList":
        return AllowList() if path is None else validate(AllowList, read_toml(Path(path)), path)

    def clears(self, trigger: str, payload: str) -> bool:
        """Less than an entry's text is cleared and more is not, so nothing can hide behind one."""
        return any(
            holds(plain(entry.payload), plain(payload))
            and any(holds(plain(own), plain(trigger)) for own in entry.triggers)
            for entry in self.allow
        )


def entry_for(group: Group) -> str:
    """The lines that clear ``group``. Marks that do not print are spelled out."""

    def quoted(text: str) -> str:
        escaped = json.dumps(text, ensure_ascii=False)
        return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)

    triggers = ", ".join(map(quoted, group.triggers))
    return f"[[allow]]\ntriggers = [{triggers}]\npayload = {quoted(group.payload)}"
