"""A party's runs, from month to month: which is the latest, and what each was begun with.

The list is a file beside the party's settings, such as ``member.runs.json`` beside
``member.toml``. With it, the party's folder always means its latest run::

    runs = RunList(Path("acme/member.toml"))
    with runs.opening(out=None, keys={"data.train": "/june.csv"}, is_next=True) as run:
        ...     # do the run in run.folder, with run.keys

A party with no list has one run at most, in ``run/``.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedrobust.errors import InputError, StorageError
from fedrobust.identity import documents
from fedrobust.identity.roster import Document
from fedrobust.ledger.store import DATABASE
from fedrobust.runtimes.job import JOB_FILE
from fedrobust.runtimes.node.personal import has_personal
from fedrobust.runtimes.node.settings import MEMBER_FILE, PEER_FILE
from fedrobust.runtimes.node.store import STATE_FILE
from fedrobust.settings import read_toml

FIRST_RUN = "run"
"""The folder, beside a party's settings file, of its first run. Later ones are ``run-2`` and on."""


class _Entry(Document):
    """One run. Folders are relative to the settings file, if they lie beside it."""

    folder: str
    after: str | None = None
    """The run that it follows, if ``--next`` began it."""
    personal_from: str | None = None
    """The run whose personal adapter it trains further."""
    keys: dict[str, Any] = Field(default_factory=dict)
    """The settings that it was begun with, in place of those in the file."""
    replaced: dict[str, Any] = Field(default_factory=dict)
    """What the file then held for those keys. If the file is edited later, the edit stands."""
    ended: bool = False


class _Listing(Document):
    format: Literal[1] = 1
    runs: list[_Entry] = Field(default_factory=list)
    """The oldest comes first."""
    in_use: str | None = None
    """The run that a member has gone back to, until a later run ends."""


@dataclass(frozen=True)
class OpenRun:
    """The run that a command is to begin or resume."""

    folder: Path
    keys: Mapping[str, Any] = field(default_factory=dict)
    """The settings that replace those in the party's file."""
    remembered: tuple[str, ...] = ()
    """Those of ``keys`` that an earlier command gave."""
    earlier: tuple[Path, ...] = ()
    """If it goes on from an earlier run: all runs before it, with that one last."""
    personal_from: Path | None = None
    """The run whose personal adapter it trains further."""

    @property
    def after(self) -> Path | None:
        """The run that it follows."""
        return self.earlier[-1] if self.earlier else None


def has_begun(folder: Path) -> bool:
    """Whether the folder holds a ledger, or a node's state."""
    return (folder / DATABASE).exists() or (folder / STATE_FILE).exists()


