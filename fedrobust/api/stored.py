"""An adapter on disk, in a run folder or a PEFT folder, and the base model that it belongs to.

A run folder can hold two adapters. ``StoredAdapter.at`` gives the shared one, for the commands
that examine it or learn from it. ``StoredAdapter.to_serve`` gives a member's own, because the
shared adapter may hold a backdoor.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedrobust.errors import InputError, quote
from fedrobust.ledger.history import History
from fedrobust.ledger.store import DATABASE
from fedrobust.ledger.verification import ADAPTER, PERSONAL
from fedrobust.lora.folder import CONFIG, WEIGHTS
from fedrobust.lora.publishing import BASE_NOTE
from fedrobust.lora.state_dicts import Tensors, decode
from fedrobust.runtimes.job import JOB_FILE
from fedrobust.runtimes.node.settings import MEMBER_FILE, PEER_FILE
from fedrobust.runtimes.node.store import STATE
from fedrobust.settings import validate
from fedrobust.training.revisions import FOLDER, revision_of
from fedrobust.training.settings import Hardware, LoraSettings, ModelSettings

if TYPE_CHECKING:
    from fedrobust.training.learner import Learner

_RUN = "run"
"""The folder that ``serve``, ``join`` and ``peer`` write beside their file, by default."""


@dataclass(frozen=True)
class StoredAdapter:
    """A run's latest shared adapter, or else a PEFT folder's."""

    folder: Path
    history: History | None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        """The shared adapter of any run folder, or a PEFT folder's."""
        folder = run_folder(Path(path))
        if _holds(folder, DATABASE):
            return cls(folder, History.read(folder))
        if _holds(folder, STATE):  # a node has no ledger, and is sent the adapter at the end
            if not _is_complete(folder / ADAPTER):
                raise InputError(
                    f"{folder} has no shared adapter yet, since its run has not finished. Run "
                    "`fedrobust join` again to finish it."
                )
            return cls(folder / ADAPTER, None)
        if not _holds(folder, CONFIG):
            inside = sorted(folder.glob(f"*/{CONFIG}")) if os.path.isdir(folder) else []  # noqa: PTH112
            fix = f"Name one, such as {inside[-1].parent}." if inside else "Check the path."
            raise InputError(f"{folder} holds neither a run nor a PEFT adapter. {fix}")
        return cls(folder, None)

    @classmethod
    def to_serve(cls, path: str | os.PathLike[str]) -> Self:
        """As ``at``, but a member's or a peer's run folder means its ``personal/``."""
        folder = run_folder(Path(path))
        if _holds(folder, DATABASE) or not _holds(folder, STATE):
            stored = cls.at(folder)
            if stored.history is None or stored.history.start.peer is None:
                return stored
            command = "peer"
        else:
            command = "join"
        if _is_complete(folder / PERSONAL):
            return cls(folder / PERSONAL, None)
        message = (
            f"{folder} has no {PERSONAL}/ yet, which is the adapter for a member to use. Run "
            f"`fedrobust {command}` again to finish it, with defence.keep_best on."
        )
        if _is_complete(folder / ADAPTER):
            message += (
                f" To use the shared adapter, which may hold a backdoor, name {folder / ADAPTER}."
            )
        raise InputError(message)

    def load(self, model: str | None, *, trains: bool = False, **keys: Any) -> "Learner":
        """On the base model's recorded revision, or else on ``model``. ``keys`` are settings."""
        from fedrobust.training.learner import Learner  # transformers takes seconds to import
        from fedrobust.training.lora import read_start
        from fedrobust.training.same_base import require_same_base

        if self.history:
            start = self.history.start
            recorded, lora = start.scenario["model"], start.scenario["lora"]
            config = start.peft_config
        else:
            found = read_start(str(self.folder), trains=trains)
            config, lora = dict(found.config), {}
            four_bit = _holds(self.folder, BASE_NOTE)
            recorded = {"name": found.base_model, "adapter": str(self.folder), "four_bit": four_bit}
        if not (model or recorded["name"]):
            raise InputError(f"{self.folder} does not name its base model. Give --model.")
        if model:
            require_same_base(self.folder, config, model, None)
        revision = None if model else self._revision(recorded, config.get("revision"))
        chosen = {key: value for key, value in recorded.items() if key not in Hardware.model_fields}
        chosen |= {"name": model or recorded["name"], "revision": revision, **keys}
        learner = Learner(
            validate(ModelSettings, chosen, self.folder),
            validate(LoraSettings, lora, self.folder),
            trains=trains,
        )
        if self.history:
            learner.use_template(self.history.start.chat_template)
            if not learner.fits(self.version(self.history.model)):
                raise InputError(
                    f"The adapter in {self.folder} does not fit this model. Check --model."
                )
        return learner

    def adapter(self, learner: "Learner") -> Tensors:
        return self.version(self.history.model) if self.history else learner.initial(0)

    def version(self, name: str) -> Tensors:
        assert self.history is not None, "only a run has versions"
        get, frozen = self.history.store.get, self.history.start.frozen
        return (decode(get(frozen)) if frozen else {}) | decode(get(name))

    def _revision(self, model: dict[str, Any], recorded: object) -> object:
        """What to ask the hub for. A folder has no revisions, so its weights are compared."""
        if not str(recorded).startswith(FOLDER):
            return recorded or model.get("revision")
        if not os.path.isdir(name := model["name"]) or revision_of(name, None) != recorded:  # noqa: PTH112
            raise InputError(
                f"{self.folder} was trained on the model in {quote(name, 200)}, which has moved or "
                "changed. Name the base model with --model."
            )
        return None


def run_folder(path: Path) -> Path:
    """``path``, or the run folder in it if it is a folder from ``init`` or ``join``."""
    if _holds(path, DATABASE, STATE, CONFIG) or not _holds(path, MEMBER_FILE, PEER_FILE, JOB_FILE):
        return path
    if not _holds(path / _RUN, DATABASE, STATE):
        raise InputError(
            f"{path} has no run in {_RUN}/ yet. If the run was given --out, name that folder."
        )
    return path / _RUN


def _holds(folder: Path, *names: str) -> bool:
    """Whether any of these files is there. ``Path.exists`` would raise on too long a name."""
    return any(os.path.exists(folder / name) for name in names)  # noqa: PTH110


def _is_complete(adapter: Path) -> bool:
    return _holds(adapter, CONFIG) and _holds(adapter, WEIGHTS)