class RunList:
    """The runs of the host, the member or the peer whose settings are in ``settings_file``."""

    def __init__(self, settings_file: Path) -> None:
        self.settings_file = settings_file
        self._home = settings_file.parent
        self._path = settings_file.with_name(f"{settings_file.stem}.runs.json")

    @staticmethod
    def in_folder(folder: Path) -> "RunList | None":
        """Return the list of the party whose folder this is. Any other folder has none."""
        for name in (PEER_FILE, MEMBER_FILE, JOB_FILE):
            if os.path.isfile(folder / name):  # noqa: PTH113 (Path.is_file raises on a long name)
                return RunList(folder / name)
        return None

    # Questions.

    def folders(self) -> list[Path]:
        """Return the folder of each run, with the oldest first."""
        return [self._home / entry.folder for entry in self._read().runs]

    def latest(self) -> Path:
        """Return the folder of the latest run, or else the folder that a first run will have."""
        return (self.folders() or [self._home / FIRST_RUN])[-1]

    def in_use(self) -> Path | None:
        """Return the run whose personal adapter a member uses. By default that is the newest."""
        name = self._name_in_use(self._read())
        return self._home / name if name else None

    def keys_of_latest(self) -> dict[str, Any]:
        """Return the settings that the latest run has in place of those in the file."""
        runs = self._read().runs
        return self._remembered_keys(runs[-1]) if runs else {}

    # Changes.

    def go_back_to(self, folder: Path) -> None:
        """Use that run's personal adapter from now on, and have the next run go on from it."""
        name = self._name_of(folder)
        runs = [
            entry.model_copy(update={"personal_from": name})
            if entry.after and not has_personal(self._home / entry.folder)
            else entry
            for entry in self._read().runs
        ]
        self._write(_Listing(runs=runs, in_use=name))

    @contextmanager
    def opening(
        self, out: Path | None, keys: Mapping[str, Any], *, is_next: bool, check_only: bool = False
    ) -> Iterator[OpenRun]:
        """Choose the run that a command means, and list it if it is new.

        If the command is refused before the run has begun, the list is put back as it was.

        Args:
            out: The run's folder, if the command names one.
            keys: The settings that the command gives. Paths are absolute.
            is_next: Whether the command asks for the run that follows the latest.
            check_only: Whether the command stops after its checks, and so does not end the run.
        """
        before = self._read()
        entry = self._next(before, out, keys) if is_next else self._named(before, out, keys)
        listing = _with_entry(before, entry)
        run = self._describe(listing, entry, keys)
        if check_only and not is_next:
            yield run
            return

        had_begun = has_begun(run.folder)
        self._write_if_changed(listing, before, must_succeed=is_next)
        try:
            yield run
        except InputError:
            if had_begun or not has_begun(run.folder):
                self._write_if_changed(before, listing, must_succeed=False)
            raise
        if entry.after and not entry.ended and not check_only:
            self._note_end(entry)

    def _named(self, listing: _Listing, out: Path | None, keys: Mapping[str, Any]) -> _Entry:
        """Return the entry of the run in ``out``, or else of the latest run."""
        name = self._name_of(out or self.latest())
        for entry in listing.runs:
            if entry.folder == name:
                return entry
        if not listing.runs:  # a first run's settings are in the file, but a budget must not lapse
            keys = {key: value for key, value in keys.items() if key.startswith("privacy.")}
        return self._with_keys(_Entry(folder=name), keys)

    def _next(self, listing: _Listing, out: Path | None, keys: Mapping[str, Any]) -> _Entry:
        """Return the entry of the run that follows the latest. One that is under way resumes."""
        if not listing.runs:
            raise InputError(
                f"{self.settings_file} has no run to go on from. Leave --next out. If the last run "
                "was given --out, first run that command again, so that it is listed."
            )
        latest = listing.runs[-1]
        remembered = self._remembered_keys(latest)
        if latest.after and not latest.ended:
            is_same_folder = out is None or self._name_of(out) == latest.folder
            has_other_rows = keys.get("data.train") not in (None, remembered.get("data.train"))
            if is_same_folder and not (has_other_rows and has_begun(self._home / latest.folder)):
                return self._with_keys(latest, remembered | dict(keys))

        folder = out or self._unused_folder(listing)
        for entry in listing.runs:
            if entry.folder == self._name_of(folder) and entry.after:
                return entry
        if has_begun(folder):
            raise InputError(f"{folder} holds a run already. Give --next a new folder, or none.")
        remembered.pop("model.adapter", None)  # that was the start of one run only
        entry = _Entry(
            folder=self._name_of(folder),
            after=latest.folder,
            personal_from=self._name_in_use(listing),
        )
        return self._with_keys(entry, remembered | dict(keys))

    def _describe(self, listing: _Listing, entry: _Entry, keys: Mapping[str, Any]) -> OpenRun:
        remembered = self._remembered_keys(entry)
        names = [listed.folder for listed in listing.runs]
        earlier = names[: names.index(entry.folder)] if entry.after else []
        return OpenRun(
            folder=self._home / entry.folder,
            keys=remembered | dict(keys),
            remembered=tuple(key for key in remembered if key not in keys),
            earlier=tuple(self._home / name for name in earlier),
            personal_from=self._home / entry.personal_from if entry.personal_from else None,
        )

    def _note_end(self, entry: _Entry) -> None:
        listing = self._read()  # the member may have gone back to another version meanwhile
        runs = [
            listed.model_copy(update={"ended": True}) if listed.folder == entry.folder else listed
            for listed in listing.runs
        ]
        has_newer_adapter = has_personal(self._home / entry.folder)
        self._write(_Listing(runs=runs, in_use=None if has_newer_adapter else listing.in_use))

    def _with_keys(self, entry: _Entry, keys: Mapping[str, Any]) -> _Entry:
        replaced = {key: self._value_in_file(key) for key in keys}
        return entry.model_copy(update={"keys": dict(keys), "replaced": replaced})

    def _remembered_keys(self, entry: _Entry) -> dict[str, Any]:
        return {
            key: value
            for key, value in entry.keys.items()
            if self._value_in_file(key) == entry.replaced.get(key)
        }

    def _value_in_file(self, key: str) -> str | None:
        """Return the file's value of a dotted key, as text that is only good for comparing."""
        value: Any = read_toml(self.settings_file)
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return None if value is None else repr(value)

    def _name_in_use(self, listing: _Listing) -> str | None:
        if listing.in_use:
            return listing.in_use
        names = [entry.folder for entry in listing.runs if has_personal(self._home / entry.folder)]
        return names[-1] if names else None

    def _name_of(self, folder: Path) -> str:
        path, home = folder.resolve(), self._home.resolve()
        return str(path.relative_to(home) if path.is_relative_to(home) else path)

    def _unused_folder(self, listing: _Listing) -> Path:
        listed = {entry.folder for entry in listing.runs}
        number = len(listing.runs) + 1
        while f"{FIRST_RUN}-{number}" in listed or has_begun(self._home / f"{FIRST_RUN}-{number}"):
            number += 1
        return self._home / f"{FIRST_RUN}-{number}"

    def _read(self) -> _Listing:
        if self._path.exists():
            return documents.read(_Listing, self._path, "a list of runs")
        if has_begun(self._home / FIRST_RUN):
            return _Listing(runs=[_Entry(folder=FIRST_RUN)])
        return _Listing()

    def _write(self, listing: _Listing) -> None:
        documents.write(self._path, listing)

    def _write_if_changed(self, new: _Listing, old: _Listing, *, must_succeed: bool) -> None:
        """A service's settings may be read-only. It then names its folder each time."""
        if new == old:
            return
        try:
            self._write(new)
        except StorageError:
            if must_succeed:
                raise


def _with_entry(listing: _Listing, entry: _Entry) -> _Listing:
    """Return ``listing`` with ``entry`` in the place of the run in its folder, or else last."""
    by_folder = {listed.folder: listed for listed in [*listing.runs, entry]}
    return listing.model_copy(update={"runs": list(by_folder.values())})
